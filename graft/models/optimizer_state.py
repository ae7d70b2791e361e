"""The optimizer's state beside a model: in a training checkpoint, or as safetensors in an export's `optimizer/`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json, is_file, is_folder
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.writing.draft import Draft, draft_weights
from graft.weights.reader import Checkpoint, digest
from graft.weights.training import is_training_checkpoint

FORMAT = 1
FOLDER, RECORD = "optimizer", "graft_optimizer.json"


@dataclass(frozen=True)
class Moments:
    step: int
    settings: Json  # of the run that saved them
    tensors: Checkpoint

    def settings_given(self, paths: Iterable[str]) -> Json:
        """The settings, with each of `paths` in place of its digest."""
        known = {_hidden(path): path for path in paths}
        data = [source | {"path": known.get(source["path"], source["path"])} for source in self.settings["data"]]
        return self.settings | {"data": data}


def _without_paths(settings: Json) -> Json:
    """An export may be shared. A restart compares only the data's paths, and digests will do for that."""
    kept = {key: value for key, value in settings.items() if key not in ("model", "valid", "token_cache", "logging")}
    return kept | {"data": [source | {"path": _hidden(source["path"])} for source in settings["data"]]}


def _hidden(path: str) -> str:
    return path if path.startswith("digest:") else f"digest:{digest(path)}"


def has_moments(model: Model) -> bool:
    return is_file(model.file(RECORD)) or is_training_checkpoint(model.folder)


def open_moments(model: Model) -> Moments:
    if is_training_checkpoint(model.folder):
        from graft.weights.training.saved import SavedState
        from graft.weights.training.tensors import SavedTensors

        saved = SavedState(model.folder)
        return Moments(saved.step, saved.settings, SavedTensors(saved, "optimizer"))
    if not (record := model.json(RECORD)):
        mend = "Name one of a run's checkpoints, as in RUN/checkpoints/1000, or its export with --optimizer."
        raise InputError(f"{model.name} holds no optimizer state.", mend)
    if record.get("format") != FORMAT:
        cause = f"{model.file(RECORD)} has format {record.get('format')}, and this graft reads {FORMAT}."
        raise InputError(cause, "Upgrade graft.")
    if not is_folder(model.file(FOLDER)):
        mend = "Download or copy the whole export to a folder. To train without the state, set `restart: false`."
        raise InputError(f"{model.name} was exported with optimizer state, but its {FOLDER}/ is not at hand.", mend)
    return Moments(record["step"], record["settings"], open_model(model.file(FOLDER)).weights)


def draft_moments(model: Model, dtype: str | None) -> tuple[Draft, Json]:
    """An export's `optimizer/` and its record. `dtype` is that of the weights beside them."""
    moments = open_moments(model)
    if dtype not in (None, "F32"):
        warn("A run that restarts from rounded weights will differ from one left alone. float32 keeps them exact.")
    record = {"format": FORMAT, "step": moments.step, "settings": _without_paths(moments.settings)}
    return replace(draft_weights(model, moments.tensors), folder=FOLDER), record
