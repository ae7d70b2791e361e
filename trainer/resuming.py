"""What earlier attempts left in an output folder, and whether this one may go on from it. No JAX is needed."""

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.output import Output
from graft.core.progress import warn
from graft.core.storage import Json, is_folder, list_names, read_json
from graft.trainer.config import TrainConfig
from graft.trainer.metrics import read_metrics
from graft.trainer.model.stored import StoredDecoder
from graft.trainer.restart import changed_since
from graft.trainer.stages import plan_stages
from graft.weights.training import TRAIN_CONFIG, is_training_checkpoint


def has_started(out: UPath) -> bool:
    return is_folder(out / "checkpoints") or bool(read_metrics(out))


def newest_checkpoint(out: UPath) -> UPath | None:
    steps = sorted((name for name in list_names(out / "checkpoints") if name.isdecimal()), key=int, reverse=True)
    return next(filter(is_training_checkpoint, (out / "checkpoints" / step for step in steps)), None)


def check_changes(job: Output, config: TrainConfig) -> None:
    """Some settings may change only in one direction, or only for the steps to come."""
    job.check()
    checkpoint = newest_checkpoint(job.path)
    if not job.record and checkpoint:
        _check_brought_checkpoint(checkpoint, config)
    elif job.record and (lines := read_metrics(job.path)):
        _check_more_steps(job, config, lines[-1]["step"])
        if checkpoint:
            _check_skips(checkpoint, config, lines)


def decoder_identity(stored: StoredDecoder) -> Json:
    vocabulary = xxhash.xxh3_64_hexdigest(f"{sorted(stored.codec.backend.get_vocab().items())}".encode())
    return {"config": stored.model.raw_config, "vocabulary": vocabulary}


def _check_brought_checkpoint(folder: UPath, config: TrainConfig) -> None:
    """A new folder may start with another run's checkpoint, as `graft reshard` puts it there."""
    if changes := changed_since(read_json(folder / TRAIN_CONFIG), config):
        mend = "Undo the change, or name the checkpoint as `model` with `restart: true` and another output folder."
        raise InputError(f"{folder} was saved with other settings:{changes}", mend)


def _check_more_steps(job: Output, config: TrainConfig, step: int) -> None:
    old, new = (plan_stages(c)[-1] for c in (TrainConfig.model_validate(job.record["settings"]), config))
    if new.steps[-1] < old.steps[-1]:
        cause = f"{job.path} was started with other settings:\n    steps: {old.steps[-1]} -> {new.steps[-1]}"
        raise InputError(cause, "A run can be given more steps, but not fewer. Undo the change to resume.")
    if step in old.steps and old.learning_rate(step) != new.learning_rate(step):
        rates = f"{old.learning_rate(step):.2g} to {new.learning_rate(step):.2g}"
        warn(f"More steps bend the schedule: around step {step} the learning rate jumps from {rates}.")


def _check_skips(checkpoint: UPath, config: TrainConfig, lines: list[Json]) -> None:
    saved = int(checkpoint.name)
    for line in lines:
        if line["step"] <= saved and line["loss"] is not None and config.skips(step := line["step"]):
            cause = f"skip_steps holds step {step}, but checkpoint {saved} has already learned from it."
            raise InputError(cause, f"Move the checkpoints from step {step} on out of {checkpoint.parent}.")
