"""A search's report.html: its trials, and the winner beside other models on the held-out data."""

import io
import warnings
from html import escape
from typing import Any

import numpy as np

from graft.core.storage import Json
from graft.merge.report import html_page, html_table

BLUE, GREY = "#2b6cb0", "#8a94a3"


def report_page(method: str, result: Json, names: dict[str, str]) -> str:
    """Draws the result of `search`. `names` maps each input model to its public name."""
    best, trials = result["best"], result["trials"]
    held_out = [each | {"model": names.get(each["model"], each["model"])} for each in result["held_out"]]
    goals = list(best["scores"])
    rows = [
        [escape(each["model"]), f"{each['loss']:.4f}", describe_difference(each), *_figures(each, goals)]
        for each in held_out
    ]
    titles = [escape(f"{name}, {result['metrics'][name].replace('_', ' ')}") for name in goals]
    parts = [
        f"<h1>A search of a merge by {escape(method)}</h1>",
        f"<p>Trial {best['trial']} of {len(trials)} had the lowest loss. The loss is a weighted mean of bits per byte"
        " and of 1 − accuracy.</p>",
        f'<div class="map">{_plot(trials, best, held_out)}</div>',
        "<h2>On the held-out data</h2><p>No trial was chosen on this data. ± is one standard error.</p>",
        html_table(["Model", "Loss", "Minus the winner's", *titles], rows),
        "<h2>The winner</h2>",
        html_table(["Number", "Value"], [[escape(name), f"{value:g}"] for name, value in best["values"].items()]),
        "<h2>Trials</h2>",
        html_table(["Trial", "Loss", *titles], [_trial_row(each, goals) for each in trials]),
    ]
    return html_page("graft search", parts)


def describe_difference(entry: Json) -> str:
    """Returns how much higher a model's held-out loss is than the winner's."""
    if entry["kind"] == "best":
        return ""
    error = entry["standard_error"]
    return f"{entry['difference']:+.4f}" + ("" if error is None else f" ± {error:.4f}")


def _figures(entry: Json, goals: list[str]) -> list[str]:
    return [f"{entry['scores'][name]:.4f}" for name in goals]


def _trial_row(trial: Json, goals: list[str]) -> list[str]:
    if trial["loss"] is None:
        return [str(trial["trial"]), "failed"]
    return [str(trial["trial"]), f"{trial['loss']:.4f}", *_figures(trial, goals)]


def _plot(trials: list[Json], best: Json, held_out: list[Json]) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "graft", "text.parse_math": False}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style), warnings.catch_warnings(action="ignore"):  # of glyphs, which the browser supplies
        figure = Figure((10, max(3.5, 0.2 * len(held_out) + 1)), layout="constrained")
        left, right = figure.subplots(1, 2)
        _plot_trials(left, [trial for trial in trials if trial["loss"] is not None], best)
        places, losses = -np.arange(len(held_out)), [each["loss"] for each in held_out]
        errors = [each["standard_error"] or 0 for each in held_out]
        right.errorbar(losses, places, xerr=errors, fmt="o", color=GREY)
        right.plot(losses[:1], places[:1], "o", color=BLUE, zorder=3)
        right.axvline(losses[0], color=BLUE, linewidth=0.6)
        right.set_yticks(places, [each["model"][-36:] for each in held_out])
        right.locator_params(axis="x", nbins=4)
        right.set(title="Held-out data", xlabel="loss (lower is better)", ymargin=0.1)
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _plot_trials(axes: Any, trials: list[Json], best: Json) -> None:
    """Draws the loss against the number, if only one is searched, and else against the trial."""
    losses, names = [trial["loss"] for trial in trials], list(best["values"])
    if len(names) == 1:
        axes.plot(*zip(*sorted((t["values"][names[0]], t["loss"]) for t in trials), strict=True), "o-", color=GREY)
        axes.plot(best["values"][names[0]], best["loss"], "o", color=BLUE)
    else:
        numbers = [trial["trial"] for trial in trials]
        axes.plot(numbers, losses, "o", color=GREY, markersize=4)
        axes.step(numbers, np.minimum.accumulate(losses), where="post", color=BLUE)
        axes.locator_params(axis="x", integer=True)
    axes.set(title="Trials", xlabel=names[0] if len(names) == 1 else "trial", ylabel="loss")
