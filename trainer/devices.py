"""Starts JAX on one host, joins the other hosts, and builds the mesh."""

import os
import re
import socket
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from graft.core.errors import BadHardware
from graft.core.hosts import Host
from graft.core.retry import is_transient
from graft.core.tpu_devices import describe_holders, wait_for_release
from graft.trainer import hardware
from graft.trainer.sharding import MESH_AXES
from graft.trainer.topology import GPU_MEMORY_SHARE, Chip, Topology, chip_of_kind

_JAX_PLATFORMS = {"tpu": "tpu,cpu", "gpu": "cuda,cpu", "cpu": "cpu"}
_NO_GRPC_PROXY = "no_grpc_proxy"  # without it, gRPC asks a site's https_proxy for the coordinator, and never joins
_MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # jaxlib refuses both at once
_BUSY = re.compile(r"resource busy|already in use|busy or unavailable|DEVICE_UNAVAILABLE", re.IGNORECASE)
# Other hosts would have the same software and settings, so they would fail too.
_BAD_INSTALLATION = re.compile(
    r"known backends|version|Unable to load|Failed to open.*\.so|shared object|installation|installed|flag|env var",
    re.IGNORECASE,
)
EXCHANGE_SECONDS = 1500  # longer than the self-check, for which the hosts wait


@contextmanager
def use_devices(
    accelerator: str, host: Host, cache_dir: str | None = None, before_start: Callable[[str], None] | None = None
) -> Iterator[Topology]:
    """Starts JAX for the work in the block, and then restores JAX's settings and the environment.

    Compiled programs are cached in `cache_dir`, or else in the user's cache folder, unless JAX already has a cache.
    `before_start` gets the platform when the hosts have met, and the devices are still free. It may set variables.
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
        if not any(map(os.environ.get, _MEMORY_VARIABLES)):
            os.environ[_MEMORY_VARIABLES[0]] = str(GPU_MEMORY_SHARE)
        if host.count == 1:  # with an inherited number of slices, libtpu would wait for the others
            for name in [name for name in os.environ if name.startswith("MEGASCALE_")]:
                del os.environ[name]
        if host.coordinator and host.count > 1:
            _join_hosts(host, host.coordinator)
            if platform == "cpu":
                _bind_gloo_to(host.address)
        if before_start:
            before_start(platform)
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


def has_started() -> bool:
    """Whether this process has opened its devices. It then holds them until it ends."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def exchange(topic: str, text: str, host: Host) -> list[str]:
    """Returns every host's text, on every host. It needs no device, so it works before JAX has started."""
    from jax._src import distributed

    if host.count == 1:
        return [text]
    store = distributed.global_state.client
    assert store is not None
    store.key_value_set(f"graft/{topic}/{host.index}", text)
    return [store.blocking_key_value_get(f"graft/{topic}/{i}", 1000 * EXCHANGE_SECONDS) for i in range(host.count)]


def _find_topology(platform: str, host: Host) -> Topology:
    if platform == "tpu" and not has_started():
        wait_for_release()
    try:
        devices = jax.devices()
    except RuntimeError as error:
        reason = " ".join(str(error).partition("(set JAX_PLATFORMS")[0].split()).rstrip(".")
        is_busy = bool(_BUSY.search(reason))
        if platform == "cpu" or (host.count > 1 and is_transient(error) and not is_busy):  # a peer has gone away
            raise
        if _BAD_INSTALLATION.search(reason) and not is_busy:
            raise hardware.unusable(platform, reason) from None
        cause = f"The {platform.upper()} does not start: {reason}. {describe_holders(os.getpid())}"
        raise BadHardware(cause.strip(), "End any other program that holds it, or use another host.") from None
    if platform != "cpu" and devices[0].platform == "cpu":
        raise hardware.unusable(platform, "this process has already started JAX on the CPU")
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if platform == "tpu" else 1
    return Topology(_find_chip(platform), len(devices), slices, nodes=jax.process_count() if platform == "gpu" else 1)


def require_held_devices(topology: Topology) -> None:
    """Refuses to train on fewer GPUs than the job holds. TPUs are counted in chips, which may differ from devices."""
    platform, held = hardware.held_accelerators()
    if platform == topology.chip.platform == "gpu" and jax.local_device_count() < held:
        raise hardware.idle_accelerators(platform, held, jax.local_device_count())


def _find_chip(platform: str) -> Chip:
    device = jax.local_devices()[0]
    if platform == "cpu":
        return Chip("CPU", "cpu", _memory_of_cpu_device(), None, has_bfloat16=hardware.cpu_has_bfloat16())
    capability = float(device.compute_capability) if platform == "gpu" else 0
    modern = platform == "tpu" or capability >= 8
    unlisted = Chip("", platform, 0, None, has_bfloat16=modern, has_fused_attention=modern)
    chip = chip_of_kind(device.device_kind) or unlisted
    memory = (device.memory_stats() or {}).get("bytes_limit") or chip.memory
    # Hosts must choose the same plan, so they all plan for the smallest device.
    memory = float(all_gather(memory / 2**20).min()) * 2**20
    return replace(chip, name=device.device_kind, memory=memory, compute_capability=capability)


def _memory_of_cpu_device() -> float:
    """Shares each machine's memory among its devices, and returns the least, so that all hosts choose the same plan."""
    machine = zlib.crc32(socket.gethostname().encode()) % 2**24  # exact in float32
    machines, memories = all_gather([machine, float(hardware.host_memory())]).T
    hosts_on_machine = (machines[:, None] == machines).sum(axis=1)
    return float((memories / hosts_on_machine).min()) / jax.local_device_count()


def describe(topology: Topology) -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{topology.devices} x {topology.chip.name}{hosts}"


def build_mesh(sizes: dict[str, int], devices: list[jax.Device], slices: int = 1) -> Mesh:
    """Arranges the devices so that `data` is the first axis to cross slow links: those between slices or nodes."""
    data, *others = (sizes.get(axis, 1) for axis in MESH_AXES)
    if devices[0].platform != "tpu":
        by_node = sorted(devices, key=lambda device: (device.process_index, device.id))
        grid = np.reshape(np.array(by_node), (data, *others))
    elif slices > 1:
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
