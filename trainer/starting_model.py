"""Finds the model that a run began with, and makes sure that it is the same one."""

from contextlib import suppress

from upath import UPath

from graft.core.errors import InputError
from graft.core.fingerprint import compare
from graft.core.output import read_record
from graft.core.storage import Json, is_file, is_folder, locate
from graft.models.card.names import parts_of
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.families import read_architecture
from graft.models.fingerprint import fingerprint_model
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.lora_checkpoint import is_base_of
from graft.trainer.config import TrainConfig
from graft.trainer.resume import RunHistory, decoder_record, is_same_decoder
from graft.trainer.run_state import is_kept, read_run_state
from graft.weights.training.manifest import read_manifest


def find_model(config: TrainConfig, remembered: Json, history: RunHistory) -> tuple[Model, bool]:
    """Returns the starting model and True. If that is gone, a checkpoint has all that the run needs of it."""
    path, pin = locate(config.model), remembered.get("model")
    references = [config.model]
    if pin and not is_folder(path) and not is_file(path):
        # A Hub id stays at its pinned commit. The pin of BASE+ADAPTER may also hold a path from before a move.
        references = [pin, config.model] if "+" in pin else [pin]
    for reference in references:
        with suppress(InputError):
            if (model := open_model(reference)).weights.tensors:
                return model, True
    for folder, run in history.intact_checkpoints():
        with suppress(InputError):
            if run.dtypes and (model := open_model(folder)).weights.tensors:
                return model, False
    return open_model(references[-1]), True  # whose faults are then reported with all others


def open_run_decoder(model: Model, history: RunHistory) -> StoredDecoder:
    """Opens the decoder. A run under way finishes with the RoPE settings that it began with, even if ambiguous."""
    return open_decoder(model, read_architecture(model.config.settled()) if history.has_started else None)


def check_same_model(config: TrainConfig, decoder: StoredDecoder, remembered: Json, history: RunHistory) -> None:
    """Refuses another starting model than that of the run, or of a checkpoint that was copied into the folder."""
    record = remembered.get("decoder")
    if not record and history.run_state:
        checkpoint, _ = next(history.intact_checkpoints())
        if config.lora:
            check_base(checkpoint, decoder.model)
        else:
            record = decoder_record(open_decoder(open_model(checkpoint)))
    # A new date alone is no change here: a run under way takes its weights from its checkpoints.
    has_other_weights = (
        "weights" in remembered and compare(remembered["weights"], fingerprint_model(decoder.model)).differs
    )
    if has_other_weights or (record and not is_same_decoder(record, decoder, config)):
        cause = f"The starting model {decoder.model.name} has changed since {history.path} was started."
        raise InputError(cause, "Put the original model back to resume, or choose another output folder.")


def check_base(checkpoint: UPath, model: Model) -> None:
    """Refuses another base than a LoRA checkpoint's, by samples. The trainer then compares all the weights."""
    if not is_base_of(checkpoint, model):
        cause = f"{model.name} is not the base that {checkpoint} was trained on."
        raise InputError(cause, "Name that base as `model`.")


def check_base_stays(model: Model) -> None:
    """Refuses a base that another run may prune, since a LoRA run reads it until it ends."""
    for folder in (part.folder for part in parts_of(model) if part.is_training_checkpoint):
        record = read_record(run := folder.parent.parent)
        is_unfinished = record.get("command") == "train" and "result" not in record
        if is_unfinished and not is_kept(folder, read_run_state(folder, read_manifest(folder))):
            cause = f"{run} has not finished and may prune {folder}, but a LoRA run needs its base until it ends."
            raise InputError(cause, "Write that checkpoint as a model with `graft export --format hf`, and name that.")
