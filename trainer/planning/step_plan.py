"""Chooses what the config leaves on `auto`, and refuses a run that does not fit, for `plan`, dry runs and jobs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from graft.core.errors import InputError, Problems
from graft.core.sizes import format_size
from graft.models.architecture import Architecture
from graft.trainer.compute import HOPPER, ComputeOptions
from graft.trainer.config import MeshConfig, TrainConfig
from graft.trainer.planning.estimates import MemoryEstimator, StepPlan, bytes_per_chip
from graft.trainer.planning.meshes import Mesh, batch_shards, divisors, list_meshes
from graft.trainer.planning.speed import relative_time
from graft.trainer.topology import CHIPS, Chip, Topology

HEADROOM = 0.87  # the estimate can be 15% short of the compiler's figure
_TIGHTNESS_STEP = (1 - HEADROOM) / 3  # past the headroom, a slower plan must save this share of the memory
_EXPERT_KERNELS = {"tpu": "ragged", "gpu": "batched", "cpu": "tiled"}

_Suggestion = tuple[str, TrainConfig, Topology]


def require_fit(
    config: TrainConfig, arch: Architecture, topology: Topology, kernels: ComputeOptions | None = None
) -> StepPlan:
    """Returns `plan_step`'s plan, or refuses the run if that needs more memory than a device has."""
    plan = plan_step(config, arch, topology, kernels)
    needed, available = bytes_per_chip(config, arch, plan), topology.chip.memory
    if available and needed > available:  # an unlisted device may not tell its memory
        raise InputError(
            f"The run does not fit {topology.devices} x {topology.chip.name}: it needs about {format_size(needed)} "
            f"on each chip, which has {format_size(available)}.",
            " Or: ".join(what_to_change(config, arch, topology)),
        )
    return plan


def plan_step(
    config: TrainConfig, arch: Architecture, topology: Topology, kernels: ComputeOptions | None = None
) -> StepPlan:
    """Chooses mesh, kernels, remat and accumulation: the fastest plan that fits, or else the smallest.

    `kernels` takes the place of what `choose_kernels` returns, as when one of those has failed on this hardware.
    """
    check_shapes(config, arch)
    choose_kernels(config, arch, topology.chip)
    estimator = MemoryEstimator(config, arch)

    def tightness(plan: StepPlan) -> int:
        share = estimator.bytes_per_chip(plan) / max(1, topology.chip.memory)
        return math.ceil(max(0, share - HEADROOM) / _TIGHTNESS_STEP)

    best = None
    for mesh in list_meshes(config, arch, topology):
        plans = _plans(config, arch, topology.chip, mesh, kernels)
        if plans:
            least = min(map(tightness, plans))
            roomy = [plan for plan in plans if tightness(plan) == least]
            plan = min(roomy, key=lambda each: relative_time(config, arch, each, topology))
            if not least:
                return plan
            if not best or least < tightness(best):
                best = plan
    if not best:
        microbatches = config.gradient_accumulation or 1
        multiple = microbatches * batch_shards(list_meshes(config, arch, topology)[0])
        raise InputError(
            f"A batch_size of {config.batch_size} does not divide among {topology.devices} devices"
            + (f" in {microbatches} microbatches." if microbatches > 1 else "."),
            f"Make it a multiple of {multiple}.",
        )
    return best


def _plans(
    config: TrainConfig, arch: Architecture, chip: Chip, mesh: Mesh, kernels: ComputeOptions | None
) -> list[StepPlan]:
    per_device, left_over = divmod(config.batch_size, batch_shards(mesh))
    try:
        options = choose_kernels(config, arch, chip, mesh["context"])
    except InputError:  # the config names a kernel that cannot shard the sequence so
        return []
    if kernels and kernels.attention in (options.attention, "xla"):
        options = kernels
    elif kernels:  # their attention cannot shard the sequence so
        options = replace(options, experts=kernels.experts)
    return [
        StepPlan(mesh, grad_accum_steps, replace(options, remat=remat), chip.platform)
        for grad_accum_steps in ([] if left_over else divisors(per_device))
        for remat in ("none", "light", "full")
        if config.gradient_accumulation in (None, grad_accum_steps) and config.remat in ("auto", remat)
    ]


def check_shapes(config: TrainConfig, arch: Architecture) -> None:
    """Refuses the settings that no hardware could run with this model."""
    mesh, positions = config.mesh, arch.max_position_embeddings
    with Problems() as problems:
        if config.sequence_length > positions:
            cause = f"sequence_length is {config.sequence_length}, but {config.model} has {positions} positions."
            problems.add(cause, "Lower it, or extend the context with `rope`.")
        multiple = (mesh.data or 1) * (mesh.fsdp or 1) * (mesh.expert or 1) * (config.gradient_accumulation or 1)
        if config.batch_size % multiple:
            cause = f"A batch_size of {config.batch_size} does not divide by `mesh` and `gradient_accumulation`."
            problems.add(cause, f"Make it a multiple of {multiple}, or remove those keys.")
        with problems.checking():
            list_meshes(config, arch, Topology(CHIPS["v4"], math.prod(mesh.model_dump(exclude_none=True).values())))
        with problems.checking():
            choose_kernels(config, arch, CHIPS["v4" if config.attention == "splash" else "h100"])


