"""`graft average`: the mean of a run's last checkpoints, as a model. It is a linear merge."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field
from upath import UPath

from graft.commands import merge
from graft.commands.sweep import best_run
from graft.core.config import Config, ModelRef
from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import ALL_KEYS, read_record
from graft.core.progress import note
from graft.core.storage import Json, Location, locate, read_json
from graft.merge.config import Dtype
from graft.models.output import ModelOutput
from graft.trainer.config import TrainConfig
from graft.trainer.holds import hold_steps, release_steps
from graft.trainer.resume import RunHistory
from graft.trainer.run_state import saved_config
from graft.trainer.stages import last_step
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.training import TRAIN_CONFIG

__all__ = ["AverageConfig", "average"]


class AverageConfig(Config):
    """The settings of `graft average`."""

    run: ModelRef
    last: Annotated[int, Field(ge=2, le=1000)] | None = None  # None takes the run's `checkpoint.keep`
    weights: Literal["equal", "decay"] = "equal"
    dtype: Dtype | None = None


def average(config: AverageConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    """Writes a weighted mean of a run's newest checkpoints. The run may go on meanwhile. Calling it again resumes.

    Args:
        config: `run` is the output folder of `train`. `last` counts the checkpoints. `weights` is `equal`, or `decay`
            for those that stand in for a decay of the learning rate. `dtype` is by default that of the run's model.
        out: A new or empty folder, or one that this average has started.
        hosts: Where the work runs. By default that is this process.

    Returns:
        What `merge` returns, with the checkpoints' `steps` and their `weights`.

    Raises:
        InputError: The folder is no training run, or has too few checkpoints.
        JobError: The work failed, as on a full disk.
    """
    run, reader = _run_folder(config.run), digest(str(locate(out)))
    steps = _choose_steps(config, run, locate(out))
    hold_steps(run, reader, steps)
    settings = _merge_config(config, run, steps)
    note(f"Averaging the checkpoints of steps {', '.join(map(str, steps))}.")
    try:
        result = merge.merge(settings, out, hosts)
    except InputError:
        release_steps(run, reader)
        raise
    release_steps(run, reader)
    return result | {"steps": steps, "weights": checkpoint_weights(steps, config.weights)}


def output(config: AverageConfig, out: UPath) -> ModelOutput:
    """Returns the output folder. Its settings are known once the run has its checkpoints."""
    with suppress(InputError):
        run = _run_folder(config.run)
        return merge.output(_merge_config(config, run, _choose_steps(config, run, out)), out)
    return ModelOutput(out, "merge", safe=ALL_KEYS)


def check(config: AverageConfig) -> None:
    run = _run_folder(config.run)
    merge.check(_merge_config(config, run, _choose_steps(config, run, None)))


def check_to_come(config: AverageConfig, run: TrainConfig) -> None:
    """Refuses to average a run that may not save enough checkpoints."""
    every = run.checkpoint.every_steps or run.checkpoint.keep_every_steps
    knows_steps = not any(stage.epochs for stage in run.all_stages)
    if not every or (knows_steps and math.ceil(last_step(run) / every) < (config.last or 2)):
        cause = f"{config.run} may save fewer than {config.last or 2} checkpoints."
        raise InputError(cause, "Set its `checkpoint.every_steps`, so that it saves enough of them.")


def checkpoint_weights(steps: Sequence[int], kind: str) -> list[float]:
    """Returns each checkpoint's weight.

    A weighted mean scales the update between two checkpoints by the sum of the later weights. So `decay` takes the
    weights that scale it by 1 - sqrt(t), as a decay of the learning rate would (WSM, arXiv:2507.17634).
    """
    if kind == "equal":
        return [1 / len(steps)] * len(steps)
    middles = ((one + other) / 2 for one, other in pairwise(steps))
    scales = [1, *(1 - math.sqrt((middle - steps[0]) / (steps[-1] - steps[0])) for middle in middles), 0]
    return [before - after for before, after in pairwise(scales)]


def _run_folder(location: str) -> UPath:
    """Finds the run, also by its model or by its sweep."""
    path = locate(location)
    for folder in map(best_run, [path, path.parent] if path.name in ("model", "adapter", "checkpoints") else [path]):
        if RunHistory(folder).newest_checkpoint:
            return folder
    raise InputError(f"{path} has no training checkpoints.", "Name the output folder of `graft train`.")


def _choose_steps(config: AverageConfig, run: UPath, out: UPath | None) -> list[int]:
    """An average that has begun keeps its steps, though the run has newer ones."""
    record = read_record(out) if out is not None else {}
    begun = [str(entry["model"]).rpartition("/")[2] for entry in record.get("settings", {}).get("models") or []]
    if begun and all(map(str.isdecimal, begun)) and config.last in (None, len(begun)):
        return list(map(int, begun))
    checkpoints = [folder for folder, _ in RunHistory(run).intact_checkpoints()]
    keep = saved_config(read_json(checkpoints[0] / TRAIN_CONFIG)).checkpoint.keep if checkpoints else 2
    count = config.last or max(2, min(keep, len(checkpoints)))
    if len(checkpoints) < count:
        fix = "Lower `--last`, or have the run keep more with `checkpoint.every_steps` and `checkpoint.keep`."
        raise InputError(f"{run} has {len(checkpoints)} of the {count} checkpoints that are to be averaged.", fix)
    return sorted(int(folder.name) for folder in checkpoints[:count])


def _merge_config(config: AverageConfig, run: UPath, steps: list[int]) -> merge.MergeConfig:
    dtype, history = config.dtype, RunHistory(run)
    if not dtype and history.run_state and history.newest_checkpoint:
        # A checkpoint is float32, whatever the model was.
        dtypes = Counter(history.run_state.dtypes.values()).most_common(1)
        dtype = read_json(history.newest_checkpoint / TRAIN_CONFIG).get("out_dtype")
        dtype = dtype or (CONFIG_NAMES[dtypes[0][0]] if dtypes else None)
    weights = checkpoint_weights(steps, config.weights)
    models = [
        {"model": str(run / "checkpoints" / str(step)), "parameters": {"weight": weight}}
        for step, weight in zip(steps, weights, strict=True)
    ]
    return merge.MergeConfig.model_validate({"merge_method": "linear", "models": models, "out_dtype": dtype})
