"""A search's report.html: its trials, and the winner beside other models on the held-out data."""

from html import escape
from itertools import accumulate

from graft.core.chart import STYLE, Line, draw, line_chart, thinned
from graft.core.storage import Json
from graft.merge.report import html_name, html_page, html_table
from graft.models.card.names import public_label

_STYLE = ".charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)); gap: 1rem }"


def report_page(method: str, result: Json, names: dict[str, str]) -> str:
    """Draws the result of `search`. `names` maps each input model to its public name."""
    best, trials = result["best"], result["trials"]
    held_out = [each | {"model": names.get(each["model"], each["model"])} for each in result["held_out"]]
    goals = list(best["scores"])
    rows = [
        [html_name(each["model"]), f"{each['loss']:.4f}", describe_difference(each), *_figures(each, goals)]
        for each in held_out
    ]
    titles = [escape(f"{public_label(name)}, {result['metrics'][name].replace('_', ' ')}") for name in goals]
    charts = _trials_chart([trial for trial in trials if trial["loss"] is not None], best), _held_out_chart(held_out)
    parts = [
        f"<h1>A search of a merge by {escape(method)}</h1>",
        f"<p>Trial {best['trial']} of {len(trials)} had the lowest loss. The loss is a weighted mean of bits per byte"
        " and of 1 − accuracy.</p>",
        f'<div class="charts">{"".join(map(draw, filter(None, charts)))}</div>',
        "<h2>On the held-out data</h2><p>No trial was chosen on this data. ± is one standard error.</p>",
        html_table(["Model", "Loss", "Minus the winner's", *titles], rows),
        "<h2>The winner</h2>",
        html_table(["Number", "Value"], [[html_name(name), f"{value:g}"] for name, value in best["values"].items()]),
        "<h2>Trials</h2>",
        html_table(["Trial", "Loss", *titles], [_trial_row(each, goals) for each in trials]),
    ]
    return html_page("graft search", parts, STYLE + _STYLE)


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


def _trials_chart(trials: list[Json], best: Json) -> Json | None:
    """Draws the loss against the number, if only one is searched, and else against the trial."""
    if len(best["values"]) == 1:
        [(name, value)] = best["values"].items()
        line = Line("loss", sorted((trial["values"][name], trial["loss"]) for trial in trials))
        return line_chart("Loss of each trial", [line], name, marks=[(value, "the winner")], x_is_count=False)
    numbers, losses = [trial["trial"] for trial in trials], [trial["loss"] for trial in trials]
    lines = [
        Line("lowest so far", thinned(list(zip(numbers, accumulate(losses, min), strict=True)), min)),
        Line("loss", thinned(list(zip(numbers, losses, strict=True))), style=1),
    ]
    return line_chart("Loss of each trial", lines, "trial", marks=[(best["trial"], "the winner")])


def _held_out_chart(held_out: list[Json]) -> Json | None:
    """Draws each model's loss, with the standard error of its difference from the winner's."""
    lines = [
        Line(f"{row}. {each['model']}", [(row, each["loss"])], row - 1, {row: each["standard_error"] or 0})
        for row, each in enumerate(held_out, start=1)
    ]
    return line_chart("Loss on the held-out data", lines, "model", level=("the winner", held_out[0]["loss"]))
