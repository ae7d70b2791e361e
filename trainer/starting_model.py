"""Finds the model that a run began with, and makes sure that it is the same one."""

from contextlib import suppress

from graft.core.errors import InputError
from graft.core.fingerprint import compare
from graft.core.storage import Json, is_file, is_folder, locate
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.families import read_architecture
from graft.models.fingerprint import fingerprint_model
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.trainer.config import TrainConfig
from graft.trainer.resume import RunHistory, decoder_record, is_same_decoder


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
    if not record and history.run_state and not config.lora:  # with LoRA, the trainer compares all the weights
        checkpoint, _ = next(history.intact_checkpoints())
        record = decoder_record(open_decoder(open_model(checkpoint)))
    # A new date alone is no change here: a run under way takes its weights from its checkpoints.
    has_other_weights = (
        "weights" in remembered and compare(remembered["weights"], fingerprint_model(decoder.model)).differs
    )
    if has_other_weights or (record and not is_same_decoder(record, decoder, config)):
        cause = f"The starting model {decoder.model.name} has changed since {history.path} was started."
        raise InputError(cause, "Put the original model back to resume, or choose another output folder.")
