"""Compiles the real training step for hardware that is not present, with libtpu or with XLA's GPU compiler."""

import math
import os
import re
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from graft.core.errors import InputError
from graft.core.extras import jax_install_command
from graft.core.progress import note
from graft.models.architecture import Architecture
from graft.trainer.compute import with_tpu_flags
from graft.trainer.config import TrainConfig
from graft.trainer.devices import build_mesh, jax_settings, matmul_precision
from graft.trainer.hardware import temporary_env
from graft.trainer.planning.estimates import StepPlan
from graft.trainer.planning.gpu_target import absent_gpus, without_cudnn
from graft.trainer.stages import largest_trainable, planned_lora
from graft.trainer.topology import Topology
from graft.trainer.train_step import TrainStep

# libtpu would ask the cloud's metadata server where it is, and lock the chips that it expects to find.
_OFFLINE = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TPU_WORKER_HOSTNAMES": "localhost"}


def compiled_bytes(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> int:
    """Returns the compiler's peak memory on each chip, whether or not it fits."""
    note(f"Compiling the training step for {topology.devices} x {topology.chip.name}. This can take minutes.")
    try:
        return peak_bytes(compile_step(config, arch, plan, topology))
    except jax.errors.JaxRuntimeError as error:
        if used := re.search(r"Used ([\d.]+)G of [\d.]+G hbm", str(error)):
            return int(float(used[1]) * 2**30)
        cause = f"The step does not compile for {topology.chip.name}: {str(error)[:600]}"
        raise InputError(cause, "If memory is short, lower batch_size or set `remat: full`.") from None


def compile_step(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> jax.stages.Compiled:
    """Compiles the largest stage's step. Raises JaxRuntimeError, with the compiler's report, if it does not fit."""
    variables = _OFFLINE | {"TPU_ACCELERATOR_TYPE": os.environ.get("TPU_ACCELERATOR_TYPE", "v4-8")}
    variables["LIBTPU_INIT_ARGS"] = with_tpu_flags(os.environ.get("LIBTPU_INIT_ARGS", ""), topology.chip.generation)
    with temporary_env(variables), jax_settings({"jax_platforms": "cpu"}), without_cudnn():
        devices = _absent_tpus(topology) if topology.chip.platform == "tpu" else absent_gpus(topology)
        mesh = build_mesh(plan.mesh, devices, topology.slices)
        trainable, lora = largest_trainable(config, arch), planned_lora(config, arch)
        step = TrainStep(arch, plan.options, config.optimizer, trainable, mesh, lora=lora)
        with matmul_precision(plan.options.precision, topology.chip):
            return step.lower(plan.batch_shape(config)).compile()


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.peak_memory_in_bytes


def _absent_tpus(topology: Topology) -> list[jax.Device]:
    name = topology.chip.name
    if not find_spec("libtpu"):
        raise InputError("--compile needs libtpu.", f"On x86-64 Linux, run `{jax_install_command('tpu')}`.")
    chips = topology.devices // topology.slices // (2 if name in ("v2", "v3") else 1)
    three_dimensional = name in ("v4", "v5p")
    shape = "x".join(map(str, _sides(chips, 3 if three_dimensional else 2)))
    options: dict[str, Any] = {"chip_config_name": "megacore"} if three_dimensional else {}
    if chips < 4:
        options |= {"chips_per_host_bounds": (*_sides(chips, 2), 1)}
    try:
        return topologies.get_topology_desc(f"{name}:{shape}", "tpu", num_slices=topology.slices, **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"libtpu has no {name} slice of {shape} chips: {error}", "Choose a real slice.") from None


def _sides(chips: int, dimensions: int) -> list[int]:
    """Returns a slice's sides, as near to a square or a cube as powers of two allow. A host's four chips are 2x2x1."""
    if chips & (chips - 1):
        raise InputError(f"graft compiles for slices of 2^n chips, not {chips}.", "Choose one, or drop --compile.")
    doublings = int(math.log2(chips))
    sides = [2 ** ((doublings + axis) // dimensions) for axis in range(dimensions)]
    return sides[::-1] if chips <= 4 else sides
