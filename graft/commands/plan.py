"""`graft plan`: whether a run fits a slice, and how long it takes, from the model's config alone."""

from collections.abc import Sequence
from dataclasses import replace

from graft.commands.train import check_settings
from graft.core.storage import Json
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.params import active_parameter_count, parameter_count
from graft.models.rope_extension import with_rope
from graft.models.tying import says_tied
from graft.trainer.config import TrainConfig
from graft.trainer.hardware import temporary_env
from graft.trainer.planning.estimates import bytes_per_chip
from graft.trainer.planning.run import PlannedRun
from graft.trainer.planning.speed import ASSUMED_MFU, mfu_limit, seconds_per_step
from graft.trainer.planning.step_plan import HEADROOM, check_accelerator, plan_step, what_to_change
from graft.trainer.planning.storage import checkpoint_bytes, max_output_bytes
from graft.trainer.topology import parse_target

__all__ = ["plan"]

_TIGHT = "It fits by less than the estimate's error: confirm it with --compile."


def plan(
    config: TrainConfig,
    target: str,
    compiled: bool = False,
    mfu: float = ASSUMED_MFU,
    vocab_size: int | None = None,
    untie: bool = False,
) -> Json:
    """Plans a run on hardware that need not be present. It reads none of the model's weights.

    Args:
        config: The run to plan.
        target: The hardware, such as `v5e-16`, `h100-8` or `2xv4-32`.
        compiled: Whether to ask the compiler for the memory too, which needs the `tpu` or the `cuda` extra.
        mfu: The model FLOPs utilization to assume for the time.
        vocab_size: The vocabulary size that earlier stages of a recipe will give `config.model`.
        untie: Whether an earlier stage will give it a head of its own.

    Returns:
        `fits` and `advice`; the chosen `mesh`, `precision`, `attention`, `remat` and `gradient_accumulation`;
        `bytes_per_chip`, `compiled_bytes_per_chip`, `available_bytes_per_chip`, `checkpoint_bytes` and `output_bytes`;
        and `target`, `parameters`, `active_parameters`, `tokens`, `mfu`, `mfu_limit` (the most that the links
        allow), `tokens_per_second` and `hours`.

    Raises:
        InputError: The target or the model is unknown, or the config cannot run on the target at any size.
    """
    parse_target(target)
    run = read_run(config, vocab_size, untie, new_tokens_to_come=vocab_size is not None)
    return plan_run(run, target, compiled, mfu)


def read_run(
    config: TrainConfig,
    vocab_size: int | None = None,
    untie: bool = False,
    new_tokens_to_come: bool = False,
    earlier: Sequence[TrainConfig] = (),
) -> PlannedRun:
    """Returns the run on a model that earlier stages may yet change, once its settings have passed the job's checks."""
    model = open_model(config.model)
    tied = read_architecture(model.config).tie_word_embeddings and says_tied(model.config) and not untie
    base = model.config.settled()
    for run in earlier:
        base = with_rope(base, run.rope, run.longest_sequence)
    arch = read_architecture(with_rope(base, config.rope, config.longest_sequence))
    arch = replace(arch, tie_word_embeddings=tied)
    if vocab_size:
        per_layer = arch.per_layer_embeddings and replace(arch.per_layer_embeddings, vocab_size=vocab_size)
        arch = replace(arch, vocab_size=vocab_size, per_layer_embeddings=per_layer)
    check_settings(config, model, arch, new_tokens_to_come)
    return PlannedRun(config, arch, read_architecture(base).max_position_embeddings)


def plan_run(run: PlannedRun, target: str, compiled: bool, mfu: float) -> Json:
    """Returns what `plan` does."""
    config, arch, topology = run.config, run.arch, parse_target(target)
    chip = topology.chip
    check_accelerator(config, chip.platform, target)
    step_plan = plan_step(config, arch, topology)
    estimate, exact = bytes_per_chip(config, arch, step_plan), None
    if compiled:
        with temporary_env():  # importing JAX sets variables
            from graft.trainer.planning.compiling import compiled_bytes

            exact = compiled_bytes(config, arch, step_plan, topology)
    fits = max(estimate, exact or 0) <= chip.memory  # a job goes by the estimate, and then by the compiler
    if not fits:
        advice = what_to_change(config, arch, topology)
    else:
        advice = [_TIGHT] if not exact and estimate > HEADROOM * chip.memory else []
    seconds = seconds_per_step(config, arch, step_plan, topology, mfu)
    return {
        "target": target,
        "parameters": parameter_count(arch),
        "active_parameters": active_parameter_count(arch),
        "mesh": step_plan.shown_mesh,
        "precision": step_plan.options.precision,
        "attention": step_plan.options.attention,
        "remat": step_plan.options.remat,
        "gradient_accumulation": step_plan.grad_accum_steps,
        "bytes_per_chip": estimate,
        "compiled_bytes_per_chip": exact,
        "available_bytes_per_chip": int(chip.memory),
        "fits": fits,
        "advice": advice,
        "checkpoint_bytes": checkpoint_bytes(run),
        "output_bytes": max_output_bytes(run),
        "tokens": run.steps * config.tokens_per_step,
        "mfu": mfu,
        "mfu_limit": mfu_limit(config, arch, step_plan, topology),
        "tokens_per_second": config.tokens_per_step / seconds,
        "hours": run.steps * seconds / 3600,
    }
