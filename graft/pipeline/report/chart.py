"""Lays out a line chart for the page's template. Places are in percent, so its text keeps its size on a phone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from graft.core.storage import Json

MAX_POINTS = 400
MAX_DOTS = 30
COLOURS = ("#2f6f4f", "#c97a10", "#2b6cb0", "#b0357a", "#6b4fbb", "#0f8b8d", "#b3261e", "#6e6a1f")
DASHES = ("none", "7 3", "2 3")  # for the lines that come after the colours have run out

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
) -> Json | None:
    """Returns what the template draws, or None if there are no points.

    `level` is a labelled horizontal line, and each of the `marks` a vertical one.
    """
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    ranged = [line for line in lines if line.sets_range] or lines
    ys = [y + sign * line.errors.get(x, 0) for line in ranged for x, y in line.points for sign in (-1, 1)]
    if level:
        ys.append(level[1])
    xs = [x for line in lines for x, _ in line.points]
    across = _axis(0 if min(xs) <= max(xs) / 2 or len(set(xs)) == 1 else min(xs), max(*xs, 1), smallest_step=1)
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
            tip = f"{line.label} at {x:,.0f}: {y:{y_format}}"
            dots.append({"x": across.percent(x), "y": middle, "top": top, "bottom": bottom, "tip": tip})
    round_number, colour = divmod(line.style, len(COLOURS))
    return {
        "label": line.label,
        "colour": COLOURS[colour],
        "dash": DASHES[round_number % len(DASHES)],
        "points": " ".join(f"{across.percent(x):g},{100 - up.percent(y):.2f}" for x, y in line.points),
        "dots": dots,
    }
