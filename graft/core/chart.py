"""Draws line charts as SVG, for the reports. Places are in percent, so its text keeps its size on a phone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean

import jinja2

from graft.core.storage import Json

MAX_POINTS = 400
MAX_DOTS = 30
COLOURS = ("#2f6f4f", "#c97a10", "#2b6cb0", "#b0357a", "#6b4fbb", "#0f8b8d", "#b3261e", "#6e6a1f")
DASHES = ("none", "7 3", "2 3")  # for the lines that come after the colours have run out
STYLE = """
figure { margin: 0; min-width: 0; }
figcaption { font-size: .9rem; font-weight: 600; }
.plot { display: block; width: calc(100% - 4rem); height: 11rem; margin: 1.2rem .7rem 2.5rem 3.3rem;
  overflow: visible; }
.plot text { fill: #59636e; font-size: .75rem; }
.plot polyline { fill: none; stroke-width: 1.8; stroke-linejoin: round; vector-effect: non-scaling-stroke; }
.grid { stroke: #e6e9ed; }
.axis { stroke: #b9bfc7; }
.mark { stroke: #59636e; stroke-dasharray: 1 3; }
.level { stroke: #59636e; stroke-width: 1.2; stroke-dasharray: 5 4; }
.legend { display: flex; flex-wrap: wrap; gap: 0 1rem; margin: 0; padding: 0; list-style: none; font-size: .8rem;
  overflow-wrap: anywhere; }
.legend svg { width: 1.4rem; height: .6rem; margin-right: .35rem; stroke-width: 2.5; }
"""

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[Point]
    style: int = 0  # which colour. A run has the same one in every chart
    errors: dict[float, float] = field(default_factory=dict)  # half the length of an error bar, by x
    sets_range: bool = True  # else it may leave the chart


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: list[float]

    def percent(self, value: float) -> float:
        return round(max(-1e4, min(1e4, 100 * (value - self.low) / (self.high - self.low))), 2)


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    level: tuple[str, float] | None = None,
    marks: Sequence[tuple[float, str]] = (),
    from_zero: bool = False,
    y_format: str = ".4g",
    x_is_count: bool = True,
) -> Json | None:
    """Lays out a chart for `draw`, or returns None if there are no points.

    `level` is a labelled horizontal line, and each of the `marks` a vertical one. Unless `x_is_count`, as steps
    and tokens are, x may be negative or fractional.
    """
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    ranged = [line for line in lines if line.sets_range] or lines
    ys = [y + sign * line.errors.get(x, 0) for line in ranged for x, y in line.points for sign in (-1, 1)]
    if level:
        ys.append(level[1])
    xs = [x for line in lines for x, _ in line.points]
    if x_is_count:
        across = _axis(0 if min(xs) <= max(xs) / 2 or len(set(xs)) == 1 else min(xs), max(*xs, 1), smallest_step=1)
    else:
        across = _axis(min(xs), max(xs))
    up = _axis(0 if from_zero else min(ys), max(ys), margin=0.06)
    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": [(across.percent(tick), _compact(tick)) for tick in across.ticks],
        "y_ticks": [(100 - up.percent(tick), format(tick, y_format)) for tick in up.ticks],
        "lines": [_placed(line, across, up, y_format) for line in lines],
        "level": level and {"label": f"{level[0]}: {level[1]:{y_format}}", "y": 100 - up.percent(level[1])},
        "marks": [(across.percent(x), label) for x, label in marks if across.low <= x <= across.high],
    }


def draw(plot: Json) -> str:
    """Returns a chart as HTML. The page must include `STYLE`."""
    return _template().render(plot=plot)


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_suffix(".html.jinja").read_text(encoding="utf-8")
    return jinja2.Template(
        text, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def thinned(points: Sequence[Point], combine: Callable[[list[float]], float] = fmean) -> list[Point]:
    """Combines equal windows of a long curve, which keeps the page small. The first point stays."""
    width = math.ceil(len(points) / MAX_POINTS) or 1
    windows = (points[start : start + width] for start in range(1, len(points), width))
    return [*points[:1], *((window[-1][0], combine([y for _, y in window])) for window in windows)]


def smoothed(points: Sequence[Point], chart_width: float) -> list[Point]:
    """Returns a centred moving average over a twentieth of the chart, so that all its curves are equally smooth."""
    points = thinned(points)
    if len(points) < 10:
        return points
    spacing = (points[-1][0] - points[0][0]) / len(points) or 1
    reach = max(4, round(chart_width / 40 / spacing))

    def around(i: int) -> float:
        """Nearer points weigh more. Equal weights would leave a sawtooth where batches take turns among sources."""
        near = range(max(0, i - reach + 1), min(len(points), i + reach))
        return fmean([points[k][1] for k in near], [reach - abs(k - i) for k in near])

    return [(x, around(i)) for i, (x, _) in enumerate(points)]


def _axis(low: float, high: float, margin: float = 0, smallest_step: float = 0) -> _Axis:
    """Puts two to five ticks at multiples of 1, 2 or 5 times a power of ten."""
    span = max(high - low, abs(high) / 100) or 1
    low, high = low - margin * span if low else low, max(high, low + span) + margin * span
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(smallest_step, next(power * factor for factor in (1, 2, 5, 10, 20) if high - low < 5 * power * factor))
    return _Axis(low, high, [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)])


def _compact(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"


def _placed(line: Line, across: _Axis, up: _Axis, y_format: str) -> Json:
    dots = []
    for x, y in line.points if len(line.points) <= MAX_DOTS else ():
        if up.low <= y <= up.high:
            error = line.errors.get(x, 0)
            top, middle, bottom = (round(100 - up.percent(each), 2) for each in (y + error, y, y - error))
            tip = f"{line.label} at {x:,.15g}: {y:{y_format}}"
            dots.append({"x": across.percent(x), "y": middle, "top": top, "bottom": bottom, "tip": tip})
    round_number, colour = divmod(line.style, len(COLOURS))
    return {
        "label": line.label,
        "colour": COLOURS[colour],
        "dash": DASHES[round_number % len(DASHES)],
        "points": " ".join(f"{across.percent(x):g},{100 - up.percent(y):.2f}" for x, y in line.points),
        "dots": dots,
    }
