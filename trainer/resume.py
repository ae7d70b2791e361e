"""Decides, without JAX, whether a run may continue from earlier work: its own folder, or a model's optimizer state."""

from dataclasses import dataclass
from functools import cached_property

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.output import Output, changed_settings
from graft.core.progress import warn
from graft.core.storage import Json, is_folder, read_json
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.decoder import StoredDecoder
from graft.models.families import read_architecture
from graft.models.folder import Model
from graft.models.optimizer_state import OptimizerState, has_optimizer_state, open_optimizer_state
from graft.trainer.config import TrainConfig
from graft.trainer.metrics import read_metrics
from graft.trainer.stages import last_step, plan_stages
from graft.weights.training import TRAIN_CONFIG, is_training_checkpoint, saved_steps

_START_AT_0 = "set `restart: false` to train these weights from step 0"


@dataclass(frozen=True)
class RunHistory:
    """What earlier attempts left in an output folder. Each part is read once, when it is first needed."""

    path: UPath

    @cached_property
    def metrics(self) -> list[Json]:
        return read_metrics(self.path)

    @cached_property
    def has_started(self) -> bool:
        return is_folder(self.path / "checkpoints") or bool(self.metrics)

    @cached_property
    def newest_checkpoint(self) -> UPath | None:
        folders = (self.path / "checkpoints" / str(step) for step in saved_steps(self.path / "checkpoints"))
        return next(filter(is_training_checkpoint, folders), None)


def check_changes(job: Output, config: TrainConfig, history: RunHistory) -> None:
    """Checks the output folder. Some settings may change only in one direction, or only for the steps to come."""
    job.check()
    checkpoint = history.newest_checkpoint
    if not job.record and checkpoint:
        _check_copied_checkpoint(checkpoint, config)
    elif job.record and history.metrics:
        _check_more_steps(job, config, history.metrics[-1]["step"])
        if checkpoint:
            _check_skips(checkpoint, config, history.metrics)


def decoder_record(decoder: StoredDecoder) -> Json:
    """Returns what a run stores about its starting model. Later attempts take their weights from checkpoints."""
    vocabulary = f"{sorted(decoder.tokenizer.backend.get_vocab().items())}"
    return {"config": decoder.model.config.values, "vocabulary": xxhash.xxh3_64_hexdigest(vocabulary.encode())}


def is_same_decoder(record: Json, decoder: StoredDecoder) -> bool:
    """Whether a decoder has the architecture and tokens of a `decoder_record`, however its config.json is spelled."""
    if record["vocabulary"] != decoder_record(decoder)["vocabulary"]:
        return False
    old, new = ModelConfig(record["config"]), decoder.model.config
    if old.values == new.values:
        return True
    return _token_ids(old) == _token_ids(new) and read_architecture(old) == read_architecture(new)


def restart_point(config: TrainConfig, model: Model) -> OptimizerState | None:
    """Returns the state that a run with no checkpoint of its own continues from, if its model brings one."""
    if config.restart is False or not (config.restart or has_optimizer_state(model)):
        return None
    state = open_optimizer_state(model)
    saved = f"{model.name} holds the optimizer state of step {state.step}"
    if state.step > last_step(config):
        raise InputError(f"{saved}, past this run's end.", f"Ask for more steps, or {_START_AT_0}.")
    optimizer = state.settings["optimizer"]["name"]
    if optimizer != config.optimizer.name:
        raise InputError(f"{saved}, for {optimizer}.", f"Keep that optimizer, or {_START_AT_0}.")
    changes = _changes_since(state.settings_with_paths(source.path for source in config.data), config)
    if changes and not config.restart:
        fix = f"Set `restart: true` to continue with it, or {_START_AT_0}."
        raise InputError(f"{saved}, from other settings:{changes}", fix)
    return state


def _token_ids(config: ModelConfig) -> list[Json]:
    """Returns the special token ids of a config and of its text decoder, with their defaults."""
    sections = (section.implied_token_ids | section.values for section in (config, config.text))
    return [
        {key: ids for key, ids in values.items() if is_token_id_key(key) and ids is not None} for values in sections
    ]


def _changes_since(settings: Json, config: TrainConfig) -> str:
    """Returns a line for each change from a saved run's settings that would alter its data or its mathematics."""
    changes = changed_settings(settings | {"model": config.model}, config, (*config.changeable_keys, "restart"))
    return "".join(f"\n    {change}" for change in changes)


def _check_copied_checkpoint(folder: UPath, config: TrainConfig) -> None:
    """Checks another run's checkpoint in a new output folder, where `graft reshard` can put one."""
    if changes := _changes_since(read_json(folder / TRAIN_CONFIG), config):
        fix = "Undo the change, or name the checkpoint as `model` with `restart: true` and another output folder."
        raise InputError(f"{folder} was saved with other settings:{changes}", fix)


def _check_more_steps(job: Output, config: TrainConfig, step: int) -> None:
    old, new = plan_stages(TrainConfig.model_validate(job.record["settings"]))[-1], plan_stages(config)[-1]
    if new.steps[-1] < old.steps[-1]:
        cause = f"{job.path} was started with other settings:\n    steps: {old.steps[-1]} -> {new.steps[-1]}"
        raise InputError(cause, "A run can be given more steps, but not fewer. Undo the change to resume.")
    if step in old.steps and old.learning_rate(step) != new.learning_rate(step):
        rates = f"{old.learning_rate(step):.2g} to {new.learning_rate(step):.2g}"
        warn(f"More steps change the schedule: around step {step} the learning rate jumps from {rates}.")


def _check_skips(checkpoint: UPath, config: TrainConfig, metrics: list[Json]) -> None:
    saved = int(checkpoint.name)
    for line in metrics:
        step = line["step"]
        if step <= saved and line["loss"] is not None and config.skips(step):
            cause = f"skip_steps holds step {step}, but checkpoint {saved} has already learned from it."
            raise InputError(cause, f"Move the checkpoints from step {step} on out of {checkpoint.parent}.")
