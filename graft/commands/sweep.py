"""A train config's `sweep`: a run for each value, on one token cache. The best on held-out text gives the model."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from statistics import mean

from upath import UPath

from graft.commands import train
from graft.commands.train import TrainConfig
from graft.core.config import canonical_settings, validate
from graft.core.errors import InputError, Problems, RunDiverged
from graft.core.fingerprint import digest
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import read_record
from graft.core.progress import note, warn
from graft.core.storage import Json, Location, copy_tree, is_folder, remove_tree
from graft.core.yaml_files import with_values
from graft.models.adapted import ADAPTER_CONFIG
from graft.models.config import CONFIG_FILE
from graft.models.writing.cards import keep_edited_card
from graft.models.writing.completion import is_complete, mark_complete
from graft.trainer.metrics import read_metrics
from graft.trainer.planning.step_plan import require_fit
from graft.trainer.planning.storage import check_disk, check_host_memory
from graft.trainer.train_output import ARMS, TrainOutput

__all__ = ["TrainConfig", "sweep"]

MAX_ARMS = 64
# Arms must be scored alike, and a launch finds a job's inputs only where they are written in the config.
_FIXED = re.compile(r"(model|valid|valid_fraction|tasks|evaluation|token_cache|sweep)(\..*)?|(.*\.)?(data|path)|stages")
_SCORING = ("valid", "evaluation.max_bytes", "evaluation.text_field")
_OUTPUTS = {"adapter": ADAPTER_CONFIG, "model": CONFIG_FILE}  # each with the file that completes it


def sweep(config: TrainConfig, out: Location, hosts: Hosts = THIS_PROCESS, amend: bool = False) -> Json:
    """Trains an arm for each value in `config.sweep`, or each combination, into `out/arms/`. Call it again to resume.

    Args:
        config: The settings, with a `sweep`, and with `valid` or `valid_fraction`.
        out: A new or empty folder, a gs:// location, or the folder of an earlier attempt.
        hosts: Where the work runs. Arms that fit on one host each run side by side.
        amend: As for `train`, in each arm.

    Returns:
        What `train` returns for the best arm, whose model is in `out/model` too. `best` is its label, and `arms` has
        for each label the arm's `settings`, its mean held-out `bits_per_byte`, and whether it `diverged`.

    Raises:
        InputError: As for `train`.
        JobError: Every arm diverged, or a checkpoint could not be written.
    """
    if finished := preflight(config, out, amend):
        note(f"{out} is already finished.")
        return finished
    with train.output(config, out).claim() as job:
        job.reopen()
        to_do = _arms_to_do(config, job)
        side_by_side = _fit_side_by_side(to_do, job.path, hosts)
        for label, arm in to_do.items() if side_by_side else ():  # so that no two tokenize the same text
            if train.has_steps_left(arm, arm_folder(job.path, label)):
                train.prepare(arm, arm_folder(job.path, label), amend=amend, hosts=hosts)
        run_arm = partial(_run_arm, job.path, amend, THIS_PROCESS if side_by_side else hosts)
        labelled = list(to_do.items())
        for index, cause in (hosts if side_by_side else THIS_PROCESS).spread(run_arm, labelled):
            label, arm = labelled[index]
            if cause:
                warn(f"The arm {label} has diverged, and the others go on. {cause}")
                job.replace("diverged", job.remembered.get("diverged", {}) | {label: _identity(arm)})
        return mark_complete(job, _choose(config, job))


def preflight(config: TrainConfig, out: Location, amend: bool = False) -> Json | None:
    """Checks every arm. Returns the result if the sweep is already finished."""
    job = train.output(config, out)
    job.check()
    with Problems() as problems:
        has_work = False
        is_scored = any(read_record(arm_folder(job.path, label)).get("result") for label in arms(config))
        if is_scored and (changes := [change for change in job.changes() if change.startswith(_SCORING)]):
            cause = f"Some arms of {job.path} were scored with other settings: {'; '.join(changes)}."
            problems.add(cause, "Undo the change, and score the arms' models on the new text with `graft eval`.")
        for label, arm in _arms_to_do(config, job).items():
            with problems.checking():
                has_work |= not train.preflight(arm, arm_folder(job.path, label), amend)
    if not is_folder(job.path / ARMS):
        check_disk(train.planned_run(config, None), job.path, len(arms(config)))
    is_same = job.result and job.result["arms"].keys() == arms(config).keys()
    return job.result if is_same and not has_work and is_complete(job.path) else None


def runs(config: TrainConfig, out: UPath | None) -> Iterator[tuple[str, TrainConfig]]:
    """Yields the runs that a config stands for and that have steps left, each after its path in `out`."""
    if not config.sweep:
        every = {"": config}
    elif out is None:
        every = {f"{ARMS}/{label}": arm for label, arm in arms(config).items()}
    else:
        job = train.output(config, out)
        job.record = read_record(out)
        every = {f"{ARMS}/{label}": arm for label, arm in _arms_to_do(config, job).items()}
    yield from ((path, arm) for path, arm in every.items() if out is None or train.has_steps_left(arm, out / path))


def arms(config: TrainConfig, out: UPath | None = None) -> dict[str, TrainConfig]:
    """Returns each arm's config by its label, which also names its folder."""
    with Problems() as problems:
        for key in filter(_FIXED.fullmatch, config.sweep):
            problems.add(f"`sweep` cannot vary `{key}`.", "Vary the optimizer, the budget, the batch or the weights.")
        if (count := math.prod(map(len, config.sweep.values()))) > MAX_ARMS:
            problems.add(f"`sweep` has {count:,} combinations, and the limit is {MAX_ARMS}.", "Give fewer values.")
        if not config.valid and not config.valid_fraction:
            problems.add("`sweep` chooses by held-out text, and there is none.", "Set `valid` or `valid_fraction`.")
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"sweep"})
    if out is not None and not config.token_cache:
        settings["token_cache"] = str(out / "tokens")
    return {
        label: validate(TrainConfig, with_values(settings, values), f"the sweep's arm {label}")
        for label, values in _settings(config).items()
    }