def check_accelerator(config: TrainConfig, platform: str, hardware: str) -> None:
    """Refuses hardware of another platform than the config asks for."""
    if config.accelerator not in ("auto", platform):
        cause = f"The config says `accelerator: {config.accelerator}`, and {hardware} is a {platform.upper()}."
        raise InputError(cause, "Change one of them.")


def choose_kernels(config: TrainConfig, arch: Architecture, chip: Chip, context: int | None = None) -> ComputeOptions:
    """Chooses the precision and the kernels. `context` is that axis of the mesh, by default the config's or 1."""
    precision = choose_precision(config.precision, chip)
    attention = _choose_attention(config, arch, chip, precision, context or config.mesh.context or 1)
    return ComputeOptions(precision, attention, experts=_EXPERT_KERNELS[chip.platform]).tuned_for(chip)


def choose_precision(precision: str, chip: Chip) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if chip.has_bfloat16 else "float32"


def _choose_attention(config: TrainConfig, arch: Architecture, chip: Chip, precision: str, context: int) -> str:
    splash_multiple = 128 if context == 1 else 256 * context
    largest_head = 256 if chip.compute_capability >= HOPPER else 128
    needs = {
        "splash": {
            "a TPU from v4 on": chip.platform == "tpu" and chip.has_fused_attention,
            f"a sequence_length that is a multiple of {splash_multiple}": config.sequence_length % splash_multiple == 0,
        },
        "cudnn": {
            "an NVIDIA GPU from Ampere on": chip.platform == "gpu" and chip.has_fused_attention,
            "bfloat16": precision == "bfloat16",
            "an even sequence_length": config.sequence_length % 2 == 0,
            f"a head_dim up to {largest_head}": all(each.head_dim <= largest_head for each in arch.attentions),
            "a model without attn_logit_softcapping": not any(each.softcap for each in arch.attentions),
            "a model without attention sinks": not any(each.sinks for each in arch.attentions),
            "a mesh without `context`": context == 1,
        },
        "xla": {},
    }
    if config.attention == "auto":
        return next(kernel for kernel, needed in needs.items() if all(needed.values()))
    if unmet := [need for need, met in needs[config.attention].items() if not met]:
        raise InputError(f"`attention: {config.attention}` needs {' and '.join(unmet)}.", "Set `attention: auto`.")
    return config.attention


def what_to_change(config: TrainConfig, arch: Architecture, topology: Topology) -> list[str]:
    """Suggests changes to a run that does not fit. Each one is planned, and offered only if it fits."""

    def fits(config: TrainConfig, topology: Topology) -> bool:
        try:
            return bytes_per_chip(config, arch, plan_step(config, arch, topology)) <= HEADROOM * topology.chip.memory
        except InputError:
            return False

    kinds = (_other_settings(config, topology), _shorter_sequences(config, topology), _more_chips(config, topology))
    advice = [next((text for text, changed, chips in kind if fits(changed, chips)), None) for kind in kinds]
    return [text for text in advice if text] or ["Use chips with more memory, or a smaller model."]


def _other_settings(config: TrainConfig, topology: Topology) -> Iterator[_Suggestion]:
    automatic = {
        "mesh": MeshConfig(),
        "remat": "auto",
        "gradient_accumulation": None,
        "precision": "auto",
        "attention": "auto",
    }
    if fixed := [f"`{key}`" for key, value in automatic.items() if getattr(config, key) != value]:
        yield f"Remove {' and '.join(fixed)}, and let graft choose.", config.model_copy(update=automatic), topology
    optimizer = config.optimizer.model_copy(update={"name": "adafactor"})
    yield "Set `optimizer.name: adafactor`.", config.model_copy(update={"optimizer": optimizer}), topology


def _shorter_sequences(config: TrainConfig, topology: Topology) -> Iterator[_Suggestion]:
    for factor in (2, 4, 8):
        length, batch_size = config.sequence_length // factor, config.batch_size * factor
        if length >= 256:
            text = f"Set `sequence_length: {length}` and `batch_size: {batch_size}`."
            yield text, config.model_copy(update={"sequence_length": length, "batch_size": batch_size}), topology


def _more_chips(config: TrainConfig, topology: Topology) -> Iterator[_Suggestion]:
    chip = topology.chip
    for factor in (2, 4, 8, 16, 32, 64) if chip.platform != "cpu" else ():
        devices = topology.devices * factor
        nodes = max(topology.nodes, math.ceil(devices / chip.per_node)) if chip.platform == "gpu" else 1
        larger = replace(topology, devices=devices, nodes=nodes if devices % nodes == 0 else topology.nodes)
        batch_size = max(config.batch_size, devices)
        text = f"Use {larger.target}" + (
            f", with `batch_size: {batch_size}`." if batch_size > config.batch_size else "."
        )
        yield text, config.model_copy(update={"batch_size": batch_size}), larger
