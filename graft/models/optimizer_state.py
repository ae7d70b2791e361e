"""The optimizer's state beside a model: in a training checkpoint, or as safetensors in an export's `optimizer/`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.progress import warn
from graft.core.records import RecordFormat
from graft.core.storage import Json, is_file, is_folder
from graft.models.adapted import WithAdapter
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.writing.plan import WritePlan, plan_weights
from graft.weights.reader import Checkpoint

FOLDER, RECORD = "optimizer", "graft_optimizer.json"
RECORD_FORMAT = RecordFormat(
    "record of optimizer state", version=2, migrations={1: lambda record: record | {"run_state": None}}
)


@dataclass(frozen=True)
class OptimizerState:
    step: int
    settings: Json  # of the run that saved it
    run_state: Json | None  # which the trainer reads
    tensors: Checkpoint

    def settings_with_paths(self, paths: Iterable[str]) -> Json:
        """Returns the settings, with each of `paths` in place of its digest."""
        known = {_hidden(path): path for path in paths}
        data = [source | {"path": known.get(source["path"], source["path"])} for source in self.settings["data"]]
        return self.settings | {"data": data}


def has_optimizer_state(model: Model) -> bool:
    return is_file(model.file(RECORD)) or model.is_training_checkpoint


def open_optimizer_state(model: Model) -> OptimizerState:
    if model.is_training_checkpoint:
        from graft.weights.training.manifest import OPTIMIZER
        from graft.weights.training.saved import SavedState, SavedTensors  # TensorStore is slow to import

        saved = SavedState(model.folder)
        return OptimizerState(saved.step, saved.settings, saved.run_state, SavedTensors(saved, OPTIMIZER))
    if isinstance(model, WithAdapter) and model.adapter.is_training_checkpoint:
        cause = f"{model.name} is a LoRA checkpoint, whose optimizer state does not fit a whole model."
        raise InputError(cause, "Take the weights alone. To train the adapter on, use `graft branch` or `graft move`.")
    record = RECORD_FORMAT.read(model.file(RECORD))
    if not record:
        fix = "Name one of a run's checkpoints, as in RUN/checkpoints/1000, or its export with --optimizer."
        raise InputError(f"{model.name} holds no optimizer state.", fix)
    if not is_folder(model.file(FOLDER)):
        fix = "Download or copy the whole export to a folder. To train without the state, set `restart: false`."
        raise InputError(f"{model.name} was exported with optimizer state, but its {FOLDER}/ is missing.", fix)
    tensors = open_model(model.file(FOLDER)).weights
    return OptimizerState(record["step"], record["settings"], record["run_state"], tensors)


def plan_optimizer_export(model: Model, dtype: str | None) -> tuple[WritePlan, Json]:
    """Plans an export's `optimizer/`, and returns its record too. `dtype` is that of the weights beside it."""
    state = open_optimizer_state(model)
    if dtype not in (None, "F32"):
        warn("A run that restarts from rounded weights will differ from one left alone. float32 keeps them exact.")
    # With no run state it is version 1, byte for byte, so that an upload of the same checkpoint is recognised.
    record = {"format": 1, "step": state.step, "settings": _without_paths(state.settings)}
    if state.run_state:
        record = RECORD_FORMAT.versioned(record | {"run_state": state.run_state})
    return replace(plan_weights(model, state.tensors), folder=FOLDER), record


def _without_paths(settings: Json) -> Json:
    """Removes local paths, since an export may be shared. A digest stands for each path of the data."""
    kept = {key: value for key, value in settings.items() if key not in ("model", "valid", "token_cache", "logging")}
    return kept | {"data": [source | {"path": _hidden(source["path"])} for source in settings["data"]]}


def _hidden(path: str) -> str:
    return path if path.startswith("digest:") else f"digest:{digest(path)}"
