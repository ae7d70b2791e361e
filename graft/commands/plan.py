"""`graft plan`: whether a run fits a slice, and how long it takes, from the model's config alone."""

from dataclasses import asdict, replace

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.params import parameter_count
from graft.models.tying import says_tied
from graft.trainer.config import TrainConfig
from graft.trainer.hardware import temporary_env
from graft.trainer.planning.estimates import bytes_per_chip, checkpoint_bytes, flops_per_token, max_output_bytes
from graft.trainer.planning.step_plan import HEADROOM, plan_step, what_to_change
from graft.trainer.stages import last_step
from graft.trainer.topology import parse_target

__all__ = ["plan"]

_TIGHT = "It fits by less than the estimate's error: on a TPU, confirm it with --compile."


def plan(
    config: TrainConfig,
    target: str,
    compiled: bool = False,
    mfu: float = 0.45,
    vocab_size: int | None = None,
    untie: bool = False,
) -> Json:
    """Plans a run on hardware that need not be present. It reads only the model's config.json.

    Args:
        config: The run to plan.
        target: The hardware, such as `v5e-16`, `h100-8` or `2xv4-32`.
        compiled: Whether to ask the TPU compiler for the memory too, which needs libtpu.
        mfu: The model FLOPs utilization to assume for the time.
        vocab_size: The vocabulary size that earlier stages of a recipe will give `config.model`.
        untie: Whether an earlier stage will give it a head of its own.

    Returns:
        `fits` and `advice`; the chosen `mesh`, `precision`, `attention`, `remat` and `gradient_accumulation`;
        `bytes_per_chip`, `compiled_bytes_per_chip`, `available_bytes_per_chip`, `checkpoint_bytes` and `output_bytes`;
        and `target`, `parameters`, `tokens`, `mfu`, `tokens_per_second` and `hours`.

    Raises:
        InputError: The target or the model is unknown, or the config cannot run on the target at any size.
    """
    topology, model_config = parse_target(target), open_model(config.model).config
    chip = topology.chip
    if config.accelerator not in ("auto", chip.platform):
        cause = f"The config says `accelerator: {config.accelerator}`, and {target} is a {chip.platform.upper()}."
        raise InputError(cause, "Change one of them.")
    arch = read_architecture(model_config)
    tied = arch.tie_word_embeddings and says_tied(model_config) and not untie
    arch = replace(arch, vocab_size=vocab_size or arch.vocab_size, tie_word_embeddings=tied)
    step_plan = plan_step(config, arch, topology)
    estimate, exact = bytes_per_chip(config, arch, step_plan), None
    if compiled:
        with temporary_env():  # importing JAX sets variables
            from graft.trainer.planning.compiling import compiled_bytes

            exact = compiled_bytes(config, arch, step_plan, topology)
    fits = (exact or estimate) <= chip.memory
    if not fits:
        advice = what_to_change(config, arch, topology)
    else:
        advice = [_TIGHT] if not exact and estimate > HEADROOM * chip.memory else []
    tokens = last_step(config) * config.tokens_per_step
    speed = mfu * (chip.flops or 0) * topology.devices / flops_per_token(arch, config.sequence_length)
    return {
        "target": target,
        "parameters": parameter_count(arch),
        "mesh": step_plan.mesh,
        **asdict(step_plan.options),
        "gradient_accumulation": step_plan.grad_accum_steps,
        "bytes_per_chip": estimate,
        "compiled_bytes_per_chip": exact,
        "available_bytes_per_chip": int(chip.memory),
        "fits": fits,
        "advice": advice,
        "checkpoint_bytes": checkpoint_bytes(config, arch),
        "output_bytes": max_output_bytes(config, arch),
        "tokens": tokens,
        "mfu": mfu,
        "tokens_per_second": speed,
        "hours": tokens / speed / 3600,
    }
