"""Exports a folder that transformers or diffusers loads."""

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.output import Output, read_record
from graft.core.storage import Json
from graft.export.local_paths import cleaned_files
from graft.export.plan import ExportPlan, Uploaded, export_details, for_export, largest_file, main_dtype
from graft.models import optimizer_state
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.writing import version_1
from graft.models.writing.destinations import hub_pins, write_folder
from graft.models.writing.folder import file_digest
from graft.models.writing.plan import plan_folder
from graft.models.writing.side_files import Files, json_file
from graft.weights.dtypes import parse_dtype
from graft.weights.training import is_training_checkpoint


def plan_hf(model: Model, dtype: str | None, with_optimizer: bool) -> ExportPlan:
    """Plans the export. `with_optimizer` adds the optimizer's state, from which a run can restart."""
    dtype = parse_dtype(dtype) if dtype else None
    if with_optimizer and not optimizer_state.has_optimizer_state(model):
        model = _last_checkpoint(model) or model
    folder = plan_folder(model, dtype)
    if "" not in folder.configs and not model.is_pipeline:
        cause = f"{model.name} has no config.json, without which no library can load it."
        raise InputError(cause, "Name the model's folder. To join or split bare shards, use `graft reshard`.")
    folder.check()
    details = export_details("hf", main_dtype(tensor for plan in folder.plans for tensor in plan.tensors))
    records: Files = {}
    if with_optimizer:
        optimizer, record = optimizer_state.plan_optimizer_export(model, dtype)
        folder.plans.append(optimizer)
        records[optimizer_state.RECORD] = json_file(record)
    folder.files |= records
    folder.plans, folder.is_export = list(map(for_export, folder.plans)), True
    folder.cleaned = cleaned_files(folder.files)

    def source_with(files: Files) -> str:
        hashes = (name + file_digest(file) for name, file in files.items())
        return digest(*(plan.weights.fingerprint for plan in folder.plans), *hashes)

    def is_same_as(uploaded: Uploaded) -> bool:
        return not folder.cleaned and uploaded.source == source_with(version_1.copied_files(folder) | records)

    def write(output: Output) -> Json:
        return write_folder(output, folder, hub_pins(model), details)

    source = source_with(folder.files | folder.cleaned)
    return ExportPlan(source, details["dtype"], largest_file(folder.plans), write, folder.files.keys(), is_same_as)


def _last_checkpoint(model: Model) -> Model | None:
    """Returns the checkpoint behind a finished run's model. It has the weights unrounded, and the optimizer's state."""
    run = model.folder.parent
    record = read_record(run) if model.pinned == str(run / "model") else {}
    if record.get("command") != "train" or "result" not in record:
        return None
    last = run / "checkpoints" / str(record["result"]["steps"])
    return open_model(last) if is_training_checkpoint(last) else None
