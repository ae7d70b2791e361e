"""Compares a model's scores with those of its base, and says what it gained and what it forgot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graft.core.storage import Json
from graft.pipeline.report.runs import Run

TIE_MARGIN = 0.005  # a smaller relative difference in bits per byte counts as a tie
STANDARD_ERRORS = 2  # a smaller difference in accuracy may be noise


@dataclass(frozen=True)
class Change:
    """Two models' bits per byte on a text, or their accuracy on a task."""

    name: str
    before: float
    after: float
    standard_error: float | None = None  # of the difference. Only a task has one

    @property
    def is_gain(self) -> bool:
        if self.standard_error is None:
            return self.after < self.before * (1 - TIE_MARGIN)
        return self.after - self.before > STANDARD_ERRORS * self.standard_error

    @property
    def is_loss(self) -> bool:
        """Whether it is clearly worse. A NaN is."""
        if self.standard_error is None:
            return not self.after <= self.before * (1 + TIE_MARGIN)
        return not self.before - self.after <= STANDARD_ERRORS * self.standard_error

    def describe(self, baseline: str) -> str:
        start = "Gained" if self.is_gain else "Forgot" if self.is_loss else "No clear change"
        if self.standard_error is None:
            figures = f"{self.after:.3f} bits per byte against {baseline}'s {self.before:.3f}"
            difference = f"{self.after / self.before - 1:+.1%}"
        else:
            figures = f"{self.after:.1%} right against {baseline}'s {self.before:.1%}"
            difference = f"{100 * (self.after - self.before):+.1f} ± {100 * self.standard_error:.1f} points"
        return f"{start} on {self.name}: {figures} ({difference})."


def judge(changes: Sequence[Change], model: str, baseline: str, baseline_name: str = "") -> Json:
    """Returns a verdict. `beats_base` is true if the model is better on something and worse on nothing."""
    gained = [change.name for change in changes if change.is_gain]
    forgotten = [change.name for change in changes if change.is_loss]
    if gained and forgotten:
        headline = f"{model} beats {baseline} on {', '.join(gained)}, but is worse on {', '.join(forgotten)}."
    else:
        named = f"{baseline}, {baseline_name}" if baseline_name else baseline
        headline = f"{model} {'beats' if gained else 'does not beat'} {named}."
    return {
        "beats_base": bool(gained and not forgotten) if changes else None,
        "gained": gained,
        "forgotten": forgotten,
        "headline": headline,
        "details": [change.describe(baseline) for change in changes],
    }


def scorings(stages: Json, *models: str) -> Iterator[tuple[str, Json]]:
    """Yields the name of each eval stage that scores all of these models, with its scores by model."""
    for name, stage in stages.items():
        if stage["command"] == "eval":
            scores = {entry["model"]: entry for entry in stage["result"]["models"]}
            if scores.keys() >= set(models):
                yield name, scores


def scored_changes(stages: Json, base: str, final: str) -> list[Change]:
    """Compares two models. Each pair of scores is from one eval stage, as two may give one name to two texts."""
    texts, tasks = {}, {}
    for _, scores in scorings(stages, base, final):
        before, after = scores[base], scores[final]
        for name, score in before["text"].items():
            texts[name] = Change(name, score["bits_per_byte"], after["text"][name]["bits_per_byte"])
        for name, score in before.get("tasks", {}).items():
            own = after["tasks"][name]
            error = math.hypot(score["standard_error"], own["standard_error"])
            if base == next(iter(scores)) and "difference" in own:  # paired, and so smaller
                error = own["difference"]["standard_error"]
            tasks[name] = Change(name, score["accuracy"], own["accuracy"], error)
    return [*texts.values(), *tasks.values()]


def starting_scores(runs: Sequence[Run]) -> Json:
    """Returns the metrics of the model that these related runs began with, if one of them has scored it."""
    return next((run.metrics[0] for run in runs if run.metrics and run.metrics[0]["step"] == 0), {})


def run_verdict(run: Run, start: Json) -> Json | None:
    """Compares a run's latest scores with those of its starting model. None if it has no such pair."""
    keys = [key for key in start if key.startswith(("bits_per_byte/", "accuracy/")) and start[key] is not None]
    latest = next((line for line in reversed(run.metrics) if line["step"] and line.keys() & keys), None)
    if latest is None:
        return None
    changes = []
    for key in filter(latest.__contains__, keys):
        metric, _, name = key.partition("/")
        errors = (line.get(f"standard_error/{name}", 0) for line in (start, latest))
        after = math.nan if latest[key] is None else latest[key]
        changes.append(Change(name, start[key], after, math.hypot(*errors) if metric == "accuracy" else None))
    return judge(changes, f"At step {latest['step']:,}, {run.label}", "the starting model")
