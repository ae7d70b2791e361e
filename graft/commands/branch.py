"""`graft branch`: trains on from a checkpoint in a new folder, with the settings that were saved with it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import Field
from upath import UPath

from graft.commands.train import TrainConfig, train
from graft.core.config import Config, ModelRef, map_refs, validate
from graft.core.corpus_files import list_corpus
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import check_unused, read_record
from graft.core.storage import Json, Location, copy_tree, is_file, is_folder, list_names, locate, read_json
from graft.core.yaml_files import override, with_values
from graft.models.lookup import find_base, open_model
from graft.models.lora_checkpoint import read_base_record
from graft.models.optimizer_state import open_optimizer_state
from graft.trainer.amendments import check_same_embeddings
from graft.trainer.config import BUDGET_KEYS, Steps
from graft.trainer.holds import hold_steps, release_steps
from graft.trainer.lora_config import LoraConfig
from graft.trainer.resume import RunHistory, check_copied_checkpoint, other_texts
from graft.trainer.run_state import RunState, saved_config
from graft.trainer.stages import adapter_embeddings, stage_at
from graft.trainer.starting_model import check_base
from graft.weights.training import MANIFEST
from graft.weights.training.manifest import read_manifest

__all__ = ["BranchConfig", "branch"]

_HIDDEN = "digest:"  # stands for a path in an export
_NAME_THE_BASE = "Put the base back, or name its new place with `--set model=PATH`."
_TEXT_KEY = re.compile(r"(stages\.\d+\.)?data(\.\d+)?(\.path)?|(valid|tasks)\..+")


class BranchConfig(Config):
    """The settings of `graft branch`."""

    model: ModelRef
    cooldown: Steps | None = None
    set: dict[str, Any] = Field(default={})


def branch(config: BranchConfig, out: Location, hosts: Hosts = THIS_PROCESS, amend: bool = False) -> Json:
    """Trains on from a checkpoint, or from an export with optimizer state. Calling it again resumes.

    Args:
        config: `model` is the checkpoint. `cooldown` is a number of steps in which the learning rate falls to zero.
            `set` has changes to the saved train config, by their dotted keys.
        out: A new or empty folder, a gs:// location, or the folder of an earlier attempt.
        hosts: Where the work runs. By default that is this process.
        amend: As for `train`, once the branch has begun.

    Returns:
        What `train` returns.

    Raises:
        InputError: `model` has no optimizer state, or the settings are wrong.
        JobError: As for `train`.
    """
    settings = train_config(config, out)
    with started(config, settings, out) as is_amendment:
        return train(settings, out, hosts, amend=is_amendment or amend)


def train_config(config: BranchConfig, out: Location, overrides: Sequence[str] = ()) -> TrainConfig:
    """Returns the train config of a branch. `overrides` are those of `--set`."""
    folder = locate(out)
    record = read_record(folder)
    try:
        saved, run = _saved(config.model)
    except InputError:
        if not _has_begun(config, record, folder):
            raise
        return _changed(record["settings"], config.set, overrides)  # the checkpoint has been pruned since
    settings = _with_weights(_in_reach(saved, locate(config.model).parent.parent, folder), run)
    settings |= _cooldown(saved_config(settings), run, config.cooldown) if config.cooldown else {}
    changed = _changed(settings, config.set, overrides)
    if (parent := record.get("remembered", {}).get("parent")) and parent["step"] != run.step:
        raise InputError(f"{folder} is a branch from step {parent['step']:,}.", "Choose another folder.")
    if saved.lora and record and not parent:  # it has the same `model`, so `train` would take it for this branch
        raise InputError(f"{folder} holds another job.", "Choose a new or empty folder.")
    _check_hidden_paths(saved, changed, run, [*config.set, *(text.partition("=")[0] for text in overrides)])
    if not record:
        _check_steps_left(config, changed, run)
        if saved.lora:
            _check_lora_start(locate(config.model), run, saved, changed)
    return changed


@contextmanager
def started(config: BranchConfig, settings: TrainConfig, out: Location, detached: bool = False) -> Iterator[bool]:
    """Keeps a parent that is running from pruning the checkpoint. Yields whether the branch starts as an amendment.

    That of a LoRA run does, to a copy of the small checkpoint.
    """
    folder, checkpoint = locate(out), locate(config.model)
    run, reader = checkpoint.parent.parent, digest(str(folder))
    is_copied = settings.lora is not None and not read_record(folder)
    if is_copied:
        check_unused(folder, ["checkpoints"])
        copy = folder / "checkpoints" / str(read_manifest(checkpoint).step)
        is_other = is_file(copy / MANIFEST) and read_json(copy / MANIFEST) != read_json(checkpoint / MANIFEST)
        if is_other or list_names(copy.parent) - {copy.name}:
            raise InputError(f"{folder} holds another checkpoint.", "Choose a new or empty folder.")
        copy_tree(checkpoint, copy, last=MANIFEST)
    elif checkpoint.name.isdecimal() and is_file(checkpoint / MANIFEST) and read_record(run):
        hold_steps(run, reader, [int(checkpoint.name)])
    yield is_copied
    if not detached:
        release_steps(run, reader)


def config_to_come(config: BranchConfig, parent: TrainConfig, step: int) -> TrainConfig:
    """Checks a branch from a step that its parent has yet to take. Returns its settings, apart from any cooldown."""
    changed = _changed(parent.model_dump(mode="json") | {"sweep": {}, "restart": False}, config.set, ())
    if changed.optimizer.name != parent.optimizer.name:
        raise InputError("A branch goes on with its parent's optimizer.", "Remove that from `set`.")
    check_same_embeddings(parent, changed)
    if config.cooldown:
        _check_dropped_stages(parent, RunState(step=step))
    else:
        _check_steps_left(config, changed, RunState(step=step))
    return changed


def map_texts(values: Json, change: Callable[[str], str]) -> Json:
    """Returns a branch's `set`, with `change` applied to the path of each text in it."""

    def mapped(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: mapped(f"{key}.{inner}", item) for inner, item in value.items()}
        if isinstance(value, list):
            return [mapped(f"{key}.{index}", item) for index, item in enumerate(value)]
        return change(value) if isinstance(value, str) and _TEXT_KEY.fullmatch(key) else value

    return {key: mapped(key, value) for key, value in values.items()}


