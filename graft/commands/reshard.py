"""`graft reshard`: joins, splits and casts, without loading the model."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from graft.core.config import Config, Size
from graft.core.errors import InputError, Problems
from graft.core.output import Output
from graft.core.storage import Json, Location, is_file
from graft.export.diffusion import suggest_export
from graft.models.folder import Model
from graft.models.writing.destinations import is_one_file, pin, reopen, safetensors_output, write_model
from graft.models.writing.draft import draft_folder
from graft.weights.dtypes import parse_dtype


class ReshardConfig(Config):
    model: str
    shards: PositiveInt | None = None
    max_shard_size: Annotated[Size, Field(gt=0)] | None = None
    dtype: Annotated[str, AfterValidator(parse_dtype)] | None = None

    @model_validator(mode="after")
    def _one_way_to_split(self) -> "ReshardConfig":
        if self.shards and self.max_shard_size:
            raise ValueError("Give --shards or --max-shard-size, not both")
        return self


def reshard(config: ReshardConfig, out: Location) -> Json:
    """An `out` that ends in .safetensors is one file, and any other a folder."""
    output = safetensors_output(out, "reshard", config.model_dump(mode="json"))
    is_joining = not config.max_shard_size and config.shards in (None, 1)
    if is_one_file(output) and not is_joining:
        raise InputError(f"{output.path} is one file, so it has no shards.", "Name a folder, or leave the option out.")
    with Problems() as problems:
        model = reopen(config.model, output, problems)
        if model.is_training_checkpoint:
            _check_rewrite(config, output)
        else:
            folder = draft_folder(model, config.dtype, config.shards, config.max_shard_size, is_one_file(output))
    if model.is_training_checkpoint:
        return _rewrite(config, model, output)
    if is_joining:
        suggest_export(config.model, {name for draft in folder.drafts for name in draft.weights.tensors})
    return write_model(output, model, folder)


def _check_rewrite(config: ReshardConfig, output: Output) -> None:
    if config.dtype or is_one_file(output):
        cause = f"{config.model} is a training checkpoint, which stays a folder in float32."
        raise InputError(cause, "For its weights alone, use `graft export --format hf`.")


def _rewrite(config: ReshardConfig, model: Model, output: Output) -> Json:
    from graft.weights.training.manifest import MANIFEST
    from graft.weights.training.rewrite import rewrite_checkpoint

    with output.claim():
        pin(output, model.stored.fingerprint)
        if output.result and is_file(output.path / MANIFEST):
            return output.result
        output.reopen()
        return output.finish(rewrite_checkpoint(model.folder, output.path, config.shards, config.max_shard_size))
