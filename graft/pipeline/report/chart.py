"""Draws a stage's curves as inline SVG."""

import io
import math
from collections.abc import Callable
from typing import Any

from graft.core.storage import Json
from graft.tokenizer.statistics import TEXTS

MAX_POINTS = 1000
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for any script
    "font.family": "sans-serif",
    "font.size": 10,
    "lines.linewidth": 1.6,
    "lines.markersize": 3,
    "axes.prop_cycle": 'cycler(color=["#2f6f4f", "#c98a1b"])',
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9bfc7",
    "axes.labelcolor": "#59636e",
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
}


def loss_curve(metrics: list[Json]) -> str:
    """Draws the training loss. A long run is averaged over equal windows of steps, which keeps the page small."""
    from matplotlib.ticker import MaxNLocator

    points = [(line["step"], line["loss"]) for line in metrics if line.get("loss") is not None]
    width = max(1, math.ceil(len(points) / MAX_POINTS))
    windows = [points[start : start + width] for start in range(0, len(points), width)]

    def draw(axes: Any) -> None:
        axes.plot(
            [window[-1][0] for window in windows],
            [sum(loss for _, loss in window) / len(window) for window in windows],
            marker="o" if len(windows) < 30 else "",
        )
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return _svg(draw)


def vocabulary_curve(curve: list[Json]) -> str:
    """Draws tokens per kilobyte against the number of new tokens."""

    def draw(axes: Any) -> None:
        for text in curve[0]["tokens_per_kilobyte"]:
            rates = [point["tokens_per_kilobyte"][text] for point in curve]
            axes.plot([point["added"] for point in curve], rates, marker="o", label=TEXTS[text])
        chosen = next(point["added"] for point in curve if point["chosen"])
        axes.axvline(chosen, color="#59636e", linewidth=1, linestyle=":", label="chosen")
        axes.set(xlabel="new tokens", ylabel="tokens per kB", ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)

    return _svg(draw)


def _svg(draw: Callable[[Any], None]) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.4, 2.9), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.grid(axis="y", color="#e6e9ed")
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
