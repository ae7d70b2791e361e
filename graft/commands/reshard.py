"""`graft reshard`: joins, splits and casts a model's shards, without loading the model."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from graft.core.config import Config, ModelRef, Size
from graft.core.errors import InputError, Problems
from graft.core.output import Output
from graft.core.storage import Json, Location
from graft.export.diffusion import suggest_export
from graft.models.fingerprint import fingerprint_model
from graft.models.folder import Model
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.destinations import (
    Input,
    hub_pins,
    is_one_file,
    open_input,
    pin_input,
    result_without_inputs,
    safetensors_output,
    write_model,
)
from graft.models.writing.plan import plan_folder
from graft.weights.dtypes import parse_dtype


class ReshardConfig(Config):
    """What to reshard, and how.

    Attributes:
        model: A model, a diffusers pipeline, a folder of shards or a training checkpoint.
        shards: How many shards to write.
        max_shard_size: The size of the largest shard, such as "2GB". Give this or `shards`.
        dtype: The type to cast floats to, such as "bf16". By default each tensor keeps its own.
    """

    model: ModelRef
    shards: PositiveInt | None = None
    max_shard_size: Annotated[Size, Field(gt=0)] | None = None
    dtype: Annotated[str, AfterValidator(parse_dtype)] | None = None

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.shards and self.max_shard_size:
            raise ValueError("Give --shards or --max-shard-size, not both")
        return self


def reshard(config: ReshardConfig, out: Location) -> Json:
    """Copies a model into new shards. Call it again to resume.

    Args:
        config: The model, and how to split it.
        out: A folder, or one file if the name ends in .safetensors.

    Returns:
        `model` (the output), the number of `tensors`, their `bytes`, the size of each of the `shards`, and the names
        of all `files`. For a training checkpoint, `checkpoint` and `bytes`, with a description of the checkpoint.

    Raises:
        InputError: The model or the settings are wrong, or `out` holds something else.
        JobError: Reading or writing failed.
    """
    output = safetensors_output(out, "reshard", config)
    is_joining = not config.max_shard_size and config.shards in (None, 1)
    if is_one_file(output) and not is_joining:
        raise InputError(f"{output.path} is one file, so it has no shards.", "Name a folder, or leave the option out.")
    if result := result_without_inputs(output):
        return result
    with Problems() as problems:
        model = open_input(config.model, output, problems)
        if not model.is_training_checkpoint:
            folder = plan_folder(model, config.dtype, config.shards, config.max_shard_size, is_one_file(output))
            folder.check()
        elif config.dtype or is_one_file(output):
            cause = f"{config.model} is a training checkpoint, which stays a folder in float32."
            problems.add(cause, "For its weights alone, use `graft export --format hf`.")
    if model.is_training_checkpoint:
        return _reshard_checkpoint(config, model, output)
    if is_joining:
        suggest_export(config.model, {name for plan in folder.plans for name in plan.weights.tensors})
    return write_model(output, folder, hub_pins(model))


def _reshard_checkpoint(config: ReshardConfig, model: Model, output: Output) -> Json:
    from graft.weights.training.rewrite import rewrite_checkpoint

    with output.claim():
        pin_input(output, Input(model.name, fingerprint_model(model), lambda: model.stored.fingerprint))
        if output.result and is_complete(output.path):
            return output.result
        output.reopen()
        result = rewrite_checkpoint(model.folder, output.path, config.shards, config.max_shard_size)
        return mark_complete(output, result)
