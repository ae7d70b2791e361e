"""Reads training runs from their folders, finished or not: one run, the arms of a sweep, or a branch's ancestors."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from upath import UPath

from graft.core.errors import GraftError
from graft.core.output import read_record
from graft.core.storage import Json, list_names, locate
from graft.models.card.names import public_location
from graft.trainer.metrics import read_metrics
from graft.trainer.train_output import ARMS

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class Run:
    label: str
    folder: UPath
    metrics: list[Json]
    parent: Json | None = None  # of a branch: the `run` and the `step` that it went on from
    amendments: list[Json] = field(default_factory=list)
    is_best: bool = False  # of a sweep's arms
    has_diverged: bool = False

    def values(self, key: str) -> list[tuple[int, float]]:
        """Returns the steps that have a finite value of a metric, each with that value."""
        found = ((line["step"], line.get(key)) for line in self.metrics)
        return [(step, value) for step, value in found if value is not None and math.isfinite(value)]

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0


def read_runs(folder: UPath, label: str) -> list[Run]:
    """Returns the run in a folder, or else its arms."""
    arms = [name for name in list_names(folder / ARMS) if read_record(folder / ARMS / name)]
    if not arms:
        return [_read_run(folder, label)]
    record = read_record(folder)
    result = record.get("result") or {}
    outcomes = result.get("arms", {})
    diverged = {name for name in outcomes if outcomes[name]["diverged"]}
    if not result:
        diverged = set(record.get("remembered", {}).get("diverged", ()))
    return [
        replace(
            _read_run(folder / ARMS / name, name),
            is_best=name == result.get("best"),
            has_diverged=name in diverged,
        )
        for name in [*(name for name in outcomes if name in arms), *sorted(set(arms) - outcomes.keys())]
    ]


def main_run(runs: list[Run]) -> Run:
    """Returns the best of a sweep's arms, or while that is not known, the healthy run that has come furthest."""
    return max(runs, key=lambda run: (run.is_best, not run.has_diverged, run.last_step))


def with_ancestors(runs: list[Run]) -> list[Run]:
    """Puts the runs that these branched from before them, as far as their folders can still be read."""
    found = {run.folder: run for run in runs}
    for run in runs:
        with suppress(GraftError, OSError):
            while run.parent and run.parent["run"] and (folder := locate(run.parent["run"])) not in found:
                run = _read_run(folder, folder.name)
                found = {folder: run} | found
    return [run for run in found.values() if run.metrics or run in runs]


def names_under(prefix: str, runs: Iterable[Run]) -> list[str]:
    """Lists the NAME of each metric `prefix/NAME`."""
    keys = dict.fromkeys(key for run in runs for line in run.metrics for key in line)
    return [key.partition("/")[2] for key in keys if key.startswith(f"{prefix}/")]


def _read_run(folder: UPath, label: str) -> Run:
    remembered = read_record(folder).get("remembered", {})
    amendments = [
        {"step": each["step"], "changes": [_JSON_STRING.sub(_without_folders, change) for change in each["changes"]]}
        for each in remembered.get("amendments", [])
    ]
    return Run(label, folder, read_metrics(folder), remembered.get("parent"), amendments)


def _without_folders(string: re.Match[str]) -> str:
    return json.dumps(public_location(json.loads(string[0])), ensure_ascii=False)
