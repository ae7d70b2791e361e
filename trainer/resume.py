"""Decides, without JAX, whether a run may continue from earlier work: its own folder, or a model's optimizer state."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.output import Output, changed_settings
from graft.core.storage import Json, is_folder, is_local, list_names, read_json
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.decoder import StoredDecoder
from graft.models.families import read_architecture
from graft.models.folder import Model
from graft.models.optimizer_state import has_optimizer_state, open_optimizer_state
from graft.models.rope_extension import with_rope
from graft.trainer.amendments import AMENDABLE_KEYS, check_amendment
from graft.trainer.config import FREE_KEYS, TrainConfig
from graft.trainer.data.run_sources import RunSources
from graft.trainer.divergence import Health
from graft.trainer.metrics import read_metrics
from graft.trainer.run_state import RunState, read_run_state, saved_config
from graft.trainer.stages import stage_at
from graft.weights.training import TRAIN_CONFIG, is_training_checkpoint, saved_steps
from graft.weights.training.manifest import Damaged, read_manifest

_START_AT_0 = "set `restart: false` to train these weights from step 0"
_RUN_FOLDERS = ("checkpoints", "model", "adapter", "tokens", "valid", "tensorboard", "profile", "wandb", "unfinished")


@dataclass(frozen=True)
class RunHistory:
    """What earlier attempts left in an output folder. Each part is read once, when it is first needed."""

    path: UPath

    @cached_property
    def metrics(self) -> list[Json]:
        """Those of the steps taken, which leaves out the scores of step 0."""
        return [line for line in read_metrics(self.path) if line["step"]]

    @cached_property
    def has_started(self) -> bool:
        return is_folder(self.path / "checkpoints") or bool(self.metrics)

    @cached_property
    def newest_checkpoint(self) -> UPath | None:
        return next(self._checkpoints(), None)

    @cached_property
    def run_state(self) -> RunState | None:
        """That of the newest checkpoint whose small files are intact."""
        return next((run for _, run in self.intact_checkpoints()), None)

    @property
    def own_names(self) -> list[str]:
        """The names of what a run writes, if the folder holds a checkpoint. A copy may have lost the job record."""
        if not self.newest_checkpoint:
            return []
        earlier = (name for name in list_names(self.path) if name.startswith(("model.old-", "adapter.old-")))
        return [*_RUN_FOLDERS, "metrics.jsonl", "report.html", *earlier]

    def intact_checkpoints(self) -> Iterator[tuple[UPath, RunState]]:
        for folder in self._checkpoints():
            with suppress(Damaged):
                yield folder, read_run_state(folder, read_manifest(folder, int(folder.name)))

    def _checkpoints(self) -> Iterator[UPath]:
        folders = (self.path / "checkpoints" / str(step) for step in saved_steps(self.path / "checkpoints"))
        return filter(is_training_checkpoint, folders)


def check_changes(job: Output, config: TrainConfig, history: RunHistory, amend: bool) -> None:
    """Checks the output folder. Some settings may change only in one direction, or only for the steps to come."""
    job.check()
    checkpoint, run = history.newest_checkpoint, history.run_state or RunState()
    if not job.record and checkpoint:
        check_copied_checkpoint(checkpoint, run, config, amend)
    elif job.record and amend:
        check_amendment(saved_config(job.record["settings"]), config, run)
    elif job.record and history.metrics:
        before = saved_config(job.record["settings"])
        if before.mixes_by_size(-1) != config.mixes_by_size(-1) and len(config.at_stage(-1).data) > 1:
            cause = (
                "With `epochs`, sources without weights are mixed by size, so another kind of budget changes the mix."
            )
            raise InputError(cause, "Keep the kind of budget, or add `--amend`.")
        old, new = run.last_step(before), run.last_step(config)
        if new < old:
            cause = f"{job.path} was started with other settings:\n    steps: {old} -> {new}"
            raise InputError(
                cause, "To give the run fewer steps, add `--amend`. To resume it as it was, undo the change."
            )
    if run.step > run.last_step(config):
        raise InputError(f"{job.path} has a checkpoint of step {run.step}.", f"Ask for at least {run.step} steps.")
    step = first_trained_skip(config, history)
    if checkpoint and step and step <= int(checkpoint.name):
        cause = f"skip_steps holds step {step}, but checkpoint {checkpoint.name} has already learned from it."
        raise InputError(cause, f"Move the checkpoints from step {step} on out of {checkpoint.parent}.")


def check_links(out: UPath) -> None:
    """Refuses a run whose folders are links, since they may lead into another run."""
    for name in _RUN_FOLDERS if is_local(out) else ():
        if (out / name).is_symlink():
            fix = "Replace it with a copy, or remove it. To use another disk, move the whole run, or set `token_cache`."
            raise InputError(f"{out / name} is a link, and graft writes and deletes through none.", fix)


def first_trained_skip(config: TrainConfig, history: RunHistory) -> int | None:
    """Returns the first step in `skip_steps` that an earlier attempt has trained on."""
    return next(
        (line["step"] for line in history.metrics if line["loss"] is not None and config.skips(line["step"])), None
    )


def decoder_record(decoder: StoredDecoder) -> Json:
    """Returns what a run stores about its starting model. Later attempts take their weights from checkpoints."""
    vocabulary = f"{sorted(decoder.tokenizer.backend.get_vocab().items())}"
    return {"config": decoder.model.config.values, "vocabulary": xxhash.xxh3_64_hexdigest(vocabulary.encode())}


def is_same_decoder(record: Json, decoder: StoredDecoder, config: TrainConfig) -> bool:
    """Whether a decoder has the architecture and tokens of a `decoder_record`, however its config.json is spelled."""
    if record["vocabulary"] != decoder_record(decoder)["vocabulary"]:
        return False
    old, new = ModelConfig(record["config"]), decoder.model.config
    if old.values == new.values:
        return True
    # A checkpoint's config has the run's `rope` already.
    one, other = (with_rope(each.settled(), config.rope, config.longest_sequence) for each in (old, new))
    return _token_ids(old) == _token_ids(new) and read_architecture(one) == read_architecture(other)


def starting_state(config: TrainConfig, model: Model, is_checked: bool = False) -> RunState:
    """Returns where a run with no checkpoint of its own starts: at step 0, or after the state that its model brings.

    A run that `is_checked` has begun from there already, and may have been amended since.
    """
    is_fresh = config.restart is False or config.lora is not None  # a model's optimizer state is not an adapter's
    if is_fresh and model.is_training_checkpoint:
        saved = open_optimizer_state(model)
        return RunState(dtypes=RunState.from_json(saved.run_state, saved.step, saved.settings).dtypes)
    if is_fresh or not (config.restart or has_optimizer_state(model)):
        return RunState()
    saved = open_optimizer_state(model)
    run, old = RunState.from_json(saved.run_state, saved.step, saved.settings), saved_config(saved.settings)
    if is_checked:
        return replace(run, health=Health(healthy_step=run.step))
    holds = f"{model.name} holds the optimizer state of step {run.step}"
    if run.step > run.last_step(config):
        raise InputError(f"{holds}, past this run's end.", f"Ask for more steps, or {_START_AT_0}.")
    if old.optimizer.name != config.optimizer.name:
        raise InputError(f"{holds}, for {old.optimizer.name}.", f"Keep that optimizer, or {_START_AT_0}.")
    changes = _changes_since(saved.settings, run, config)
    if not changes:
        return replace(run, health=replace(run.health, healthy_step=run.step))
    if not config.restart:
        fix = f"Set `restart: true` to continue with it, or {_START_AT_0}."
        raise InputError(f"{holds}, from other settings:{_listed(changes)}", fix)
    return replace(run, health=Health(healthy_step=run.step))  # its batches' losses are no longer comparable


def _token_ids(config: ModelConfig) -> list[Json]:
    """Returns the special token ids of a config and of its text decoder, with their defaults."""
    sections = (section.implied_token_ids | section.values for section in (config, config.text))
    return [
        {key: ids for key, ids in values.items() if is_token_id_key(key) and ids is not None} for values in sections
    ]


def other_texts(run: RunState, config: TrainConfig) -> dict[str, bool]:
    """Tells, by the key of each source of the stage that a saved run stands in, whether the run read other text there.

    Data is compared by content. Only for a checkpoint that does not record that, it is compared by path.
    """
    index = stage_at(run.plan(config), run.step).index
    numbers = RunSources(run.sources, None, config.valid_fraction or 0).numbers(config.at_stage(index).data, str)
    prefix = f"stages.{index}." if config.stages and config.stages[index].data else ""
    pairs = zip(numbers, run.mix.weights, strict=False)
    return {f"{prefix}data.{place}.path": now != then for place, (now, (then, _)) in enumerate(pairs)}


def _changes_since(settings: Json, run: RunState, config: TrainConfig) -> list[str]:
    """Lists the changes from a saved run that would alter its data or its mathematics."""
    sources = config.sources_by_key
    changes = changed_settings(
        settings | {"model": config.model}, config, [*config.changeable_keys, "restart", *sources]
    )
    if any(change.startswith(("data.", "valid_fraction")) and ".weight:" not in change for change in changes):
        return changes
    changed = (key for key, is_other in other_texts(run, config).items() if is_other)
    return changes + [f"{key}: {sources[key].path} holds other text than the run has read" for key in changed]


def _listed(changes: list[str]) -> str:
    return "".join(f"\n    {change}" for change in changes)


def check_copied_checkpoint(folder: UPath, run: RunState, config: TrainConfig, amend: bool) -> None:
    """Checks another run's checkpoint in a new output folder, where `graft reshard` can put one."""
    settings = read_json(folder / TRAIN_CONFIG)
    if amend:
        check_amendment(saved_config(settings), config, run)
        changes = changed_settings(settings, config, ["model", "restart", *FREE_KEYS, *AMENDABLE_KEYS])
    else:
        changes = _changes_since(settings, run, config)
    if changes:
        restart = "to train a new adapter" if config.lora else "with `restart: true`"
        fix = f"Undo the change, or name the checkpoint as `model` {restart}, in another output folder."
        raise InputError(f"{folder} was saved with other settings:{_listed(changes)}", fix)
