"""Finds and runs the tasks of lm-evaluation-harness. That package is optional, and is imported only when needed."""

import io
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graft.core.config import near_miss
from graft.core.errors import GraftError, InputError, Problems
from graft.core.extras import install_command
from graft.core.hosts import Hosts
from graft.core.progress import is_quiet, warn
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder
from graft.models.tokenizer.chat import read_chat_template
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import warn_of_unapplied
from graft.trainer.evaluation.tasks import accuracy
from graft.trainer.hardware import temporary_env

BOOTSTRAP_ITERATIONS = 1000  # for the standard errors of metrics that are not means
_REFUSED = {"UNSAFE_CODE": "runs code that the model writes", "MULTIMODAL": "needs more than text"}
_ENVIRONMENT = {
    "DISABLE_MULTIPROC": "1",  # a process that has started JAX must not fork
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # or datasets calls a server even for a local file
}


class HarnessScores(NamedTuple):
    metrics: dict[str, Json]  # of each task and group, under the harness's own names
    by_item: dict[tuple[str, str], np.ndarray]  # by task and metric, for the metrics that are means over the items
    groups: dict[str, list[str]]  # the tasks of each group whose `acc` is a mean over all their items

    @property
    def correct(self) -> dict[str, np.ndarray]:
        """A group stands for its tasks. Among its dozens of small ones, some would always differ by chance."""
        own = {name: values for (name, metric), values in self.by_item.items() if metric == "acc,none"}
        groups = {name: tasks for name, tasks in self.groups.items() if tasks and own.keys() >= set(tasks)}
        in_groups = {task for tasks in groups.values() for task in tasks}
        pooled = {
            name: np.concatenate([own[task] for task in tasks])
            for name, tasks in groups.items()
            if not any(set(tasks) < set(others) for others in groups.values())
        }
        return {name: values for name, values in own.items() if name not in in_groups} | pooled

    def accuracies(self, first: "HarnessScores | None") -> dict[str, Json]:
        """Returns the tasks and groups that have `acc`, in the terms of graft's own."""
        tasks = {}
        for name, correct in self.correct.items():
            tasks[name] = accuracy(correct) | {"items": len(correct)}
            if "acc_bytes,none" in self.metrics[name]:
                tasks[name]["accuracy_by_bytes"] = self.metrics[name]["acc_bytes,none"]
            if first:
                tasks[name]["difference"] = accuracy(correct - first.correct[name])
        return tasks


class Harness:
    """The tasks of a config, found and checked. Their data is in the cache of the datasets library by then."""

    def __init__(self, config: EvalConfig) -> None:
        require_lm_eval()
        self.config = config
        with _contained():
            self._manager = _find_tasks(config.lm_eval, config.lm_eval_folder)
            tasks, groups = _load(self._manager, config.lm_eval)
        self._groups = {
            name: [task.task_name for task in group.get_all_tasks()]
            for name, group in groups.items()
            if any(each.metric == "acc" and each.weight_by_size for each in group.aggregate_metric_list or ())
        }
        with Problems() as problems:
            for name, task in tasks.items():
                warn_of_unapplied(task.config.generation_kwargs or {}, f"The lm-eval task {name}")
                for mark, why in _REFUSED.items():
                    if getattr(task, mark, False):
                        problems.add(f"The lm-eval task {name} {why}.", "Leave it out.")
            for name in config.tasks:
                if name in tasks or name in groups:
                    problems.add(f"{name} names both a task file and an lm-eval task.", "Rename the first in `tasks`.")

    def score(self, decoder: StoredDecoder, runner: Runner, hosts: Hosts) -> HarnessScores:
        config = self.config
        uses_template = config.chat_template and bool(read_chat_template(decoder.model, decoder.tokenizer))
        if config.chat_template and not uses_template:
            warn(f"{decoder.model.name} has no chat template, so it is given the lm-eval tasks as plain text.")
        with _contained(), _blaming("The lm-eval tasks failed", OSError):
            from lm_eval import simple_evaluate

            from graft.trainer.evaluation.harness_model import HarnessModel

            results = simple_evaluate(
                model=HarnessModel(decoder, runner, hosts, config.sequence_length),
                tasks=list(config.lm_eval),
                task_manager=self._manager,
                num_fewshot=config.num_fewshot,
                limit=config.limit,
                apply_chat_template=uses_template,
                bootstrap_iters=BOOTSTRAP_ITERATIONS,
            )
        metrics = {
            name: {key: _number(value) for key, value in values.items() if "," in key}
            for name, values in results["results"].items()
        }
        by_item = {}
        for name, samples in results["samples"].items():
            for key, mean in metrics[name].items():  # a task may sum its items up in some other way
                metric, _, filter_name = key.partition(",")
                values = [sample.get(metric) for sample in samples if sample["filter"] == filter_name]
                if (
                    values
                    and mean is not None
                    and None not in map(_number, values)
                    and np.isclose(np.mean(values), mean)
                ):
                    by_item[name, key] = np.array(values, float)
        return HarnessScores(metrics, by_item, self._groups)


def require_lm_eval() -> None:
    if not find_spec("lm_eval"):
        raise InputError("lm-evaluation-harness is not installed.", f"Run `{install_command('lm-eval')}`.")


def _find_tasks(names: list[str], folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    if folder and not Path(folder).is_dir():
        raise InputError(f"lm_eval_folder is {folder}, which is not a folder.", "Name the folder of your YAML files.")
    for include_defaults in (False, True):  # the harness takes seconds to list its own tasks
        manager = TaskManager(include_path=folder, include_defaults=include_defaults)
        unknown = [name for name in names if name not in manager.task_index and not Path(name).is_file()]
        if not unknown and (include_defaults or not any(_is_group(manager, name) for name in names)):
            return manager
    with Problems() as problems:
        for name in unknown:
            close = near_miss(name, manager.all_tasks)
            fix = "Give a name that `lm-eval ls tasks` lists, or the path of a task's YAML file."
            problems.add(f"lm-eval has no task `{name}`.", f"Did you mean `{close}`?" if close else fix)


def _is_group(manager: Any, name: str) -> bool:
    """A local group may hold tasks of the harness's own."""
    if name in manager.task_index:
        return name in manager.all_groups
    return bool(re.search(rb"^group:", Path(name).read_bytes(), re.MULTILINE))


def _load(manager: Any, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the tasks and the groups that the names stand for."""
    tasks, groups = dict[str, Any](), dict[str, Any]()
    with Problems() as problems:
        for name in names:
            with problems.checking(), _blaming(f"The lm-eval task {name} cannot be loaded"):
                loaded = manager.load([name])
                tasks, groups = tasks | loaded["tasks"], groups | loaded["groups"]
    return tasks, groups


@contextmanager
def _blaming(what: str, *blameless: type[Exception]) -> Iterator[None]:
    """A task is a program with a data set, and can raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (GraftError, MemoryError, *blameless)):
            raise
        cause = f"{what}: {type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}."
        raise InputError(
            cause, "Check its YAML file, and that its data is local, cached or on a reachable Hub."
        ) from error


@contextmanager
def _contained() -> Iterator[None]:
    """The harness prints, sets variables, and seeds the global generators. None of that reaches the caller."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    output = io.StringIO() if is_quiet() else sys.stderr
    try:
        with temporary_env(_ENVIRONMENT), redirect_stdout(output), redirect_stderr(output):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _number(value: Any) -> float | None:
    """The harness writes "N/A" for a standard error that it has not computed."""
    return float(value) if isinstance(value, int | float | np.number | np.bool_) and np.isfinite(value) else None
