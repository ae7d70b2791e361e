"""Lets XLA's GPU compiler run with no GPU: it gets a description of one, and a placeholder for cuDNN's attention."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from graft.core.errors import InputError
from graft.core.extras import jax_install_command
from graft.trainer.topology import GPU_MEMORY_SHARE, Chip, Topology

_CORES = {"a100-40gb": 108, "a100": 108, "h100-pcie": 114, "b200": 148}  # the others have 132


def absent_gpus(topology: Topology) -> list[jax.Device]:
    """Returns devices that a program can be compiled for, and not run on. JAX's public function needs a real GPU."""
    jax.devices()  # loads the plug-ins
    if "cuda" not in xla_bridge._topology_factories:
        raise InputError("--compile needs JAX's CUDA plug-in.", f"On Linux, run `{jax_install_command('cuda12')}`.")
    shape = f"{topology.nodes}x1x{topology.devices // topology.nodes}"
    described = xla_bridge._topology_factories["cuda"]("", topology=shape, target_config=_target_config(topology.chip))
    assert described
    return described._make_compile_only_devices()


def without_cudnn() -> AbstractContextManager:
    """Replaces cuDNN's attention, which only compiles on a GPU, by a call that holds as much memory."""

    def attention(q: Array, k: Array, v: Array, q_seqlen: Array | None = None, **options: Any) -> Array:
        return _placeholder(1 if q_seqlen is None else q_seqlen.shape[1], q, k, v)

    return patch.object(cudnn, "dot_product_attention", attention)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _placeholder(documents: int, q: Array, k: Array, v: Array) -> Array:
    return _depending_on(q, k, v)


def _placeholder_forward(documents: int, *qkv: Array) -> tuple[Array, tuple[Array, ...]]:
    output = _depending_on(*qkv)
    return output, (*qkv, output)


def _placeholder_backward(documents: int, saved: tuple[Array, ...], grad: Array) -> tuple[Array, ...]:
    """Holds cuDNN's workspace too: a float32 gradient of the queries for each document of the packed layout."""
    *qkv, output = saved
    workspace = jnp.tile(grad.astype(jnp.float32), (1, 1, documents, 1))
    return tuple(_depending_on(array, grad, output, workspace) for array in qkv)


_placeholder.defvjp(_placeholder_forward, _placeholder_backward)


def _depending_on(like: Array, *others: Array) -> Array:
    """Returns a new array for which the compiler must keep all the inputs whole."""
    like, others = jax.lax.optimization_barrier((like, others))
    sums = (jnp.sum(other, axis=2, keepdims=True).astype(like.dtype) for other in others)
    return jax.lax.optimization_barrier(like + sum(sums))


def _target_config(chip: Chip) -> str:
    """Returns XLA's GpuTargetConfigProto, as text. Its speeds steer only the choice of fusions."""
    major, is_ampere = int(chip.compute_capability), chip.compute_capability < 9
    shared_kib = 164 if is_ampere else 228
    return f"""
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} feature_extension: {"NONE" if is_ampere else "ACCELERATED_FEATURES"} }}
      core_count: {_CORES.get(chip.name, 132)}
      fpus_per_core: {64 if is_ampere else 128}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: 2048
      block_dim_limit_x: {2**31 - 1}
      block_dim_limit_y: 65535
      block_dim_limit_z: 65535
      registers_per_core_limit: 65536
      registers_per_block_limit: 65536
      shared_memory_per_block: {48 * 1024}
      shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
      shared_memory_per_core: {shared_kib * 1024}
      l2_cache_size: {(40 if is_ampere else 50) * 2**20}
      device_memory_size: {int(chip.memory / GPU_MEMORY_SHARE)}
      memory_bandwidth: {(2000 if is_ampere else 3350) * 10**9}
      clock_rate_ghz: {1.41 if is_ampere else 1.98}
      device_interconnect_info {{ active_links: {12 if is_ampere else 18} }}
    }}
    platform_name: "CUDA"
    dnn_version_info {{ major: 9 minor: 10 }}
    device_description_str: "NVIDIA {chip.name.upper()}"
    """
