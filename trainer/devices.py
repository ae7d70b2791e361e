"""Starts JAX on one host, joins the other hosts, and builds the mesh."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from graft.core.hosts import Host
from graft.core.retry import is_transient
from graft.trainer import hardware
from graft.trainer.sharding import MESH_AXES
from graft.trainer.topology import Chip, Topology, chip_of_kind

_JAX_PLATFORMS = {"tpu": "tpu,cpu", "gpu": "cuda,cpu", "cpu": "cpu"}
_NO_GRPC_PROXY = "no_grpc_proxy"  # without it, gRPC asks a site's https_proxy for the coordinator, and never joins


@contextmanager
def use_devices(accelerator: str, host: Host, cache_dir: str | None = None) -> Iterator[Topology]:
    """Starts JAX for the work in the block, and then restores JAX's settings and the environment.

    Compiled programs are cached in `cache_dir`, or else in the user's cache folder, unless JAX already has a cache.
    """
    platform = hardware.choose_platform(accelerator)
    settings: dict[str, Any] = {"jax_platforms": _JAX_PLATFORMS[platform], "jax_platform_name": ""}
    if platform == "cpu" and hardware.tune_malloc():
        settings["jax_cpu_enable_async_dispatch"] = False  # only the main thread's heap takes large blocks
    if host.count > 1:
        settings["jax_enable_preemption_service"] = False  # it would take SIGTERM from the trainer
        settings["jax_check_proxy_envs"] = False  # it would warn about _NO_GRPC_PROXY
        if platform == "cpu":
            settings["jax_enable_compilation_cache"] = False  # in JAX 0.12, a restart with a warm cache deadlocks gloo
        else:
            settings["jax_cpu_collectives_implementation"] = None  # so that gloo opens no port
    with ExitStack() as stack:
        if not jax.config.values["jax_compilation_cache_dir"]:
            settings["jax_compilation_cache_dir"] = cache_dir or hardware.compilation_cache_folder()
            compilation_cache.reset_cache()  # JAX reads that setting only once
            stack.callback(compilation_cache.reset_cache)
        stack.enter_context(jax_settings(settings))
        stack.enter_context(hardware.temporary_env())
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
        if host.count == 1:  # with an inherited number of slices, libtpu would wait for the others
            for name in [name for name in os.environ if name.startswith("MEGASCALE_")]:
                del os.environ[name]
        if host.coordinator and host.count > 1:
            _join_hosts(host, host.coordinator)
            if platform == "cpu":
                _bind_gloo_to(host.address)
        yield _find_topology(platform, host)


@contextmanager
def jax_settings(settings: dict[str, Any]) -> Iterator[None]:
    """Changes JAX's global config until the block ends."""
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield


def matmul_precision(precision: str, chip: Chip) -> AbstractContextManager:
    """Keeps float32 products exact in a block. By default, accelerators round them to bfloat16 or TF32."""
    return jax.default_matmul_precision("highest" if precision == "float32" and chip.platform != "cpu" else None)


def _join_hosts(host: Host, coordinator: str) -> None:
    direct = os.environ.get(_NO_GRPC_PROXY, os.environ.get("no_proxy", ""))
    os.environ[_NO_GRPC_PROXY] = f"{direct},{coordinator.rpartition(':')[0].strip('[]')}"
    jax.distributed.initialize(
        coordinator,
        host.count,
        host.index,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=24 * 3600,  # JAX would abort the healthy hosts; the supervisor names the frozen one
    )


def _bind_gloo_to(address: str) -> None:
    """Makes CPU collectives listen at this address, not at the host name's. JAX has no public setting for it."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    xla_bridge.register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, gloo), fail_quietly=False)


def _find_topology(platform: str, host: Host) -> Topology:
    try:
        devices = jax.devices()
    except RuntimeError as error:
        # A peer may have gone away, or the last attempt may still hold the devices. The supervisor then tries again.
        if platform == "cpu" or (host.count > 1 and is_transient(error)):
            raise
        raise hardware.unusable(platform, str(error)) from None
    if platform != "cpu" and devices[0].platform == "cpu":
        raise hardware.unusable(platform, "this process has already started JAX on the CPU")
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if platform == "tpu" else 1
    return Topology(_find_chip(platform), len(devices), slices)


def require_held_devices(topology: Topology) -> None:
    """Refuses to train on fewer GPUs than the job holds. TPUs are counted in chips, which may differ from devices."""
    platform, held = hardware.held_accelerators()
    if platform == topology.chip.platform == "gpu" and jax.local_device_count() < held:
        raise hardware.idle_accelerators(platform, held, jax.local_device_count())


def _find_chip(platform: str) -> Chip:
    device = jax.local_devices()[0]
    if platform == "cpu":
        memory = hardware.host_memory() / jax.device_count()
        return Chip("CPU", "cpu", memory, None, has_bfloat16=hardware.cpu_has_bfloat16())
    modern = platform == "tpu" or float(device.compute_capability) >= 8
    unlisted = Chip("", platform, 0, None, has_bfloat16=modern, has_fused_attention=modern)
    chip = chip_of_kind(device.device_kind) or unlisted
    memory = (device.memory_stats() or {}).get("bytes_limit") or chip.memory
    # Hosts must choose the same plan, so they all plan for the smallest device.
    return replace(chip, name=device.device_kind, memory=float(all_gather(memory / 2**20).min()) * 2**20)


def describe(topology: Topology) -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{topology.devices} x {topology.chip.name}{hosts}"


def build_mesh(sizes: dict[str, int], devices: list[jax.Device], slices: int = 1) -> Mesh:
    data, *others = (sizes.get(axis, 1) for axis in MESH_AXES)
    if slices > 1:
        within_slice, across_slices = (data // slices, *others), (slices, *(1 for _ in others))
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh((data, *others), devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES)


def all_gather(value: object) -> np.ndarray:
    """Returns every host's value, on every host. All must call it."""
    return np.asarray([value]) if jax.process_count() == 1 else multihost_utils.process_allgather(np.asarray(value))


def on_any_host(*flags: bool) -> list[bool]:
    return [bool(column.any()) for column in all_gather(flags).T]


def wait_for_all_hosts() -> None:
    all_gather(0)


def is_first_host() -> bool:
    return jax.process_index() == 0
