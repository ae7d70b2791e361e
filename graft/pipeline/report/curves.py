"""The section of the page on training: the charts of one run, or of related runs drawn together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from graft.core.chart import Line, Point, line_chart, smoothed, thinned
from graft.core.storage import Json
from graft.models.card.names import public_label, public_location
from graft.pipeline.report.comparison import run_verdict, starting_scores
from graft.pipeline.report.runs import Run, names_under
from graft.pipeline.report.sharing import renamed


def training_section(
    title: str, related: Sequence[Run], main: Run, base_scores: Mapping[str, float], others: Sequence[Run] = ()
) -> Json:
    """Returns what the template shows of runs that began with one model. `others` are only drawn beside them.

    The verdict is on `main`. `base_scores` are by the metric's key.
    """
    runs, start = [*related, *others], starting_scores([main, *related])
    plots = _Plots(runs, start, base_scores)
    texts, tasks = names_under("bits_per_byte", runs), names_under("accuracy", runs)
    groups = {
        "scores": [*map(plots.held_out, texts), *map(plots.accuracy, tasks)],
        "loss": plots.losses(),
        "optimizer": [
            plots.chart("Learning rate", plots.lines("learning_rate", thinned), from_zero=True, y_format=".2g"),
            plots.chart("Gradient norm", plots.lines("gradient_norm", partial(thinned, combine=max)), from_zero=True),
        ],
    }
    section = {
        "title": title,
        "verdict": run_verdict(main, start),
        "charts": {name: list(filter(None, charts)) for name, charts in groups.items()},
        "texts": texts,
        "runs": [_row(run, texts, is_main=run is main) for run in runs] if len(runs) > 1 else [],
        "amendments": [each | {"run": run.label} for run in runs for each in run.amendments],
    }
    return renamed(section, {name: public_label(name) for name in (*texts, *tasks)})


@dataclass(frozen=True)
class _Plots:
    runs: Sequence[Run]
    start: Json
    base_scores: Mapping[str, float]

    def held_out(self, text: str) -> Json | None:
        key = f"bits_per_byte/{text}"
        return self.chart(f"{text}: bits per byte", self.lines(key, thinned), level=self._level(key))

    def accuracy(self, task: str) -> Json | None:
        key = f"accuracy/{task}"
        lines = self.lines(key, thinned, errors=f"standard_error/{task}")
        return self.chart(f"{task}: accuracy", lines, level=self._level(key), y_format=".1%")

    def losses(self) -> list[Json | None]:
        """One run has its sources on one chart. Several runs have a chart for each source."""
        keys = {"all data": "loss"} | {source: f"loss/{source}" for source in names_under("loss", self.runs)}
        smooth = partial(smoothed, chart_width=max((self._x(run, run.last_step) for run in self.runs), default=0))
        if len(self.runs) > 1:
            return [self.chart(f"Loss on {name}", self.lines(key, smooth)) for name, key in keys.items()]
        curves = {name: smooth(self._points(self.runs[0], key)) for name, key in keys.items()}
        return [self.chart("Loss", [Line(name, curves[name], style) for style, name in enumerate(curves)])]

    def lines(self, key: str, reduce: Callable[[list[Point]], list[Point]], errors: str = "") -> list[Line]:
        def line(style: int, run: Run) -> Line:
            points, bars = reduce(self._points(run, key)), dict(self._points(run, errors))
            return Line(run.label, points, style, bars, sets_range=not run.has_diverged)

        return [line(style, run) for style, run in enumerate(self.runs)]

    @property
    def chart(self) -> Callable[..., Json | None]:
        return partial(line_chart, x_label="tokens" if self._tokens else "step", marks=self._marks)

    @cached_property
    def _tokens(self) -> dict[int, dict[int, int]]:
        """Each run's tokens by step, if the runs differ in them, so that equal steps would not be equal training."""
        if len(self.runs) < 2 or any("tokens" not in line for run in self.runs for line in run.metrics):
            return {}
        tokens = {id(run): {line["step"]: line["tokens"] for line in run.metrics} for run in self.runs}
        first, *others = [tokens[id(run)] for run in self.runs if not run.has_diverged] or [{}]
        differ = any(first.get(step, count) != count for other in others for step, count in other.items())
        return tokens if differ else {}

    @cached_property
    def _marks(self) -> list[tuple[float, str]]:
        marks = []
        for run in self.runs:
            steps = [(each["step"], "amended") for each in run.amendments]
            if run.parent:
                steps.append((run.parent["step"], "branch"))
            marks += [(self._x(run, step), label) for step, label in steps]
        return sorted(set(marks))

    def _points(self, run: Run, key: str) -> list[Point]:
        points = [(self._x(run, step), value) for step, value in run.values(key)]
        if points and run.parent and run.parent["run"] and key.startswith(("bits_per_byte/", "accuracy/")):
            name, fork = public_location(run.parent["run"]), run.parent["step"]  # the line starts on its parent's
            parents = (each for each in self.runs if each.folder.name == name and each is not run)
            at_fork = [(self._x(each, fork), y) for each in parents for step, y in each.values(key) if step == fork]
            return at_fork[:1] + points
        return points

    def _x(self, run: Run, step: int) -> float:
        """A branch has no line for the step that it went on from, so its first one stands in."""
        tokens = self._tokens.get(id(run))
        return tokens.get(step, next(iter(tokens.values()))) if tokens else step

    def _level(self, key: str) -> tuple[str, float] | None:
        if key in self.base_scores:
            return "base model", self.base_scores[key]
        start = self.start.get(key)
        return None if start is None else ("starting model", start)


def _row(run: Run, texts: Sequence[str], is_main: bool) -> Json:
    scores = [run.values(f"bits_per_byte/{text}") for text in texts]
    remark = f"from step {run.parent['step']:,}" if run.parent else ""
    if run.is_best or run.has_diverged:
        remark = "best" if run.is_best else "diverged"
    cells = [f"{values[-1][1]:.3f}" if values and values[-1][0] else "" for values in scores]
    return {"label": run.label, "remark": remark, "cells": [f"{run.last_step:,}", *cells], "is_main": is_main}