def _has_begun(config: BranchConfig, record: Json, folder: UPath) -> bool:
    """Whether the folder holds this very branch, and can go on without the checkpoint."""
    parent, run = record.get("remembered", {}).get("parent"), RunHistory(folder).run_state
    if not parent or not run:
        return False
    settings = saved_config(record["settings"])
    is_same_end = not config.cooldown or run.last_step(settings) == parent["step"] + config.cooldown
    return is_same_end and locate(config.model).name in (str(parent["step"]), locate(settings.model).name)


def _check_steps_left(config: BranchConfig, settings: TrainConfig, run: RunState) -> None:
    if run.last_step(settings) <= run.step and not any(stage.epochs for stage in settings.all_stages):
        fix = "Give it more, as with `--set steps=N`, or take a `--cooldown`."
        raise InputError(f"{config.model} stands at step {run.step:,}, so the budget leaves no step to take.", fix)


def _check_lora_start(checkpoint: UPath, run: RunState, saved: TrainConfig, changed: TrainConfig) -> None:
    check_copied_checkpoint(checkpoint, run, changed, amend=True)
    if changed.model == saved.model:
        find_base(checkpoint, _NAME_THE_BASE)
    else:
        check_base(checkpoint, open_model(changed.model))


def _check_dropped_stages(config: TrainConfig, run: RunState) -> None:
    kept = config.stages[: stage_at(run.plan(config), run.step).index + 1]
    if adapter_embeddings(config.model_copy(update={"stages": kept})) != adapter_embeddings(config):
        cause = f"A cooldown drops the stages after step {run.step:,}, which name embeddings that the adapter holds."
        raise InputError(cause, "Name a checkpoint from those stages, or use `graft average`.")


def _with_weights(config: TrainConfig, run: RunState) -> Json:
    """Returns the settings. Weights that `epochs` has taken from the sources' sizes are stated, so that they stay."""
    settings, index = config.model_dump(mode="json"), stage_at(run.plan(config), run.step).index
    if config.mixes_by_size(index):
        sources = zip(config.at_stage(index).data, run.mix.weights, strict=True)
        data = [source.model_dump(mode="json") | {"weight": weight} for source, (_, weight) in sources]
        (settings["stages"][index] if config.stages and config.stages[index].data else settings)["data"] = data
    return settings


