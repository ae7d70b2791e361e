"""Chooses what the config leaves on `auto`, and says what to change when a run does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

from graft.core.errors import InputError, Problems
from graft.models.architecture import Architecture
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import MeshConfig, TrainConfig
from graft.trainer.planning.estimates import StepPlan, bytes_per_chip
from graft.trainer.topology import CHIPS, Chip, Topology

HEADROOM = 0.87  # the estimate can be 15% short of the compiler's figure
_REMAT_COST = {"none": 1.0, "light": 1.05, "full": 1.3}
_MICROBATCH_COST = 1000  # gathering the weights and adding up gradients takes about as long as this many tokens

_Suggestion = tuple[str, TrainConfig, Topology]


def plan_step(config: TrainConfig, arch: Architecture, topology: Topology) -> StepPlan:
    """Chooses mesh, precision, attention, remat and accumulation: the fastest plan that fits, or else the smallest."""
    check_shapes(config, arch)
    precision = choose_precision(config.precision, topology.chip)
    attention = choose_attention(config, arch, topology.chip, precision)
    plans = [
        StepPlan(mesh, grad_accum_steps, ComputeOptions(precision, attention, remat))
        for mesh in _meshes(config, arch, topology)
        for grad_accum_steps in _grad_accum_choices(config, mesh)
        for remat in _REMAT_COST
        if config.remat in ("auto", remat)
    ]
    if not plans:
        microbatches = config.gradient_accumulation or 1
        raise InputError(
            f"A batch_size of {config.batch_size} does not divide among {topology.devices} devices"
            + (f" in {microbatches} microbatches." if microbatches > 1 else "."),
            f"Make it a multiple of {topology.devices * microbatches}.",
        )
    # A CPU recomputes the cheap values faster than it stores and fetches them.
    remat_cost = _REMAT_COST | ({"none": 1.15} if topology.chip.platform == "cpu" else {})

    def cost(plan: StepPlan) -> tuple[float, int, float]:
        excess = max(0, bytes_per_chip(config, arch, plan) - HEADROOM * topology.chip.memory)
        time = remat_cost[plan.options.remat] * (1 + _MICROBATCH_COST / plan.microbatch_tokens(config))
        return excess, plan.mesh["tensor"], time

    return min(plans, key=cost)


def check_shapes(config: TrainConfig, arch: Architecture) -> None:
    """Refuses the settings that no hardware could run with this model."""
    mesh, positions = config.mesh, arch.max_position_embeddings
    with Problems() as problems:
        if config.sequence_length > positions:
            cause = f"sequence_length is {config.sequence_length}, but {config.model} has {positions} positions."
            problems.add(cause, "Lower it, or raise max_position_embeddings in a copy of the model's config.json.")
        multiple = (mesh.data or 1) * (mesh.fsdp or 1) * (config.gradient_accumulation or 1)
        if config.batch_size % multiple:
            cause = f"A batch_size of {config.batch_size} does not divide by `mesh` and `gradient_accumulation`."
            problems.add(cause, f"Make it a multiple of {multiple}, or remove those keys.")
        with problems.checking():
            _meshes(config, arch, Topology(CHIPS["v4"], (mesh.data or 1) * (mesh.fsdp or 1) * (mesh.tensor or 1)))
        with problems.checking():
            best = CHIPS["v4" if config.attention == "splash" else "h100"]
            choose_attention(config, arch, best, choose_precision(config.precision, best))


def choose_precision(precision: str, chip: Chip) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if chip.has_bfloat16 else "float32"


def choose_attention(config: TrainConfig, arch: Architecture, chip: Chip, precision: str) -> str:
    needs = {
        "splash": {
            "a TPU from v4 on": chip.platform == "tpu" and chip.has_fused_attention,
            "a sequence_length that is a multiple of 128": config.sequence_length % 128 == 0,
        },
        "cudnn": {
            "an NVIDIA GPU from Ampere on": chip.platform == "gpu" and chip.has_fused_attention,
            "bfloat16": precision == "bfloat16",
            "an even sequence_length": config.sequence_length % 2 == 0,
            "a head_dim that is a multiple of 8, up to 128": arch.head_dim <= 128 and arch.head_dim % 8 == 0,
            "a model without attn_logit_softcapping": not arch.attn_logit_softcapping,
        },
        "xla": {},
    }
    if config.attention == "auto":
        return next(kernel for kernel, needed in needs.items() if all(needed.values()))
    if unmet := [need for need, met in needs[config.attention].items() if not met]:
        raise InputError(f"`attention: {config.attention}` needs {' and '.join(unmet)}.", "Set `attention: auto`.")
    return config.attention


def _meshes(config: TrainConfig, arch: Architecture, topology: Topology) -> list[dict[str, int]]:
    """Lists the meshes that agree with the config. Only `data` crosses slices."""
    wanted, devices, kv_heads = config.mesh, topology.devices, arch.num_key_value_heads
    meshes = []
    for tensor in [wanted.tensor] if wanted.tensor else _divisors(kv_heads):
        # Every matrix has a hidden axis, so a mesh that divides hidden_size can shard them all.
        most_fsdp = math.gcd(devices // ((wanted.data or topology.slices) * tensor), arch.hidden_size // tensor)
        fsdp = wanted.fsdp or most_fsdp or 1
        data = wanted.data or devices // (fsdp * tensor)
        divides = all(size % tensor == 0 for size in (kv_heads, arch.intermediate_size, config.sequence_length))
        divides &= arch.hidden_size % (fsdp * tensor) == 0
        if data * fsdp * tensor == devices and data % topology.slices == 0 and divides:
            meshes.append({"data": data, "fsdp": fsdp, "tensor": tensor})
    if not meshes:
        raise InputError(
            f"The mesh {wanted.model_dump(exclude_none=True)} does not fit {devices} devices and this model.",
            f"Remove `mesh`, or make its sizes multiply to {devices}, with `data` a multiple of {topology.slices}, "
            f"`fsdp` x `tensor` a divisor of hidden_size, {arch.hidden_size}, and "
            f"`tensor` a divisor of the {kv_heads} key-value heads, intermediate_size and sequence_length.",
        )
    return meshes


def _grad_accum_choices(config: TrainConfig, mesh: dict[str, int]) -> list[int]:
    per_device, left_over = divmod(config.batch_size, mesh["data"] * mesh["fsdp"])
    return [] if left_over else [n for n in _divisors(per_device) if config.gradient_accumulation in (None, n)]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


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
    for factor in (2, 4, 8, 16, 32, 64):
        larger = replace(topology, devices=topology.devices * factor)
        batch_size = max(config.batch_size, larger.devices)
        target = f"{topology.chip.name}-{larger.devices // topology.slices * topology.chip.counted}"
        text = f"Use {target}" + (f", with `batch_size: {batch_size}`." if batch_size > config.batch_size else ".")
        yield text, config.model_copy(update={"batch_size": batch_size}), larger
