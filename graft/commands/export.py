"""`graft export`: writes a model or a training checkpoint as other programs load it. `graft.export` has the formats."""

import json
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import model_validator

from graft.core.config import Config, ModelRef, canonical_settings
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.output import Output
from graft.core.storage import Json, Location
from graft.export.diffusion.single_file import plan_single_file
from graft.export.gguf.decoder import check_changed
from graft.export.gguf.export import plan_gguf
from graft.export.hf import plan_hf
from graft.export.hub.repository import check_repository, repository_name
from graft.export.hub.upload import Upload, check_file_size
from graft.export.plan import ExportPlan
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.output import ModelOutput
from graft.models.rope_extension import RopeConfig, with_rope
from graft.models.writing.destinations import is_one_file, open_input, result_without_inputs
from graft.weights.reader import PICKLED_SUFFIXES

_SUFFIXES = {"gguf": ".gguf", "single-file": ".safetensors"}
_ALWAYS_HASHED = ("model", "format", "dtype", "optimizer")  # part of the format of the Hub's record


class ExportConfig(Config):
    """What to export, and as what.

    Attributes:
        model: A model, a diffusers pipeline, a folder of shards or a training checkpoint.
        format: "hf" for transformers or diffusers, "gguf" for llama.cpp, or "single-file" for Forge and ComfyUI.
        dtype: "bf16", "f16", "f32", or for GGUF "q8_0". By default the source's.
        optimizer: Add the optimizer's state, so that training can restart from the export.
        hub: A repository to upload the output folder to.
    """

    model: ModelRef
    format: Literal["hf", "gguf", "single-file"]
    dtype: str | None = None
    optimizer: bool = False
    hub: str | None = None

    @model_validator(mode="after")
    def _only_hf_holds_optimizer_state(self) -> Self:
        if self.optimizer and self.format != "hf":
            raise ValueError("Only the format hf holds the optimizer's state")
        return self


def export(config: ExportConfig, out: Location) -> Json:
    """Exports a model. Call it again to resume.

    Args:
        config: The model, and the format.
        out: A folder, a file with the format's suffix, or a private repository on the Hub as hf://org/name.

    Returns:
        `model` (where it is), its `format`, `dtype`, `files` and `bytes`, `advice` on using it, and `hub`, which is
        the repository or None.

    Raises:
        InputError: The format cannot hold this model, or `out` holds something else or may not be written.
        JobError: Reading, writing or uploading failed.
    """
    if str(out).startswith("hf://"):
        config = config.model_copy(update={"hub": str(out)})
        plan = check(config)
        return reserve_repository(config, plan).export_directly(plan)
    destination = output(config, out)
    if not config.hub and (result := result_without_inputs(destination)):
        return result | {"hub": None}
    with Problems() as problems:
        with problems.checking():
            _check_name(config, destination)
        plan = check(config, open_input(config.model, destination, problems))
    if config.hub:
        return reserve_repository(config, plan).export_through(destination, plan)
    return plan.write(destination) | {"hub": None}


def check(config: ExportConfig, model: Model | None = None) -> ExportPlan:
    """Makes every check that needs no values, and returns the plan. It writes nothing, on the Hub either."""
    with Problems() as problems:
        with problems.checking():
            check_access(config)
        plan = _plan(config, model or open_model(config.model))
        if config.hub:
            check_file_size(plan)
    return plan


def check_after(config: ExportConfig, ropes: Sequence[RopeConfig], untie: bool) -> None:
    """Checks that the format can hold the model once training has applied these `rope` keys, or a stage untied it."""
    if config.format == "gguf" and (ropes or untie):
        model = open_model(config.model)
        changed = model.config.settled()
        for rope in ropes:
            changed = with_rope(changed, rope, sequence_length=1)  # GGUF can state any context length
        check_changed(model.name, changed, untie)


def check_access(config: ExportConfig) -> None:
    """Checks the right to write to the config's repository, if it names one. The model need not exist yet."""
    if config.hub:
        check_repository(repository_name(config.hub))


def reserve_repository(config: ExportConfig, plan: ExportPlan | None = None) -> Upload:
    """Creates the config's repository. The model need not exist yet."""
    assert config.hub
    label = f"gguf-{config.dtype.lower()}" if config.format == "gguf" and config.dtype else config.format
    settings = canonical_settings(config.model_copy(update={"hub": None}), _ALWAYS_HASHED)
    job = digest(json.dumps(settings, separators=(",", ":"), ensure_ascii=False))
    upload = Upload(repository_name(config.hub), label, job)
    upload.reserve(lambda: plan or _plan(config, open_model(config.model)))
    return upload


def output(config: ExportConfig, out: Location) -> ModelOutput:
    """Returns the export's output. Its repository may change between attempts."""
    return ModelOutput(out, "export", config, safe=["hub"])


def _plan(config: ExportConfig, model: Model) -> ExportPlan:
    if config.format == "hf":
        return plan_hf(model, config.dtype, config.optimizer)
    return plan_gguf(model, config.dtype) if config.format == "gguf" else plan_single_file(model, config.dtype)


def _check_name(config: ExportConfig, destination: Output) -> None:
    suffix, name = None if config.hub else _SUFFIXES.get(config.format), destination.path.name
    is_named_as_file = is_one_file(destination) or name.endswith(PICKLED_SUFFIXES)
    if is_named_as_file and not (suffix and name.endswith(suffix)):
        cause = f"{destination.path} is named like a file that this export does not write."
        raise InputError(cause, f"Name a folder, or a {suffix} file." if suffix else "Name a folder.")
