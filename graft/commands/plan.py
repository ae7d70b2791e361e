"""`graft plan`: whether a run fits a slice, and how long it takes, from the model's config alone."""

from dataclasses import asdict, replace

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.lookup import open_model
from graft.models.tokenizer.new_rows import rows_after_adding
from graft.trainer.config import TrainConfig
from graft.trainer.model.names import parameter_count
from graft.trainer.model.stored import architecture_of
from graft.trainer.planning.advice import what_to_change
from graft.trainer.planning.disk import checkpoint_bytes, most_bytes
from graft.trainer.planning.layout import HEADROOM, choose_layout
from graft.trainer.planning.machines import parse_target
from graft.trainer.planning.memory import bytes_per_chip
from graft.trainer.planning.speed import flops_per_token
from graft.trainer.stages import last_step

__all__ = ["plan"]

_TIGHT = "It is within the estimate's error of not fitting: on a TPU, confirm it with --compile."


def plan(config: TrainConfig, target: str, compiled: bool = False, mfu: float = 0.45, new_tokens: int = 0) -> Json:
    """`new_tokens` are those that an earlier stage of a recipe will add to `config.model`."""
    machine, source = parse_target(target), open_model(config.model)
    chip = machine.chip
    if config.accelerator not in ("auto", chip.platform):
        cause = f"The config says `accelerator: {config.accelerator}`, and {target} is a {chip.platform.upper()}."
        raise InputError(cause, "Change one of them.")
    model = architecture_of(source)
    if new_tokens:
        model = replace(model, vocabulary=rows_after_adding(source.raw_config, new_tokens))
    layout = choose_layout(config, model, machine)
    estimate = bytes_per_chip(config, model, layout)
    exact = None
    if compiled:
        from graft.trainer.planning.compiling import compiled_bytes

        exact = compiled_bytes(config, model, layout, machine)
    fits = (exact or estimate) <= chip.memory
    tight = not exact and estimate > HEADROOM * chip.memory
    tokens = last_step(config) * config.tokens_per_step
    speed = mfu * (chip.flops or 0) * machine.devices / flops_per_token(model, config.sequence_length)
    return {
        "target": target,
        "parameters": parameter_count(model),
        "mesh": layout.mesh,
        **asdict(layout.compute),
        "gradient_accumulation": layout.passes,
        "bytes_per_chip": estimate,
        "compiled_bytes_per_chip": exact,
        "available_bytes_per_chip": int(chip.memory),
        "fits": fits,
        "advice": [_TIGHT] * tight if fits else what_to_change(config, model, machine),
        "checkpoint_bytes": checkpoint_bytes(config, model),
        "output_bytes": most_bytes(config, model),
        "tokens": tokens,
        "mfu": mfu,
        "tokens_per_second": speed,
        "hours": tokens / speed / 3600,
    }