def _saved(reference: str) -> tuple[TrainConfig, RunState]:
    """Returns the saved settings, changed to go on from this state, and that state."""
    folder = locate(reference)
    if base := read_base_record(folder).get("model"):
        from graft.weights.training.saved import SavedState  # TensorStore is slow to import

        saved = SavedState(folder)
        with suppress(InputError):  # `set` may name it
            base = find_base(folder, _NAME_THE_BASE).pinned
        config = saved_config(saved.settings | {"model": base})
        return config, RunState.from_json(saved.run_state, saved.step, saved.settings)
    if newest := RunHistory(folder).newest_checkpoint:
        raise InputError(f"{reference} is a run, not one of its checkpoints.", f"Name one, such as {newest}.")
    state = open_optimizer_state(open_model(reference))
    config = saved_config(state.settings | {"model": reference, "restart": True})
    return config, RunState.from_json(state.run_state, state.step, state.settings)


def _in_reach(config: TrainConfig, parent: UPath, out: UPath) -> TrainConfig:
    """Follows relative paths from where the parent was started, and shares the parent's tokens."""
    with suppress(InputError):
        remembered = read_record(parent).get("remembered", {})

        def find(pattern: str) -> str:
            there = os.path.join(remembered.get("directory", ""), pattern)
            return next((each for each in (pattern, there) if "://" in pattern or _exists(each)), pattern)

        config = map_refs(config, "text", find)
        cache = parent / "tokens"
        is_usable = cache.protocol == out.protocol and (cache.protocol or os.access(str(cache), os.W_OK))
        if remembered and not config.token_cache and is_usable and is_folder(cache):
            config = config.model_copy(update={"token_cache": str(cache)})
    return config


def _exists(pattern: str) -> bool:
    try:
        return bool(list_corpus(pattern))
    except InputError:
        return False


def _cooldown(config: TrainConfig, run: RunState, steps: int) -> Json:
    """Returns the keys of a run that had this linear decay from the start, after a plateau at the present rate."""
    if not run.learning_rate:
        raise InputError(f"The learning rate is 0 at step {run.step:,} already.", "Name an earlier checkpoint.")
    _check_dropped_stages(config, run)
    stage = stage_at(run.plan(config), run.step)
    taken = run.step - stage.steps[0] + 1
    warmup = min(stage.warmup_steps, taken - 1)
    own = dict.fromkeys(BUDGET_KEYS) | {"steps": taken + steps}
    rate = {"learning_rate": run.learning_rate, "warmup_steps": warmup}
    decay = {"schedule": "wsd", "final_rate_share": 0.0, "decay_share": steps / (taken + steps - warmup - 1)}
    optimizer = config.optimizer.model_dump(mode="json") | decay
    if not config.stages:
        return own | {"optimizer": optimizer | rate}
    *earlier, last = (each.model_dump(mode="json") for each in config.stages[: stage.index + 1])
    return {"stages": [*earlier, last | own | rate], "optimizer": optimizer}


def _changed(settings: Json, values: Json, overrides: Sequence[str]) -> TrainConfig:
    """Applies the changes. A new budget replaces the saved one, whichever key that had."""
    changed = override(with_values(settings, values), overrides)
    if _lora_of(changed) != _lora_of(settings):
        raise InputError("A branch goes on with its parent's `lora`.", "Remove that change, or start a new run.")
    budgets = (*BUDGET_KEYS, "stages")
    for old, new in [
        (settings, changed),
        *zip(settings.get("stages") or [], changed.get("stages") or [], strict=False),
    ]:
        if isinstance(new, dict) and any(new.get(key) and not old.get(key) for key in budgets):
            new |= {key: [] if key == "stages" else None for key in budgets if old.get(key)}
    return validate(TrainConfig, changed, "the branch")


def _lora_of(settings: Json) -> LoraConfig | None:
    return None if settings.get("lora") is None else validate(LoraConfig, settings["lora"], "the branch's `lora`")


def _check_hidden_paths(saved: TrainConfig, changed: TrainConfig, run: RunState, keys: list[str]) -> None:
    """An export names no paths, so each must be given, and must hold the text that the run has read."""
    hidden = [key for key, source in changed.sources_by_key.items() if source.path.startswith(_HIDDEN)]
    if hidden:
        fix = f"Give {'it' if len(hidden) == 1 else 'each'}, as in {' '.join(f'--set {key}=PATH' for key in hidden)}."
        raise InputError(f"{saved.model} is an export, which does not say where its data lies.", fix)
    given = [key for key, source in saved.sources_by_key.items() if source.path.startswith(_HIDDEN) and key in keys]
    with Problems() as problems:
        for key, is_other in other_texts(run, changed).items() if given else ():
            if is_other and key in given:
                cause = f"{changed.sources_by_key[key].path} holds other text than the run has read as `{key}`."
                problems.add(cause, "Give the same files. To train on other data, set `data` as a whole.")