def arm_folder(out: UPath, label: str) -> UPath:
    return out / ARMS / label


def best_run(out: UPath) -> UPath:
    """Returns the folder of a finished sweep's best arm. Any other folder is returned as it is."""
    best = (read_record(out).get("result") or {}).get("best")
    return arm_folder(out, best) if isinstance(best, str) else out


def _settings(config: TrainConfig) -> dict[str, Json]:
    short = [key.rpartition(".")[2] for key in config.sweep]
    names = short if len(set(short)) == len(short) else list(config.sweep)
    labelled: dict[str, Json] = {}
    for values in product(*config.sweep.values()):
        label = ",".join(
            f"{name}={re.sub(r'[^-.0-9A-Za-z_]+', '_', str(value))}" for name, value in zip(names, values, strict=True)
        )
        label = label if len(label) <= 100 else f"{label[:90]}-{digest(label)[:8]}"
        if label in labelled:
            raise InputError(f"`sweep` has two arms named {label}.", "Give each value once.")
        labelled[label] = dict(zip(config.sweep, values, strict=True))
    return labelled


def _identity(arm: TrainConfig) -> str:
    """An arm that has diverged is tried again only with other settings."""
    return digest(str(canonical_settings(arm.model_copy(update={"token_cache": None}))))


def _arms_to_do(config: TrainConfig, job: TrainOutput) -> dict[str, TrainConfig]:
    diverged = job.remembered.get("diverged", {})
    return {label: arm for label, arm in arms(config, job.path).items() if diverged.get(label) != _identity(arm)}


def _fit_side_by_side(to_do: dict[str, TrainConfig], out: UPath, hosts: Hosts) -> bool:
    """Whether each arm fits on one host, and there are enough of them to keep most hosts busy."""
    if hosts.count == 1 or len(to_do) <= hosts.count / 2:
        return False
    accelerator = next(iter(to_do.values())).accelerator
    [(_, (topology, memory))] = hosts.spread(train.describe_host, [accelerator])
    with suppress(InputError):
        for label, arm in to_do.items():
            run = train.planned_run(arm, arm_folder(out, label))
            check_host_memory(run, 1, memory)
            for stage in run.config.shapes:
                require_fit(stage, run.arch, topology)
        note(f"Each arm fits on one host, so the arms run side by side on the {hosts.count} hosts.")
        return True
    return False


def _run_arm(out: UPath, amend: bool, hosts: Hosts, labelled: tuple[str, TrainConfig]) -> str | None:
    """Returns the cause if the arm diverges."""
    label, arm = labelled
    note(f"Arm {label}")
    try:
        train.train(arm, arm_folder(out, label), hosts, amend=amend)
    except RunDiverged as error:
        return error.cause
    return None


def _choose(config: TrainConfig, job: TrainOutput) -> Json:
    """Copies the best arm's model into the sweep's folder, and returns the result."""
    sound = _arms_to_do(config, job)
    scores = {label: score for label in sound if (score := _score(arm_folder(job.path, label))) is not None}
    if not scores:
        raise RunDiverged("Every arm of the sweep has diverged.", "Sweep lower learning rates.")
    best = min(scores, key=scores.__getitem__)
    folder = arm_folder(job.path, best)
    result = dict(read_record(folder)["result"])
    # An earlier best arm may have had an adapter, which would not belong to this one's model.
    copied = {*job.remembered.get("copied", ()), *(result.keys() & _OUTPUTS)}
    job.replace("copied", sorted(copied))
    for name, last in _OUTPUTS.items():
        if name in copied:
            keep_edited_card(job.path / name)
            remove_tree(job.path / name / last)
            remove_tree(job.path / name)
        if name in result:
            copy_tree(folder / name, job.path / name, last)
            result[name] = str(job.path / name)
    job.replace("copied", sorted(result.keys() & _OUTPUTS))
    described = {
        label: {"settings": settings, "bits_per_byte": scores.get(label), "diverged": label not in scores}
        for label, settings in _settings(config).items()
    }
    return result | {"best": best, "arms": described}


def _score(run: UPath) -> float | None:
    """Returns the mean bits per byte of the held-out texts at the last step, unless one is not finite."""
    scores = [value for key, value in read_metrics(run)[-1].items() if key.startswith("bits_per_byte/")]
    return mean(scores) if scores and None not in scores else None
