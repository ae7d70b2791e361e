"""Puts a model on the devices at hand: whole on each if it fits, else sharded, and else read a layer at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from graft.core.hosts import Host
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.folder import Model
from graft.models.params import Axis, param_table, parameter_count
from graft.trainer.devices import all_gather, build_mesh, describe, jax_settings, matmul_precision, use_devices
from graft.trainer.evaluation.config import DeviceSettings
from graft.trainer.layerwise import MATRIX_ROLES, LayerwiseModel
from graft.trainer.planning.meshes import divisors
from graft.trainer.planning.step_plan import choose_precision
from graft.trainer.topology import Topology

WEIGHTS_SHARE = 0.6  # of a device's memory. The rest is for activations and caches


class Placement(NamedTuple):
    shards: int  # the devices that share one copy of the weights
    weight_dtype: str
    keep_weights: bool


@contextmanager
def using(settings: DeviceSettings, host: Host) -> Iterator[Topology]:
    """Starts JAX for the work in the block."""
    # Only the first host would write to the cache of compiled programs, and the hosts have no folder in common.
    with (
        jax_settings({"jax_enable_compilation_cache": False} if host.count > 1 else {}),
        use_devices(settings.accelerator, host) as topology,
        matmul_precision(choose_precision(settings.precision, topology.chip), topology.chip),
    ):
        yield topology


def load_model(model: Model, arch: Architecture | None, settings: DeviceSettings, topology: Topology) -> LayerwiseModel:
    """Plans where the weights go. They are read when they are first needed."""
    decoder, precision = open_decoder(model, arch), choose_precision(settings.precision, topology.chip)
    memory = _memory_for_weights(topology) if settings.memory is None else settings.memory
    shards, weight_dtype, keep_weights = _place(decoder, precision, memory, topology)
    if not keep_weights:
        model = model.kept_locally()
    elif jax.process_count() == 1:  # on several hosts, each reads only its own part from the Hub
        model.download()
    mesh = None
    if topology.devices > 1:
        tensor = _tensor_shards(decoder.architecture, shards)
        sizes = {"data": topology.devices // shards, "fsdp": shards // tensor, "tensor": tensor}
        mesh = build_mesh(sizes, jax.devices(), topology.slices)
    decoder = StoredDecoder(model, decoder.architecture, decoder.layout)
    return LayerwiseModel(decoder, precision, keep_weights, mesh, weight_dtype)


def describe_run(model: LayerwiseModel, topology: Topology) -> str:
    shards = model.mesh.size // model.mesh.shape["data"] if model.mesh else 1
    where = "held in memory" if model.keeps_weights else "read a layer at a time"
    sharded = f", and sharded over {shards} devices" if shards > 1 else ""
    return f"Running {model.name} on {describe(topology)}, in {model.precision}. It is {where}{sharded}."


def _memory_for_weights(topology: Topology) -> float:
    memory = topology.chip.memory
    if topology.chip.platform == "cpu":  # other programs use it too
        memory = min(memory, float(all_gather(psutil.virtual_memory().available / jax.local_device_count()).min()))
    return WEIGHTS_SHARE * memory


def _place(decoder: StoredDecoder, precision: str, memory: float, topology: Topology) -> Placement:
    """Shards as little as it can. Weights that are stored in bfloat16 may stay so, which loses nothing but time."""
    arch, stored = decoder.architecture, decoder.weights.tensors
    matrices = [name for name, part in decoder.param_tensors.items() if part.param.role in MATRIX_ROLES]
    narrowest = "bfloat16" if all(stored[name].dtype == "BF16" for name in matrices) else precision
    # Every matrix has a hidden axis, so a divisor of hidden_size can shard them all.
    choices = divisors(math.gcd(topology.devices // topology.slices, arch.hidden_size))
    for shards in choices:
        for dtype in (precision, narrowest):
            if parameter_count(arch) * jnp.dtype(dtype).itemsize <= memory * shards:
                return Placement(shards, dtype, keep_weights=True)
    return Placement(choices[-1], narrowest, keep_weights=False)


def _tensor_shards(arch: Architecture, shards: int) -> int:
    """A host's devices split the heads and the MLP, so that generating a token moves no weights between them."""
    heads = [each.num_kv_heads for each in arch.attentions] + [net.num_key_heads for net in arch.delta_nets]
    params = param_table(arch).values()
    sizes = [param.shape[param.axes.index(Axis.MLP)] for param in params if Axis.MLP in param.axes]
    return math.gcd(shards, jax.local_device_count(), *heads, *sizes)
