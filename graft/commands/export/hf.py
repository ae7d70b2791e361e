"""A folder that transformers or diffusers loads."""

import hashlib
import json

from graft.commands.export.config import ExportConfig
from graft.commands.export.plan import Plan, facts, largest_file, main_dtype, pins
from graft.core.errors import InputError
from graft.core.output import Output, read_record
from graft.core.storage import Json
from graft.models import optimizer_state as moments
from graft.models.config import portable_config
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.writing.destinations import write_folder
from graft.models.writing.draft import draft_folder
from graft.models.writing.side_files import as_file, content
from graft.weights.dtypes import parse_dtype
from graft.weights.reader import digest
from graft.weights.training import is_training_checkpoint


def plan(config: ExportConfig, model: Model) -> Plan:
    dtype = parse_dtype(config.dtype) if config.dtype else "F32" if model.is_training_checkpoint else None
    if config.optimizer and not moments.has_moments(model) and (checkpoint := _last_checkpoint(model)):
        return plan(config, checkpoint)
    folder = draft_folder(model, dtype)
    if "config.json" in folder.files:
        folder.files["config.json"] = as_file(portable_config(json.loads(content(folder.files["config.json"]))))
    elif not model.is_pipeline:
        cause = f"{model.name} has no config.json, without which no library can load it."
        raise InputError(cause, "Name the model's folder. To join or split bare shards, use `graft reshard`.")
    written = main_dtype(copy.tensor for draft in folder.drafts for copy in draft.copies)
    if config.optimizer:
        optimizer, record = moments.draft_moments(model, dtype)
        folder.drafts.append(optimizer)
        folder.files[moments.RECORD] = as_file(record)
    contents = (name + hashlib.sha256(content(file)).hexdigest() for name, file in folder.files.items())
    source = digest(*(draft.weights.fingerprint for draft in folder.drafts), *contents)

    def write(output: Output) -> Json:
        return write_folder(output, folder, facts(config, written), pins=pins(model))

    return Plan(source, largest_file(folder.drafts), write)


def _last_checkpoint(model: Model) -> Model | None:
    """If the model is a finished run's. It holds the same weights unrounded, and the moments."""
    run = model.folder.parent
    record = read_record(run) if model.pinned == str(run / "model") else {}
    if record.get("command") != "train" or "result" not in record:
        return None
    last = run / "checkpoints" / str(record["result"]["steps"])
    return open_model(last) if is_training_checkpoint(last) else None
