"""Estimates of a training step's time: its arithmetic, and its traffic between devices."""

from graft.models.architecture import Architecture
from graft.models.params import parameter_count
from graft.trainer.config import TrainConfig
from graft.trainer.planning.estimates import StepPlan, flops_per_token
from graft.trainer.planning.meshes import crosses_nodes
from graft.trainer.stages import largest_trainable, state_table
from graft.trainer.topology import Topology

ASSUMED_MFU = 0.45
SLOW_LINK_BYTES = {"tpu": 3e9, "gpu": 12.5e9}  # a second, for each device, to other slices or nodes

_REMAT_COST = {"none": 1.0, "light": 1.05, "full": 1.3}
_CPU_REMAT_COST = _REMAT_COST | {"none": 1.15}  # a CPU recomputes the cheap values faster than it fetches them
_MICROBATCH_COST = 1000  # casting the weights and adding up gradients takes about as long as this many tokens


def seconds_per_step(
    config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology, mfu: float = ASSUMED_MFU
) -> float:
    """Returns the time at the assumed MFU, or that of the traffic if the links are too slow to reach it."""
    return _seconds_at_peak(config, arch, topology) / min(mfu, mfu_limit(config, arch, plan, topology))


def mfu_limit(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> float:
    """Returns the most MFU that the links allow, if all traffic overlaps the arithmetic."""
    sum_ratio = _sum_seconds(config, arch, plan, topology) / _seconds_at_peak(config, arch, topology)
    return 1 / max(1, _gather_ratio(config, arch, plan, topology), sum_ratio)


def relative_time(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> float:
    """Compares plans that have one mesh. Microbatches too small to hide the gathers cost more than remat does."""
    remat = (_CPU_REMAT_COST if topology.chip.platform == "cpu" else _REMAT_COST)[plan.options.remat]
    overhead = 1 + _MICROBATCH_COST / plan.microbatch_tokens(config)
    return remat * overhead * max(1, _gather_ratio(config, arch, plan, topology))


def _seconds_at_peak(config: TrainConfig, arch: Architecture, topology: Topology) -> float:
    assert topology.chip.flops
    flops = config.tokens_per_step * flops_per_token(arch, config.sequence_length, frozen=bool(config.lora))
    return flops / (topology.chip.flops * topology.devices)


def _gather_ratio(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> float:
    """Returns the time of FSDP's traffic, as a multiple of the time of the arithmetic at peak speed."""
    chip, mesh = topology.chip, plan.mesh
    if not chip.flops or mesh["fsdp"] * mesh["context"] == 1:
        return 0
    min_tokens = chip.min_tokens
    if crosses_nodes(mesh, topology):  # the GPUs of a node share what it receives
        min_tokens = max(min_tokens, chip.flops / (SLOW_LINK_BYTES["gpu"] * topology.devices / topology.nodes))
    # All experts are gathered, though a token uses few of them.
    gathered_per_used = 6 * parameter_count(arch) / mesh["expert"] / flops_per_token(arch, config.sequence_length)
    return min_tokens * gathered_per_used / plan.microbatch_tokens(config)


def _sum_seconds(config: TrainConfig, arch: Architecture, plan: StepPlan, topology: Topology) -> float:
    """Returns the time to sum the float32 gradients over the slow links, once a step."""
    if topology.islands == 1 or plan.mesh["data"] == 1:
        return 0
    table = state_table(config, arch)
    shard = 4 * sum(table[name].size for name in largest_trainable(config, arch)) / plan.state_shards
    return 2 * shard * (1 - 1 / topology.islands) / SLOW_LINK_BYTES[topology.chip.platform]
