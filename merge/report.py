"""report.html: how far the donors are from each other, and what was left out. It needs no other file."""

from html import escape

import numpy as np

from graft.core.sizes import format_size
from graft.core.storage import Json

OUTLIER = 3  # times the median donor's distance

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: white; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: left; overflow-wrap: anywhere }
thead { border-bottom: 1px solid #c5ccd6 }
meter { width: 12rem }
.outlier { color: #b3261e; font-weight: 600 }
.map { overflow-x: auto }
.list { max-height: 24rem; overflow-y: auto; width: fit-content }
.map th { font-size: min(12px, var(--cell)); line-height: 1; font-weight: 400; padding: 0 .4rem; text-align: right;
  white-space: nowrap }
.map td { min-width: var(--cell); height: var(--cell); padding: 0 }
.map tfoot th { padding: .3rem 0 0; writing-mode: vertical-rl; text-align: left }
"""


def ranking(names: list[str], distances: np.ndarray) -> list[Json]:
    """Inputs by their median distance from the others, the farthest first."""
    typical = {}
    for i, row in enumerate(distances):
        others = np.delete(row, i)
        if np.isfinite(others).any():
            typical[i] = float(np.median(others[np.isfinite(others)]))
    bar = OUTLIER * float(np.median(list(typical.values()))) if len(typical) > 3 else np.inf
    return [
        {"model": names[i], "distance": round(typical[i], 6), "outlier": bool(typical[i] > bar)}
        for i in sorted(typical, key=lambda i: -typical[i])
    ]


def report_page(result: Json, names: list[str], distances: np.ndarray) -> str:
    parts = [
        f"<h1>A merge by {escape(result['method'])}</h1>",
        f"<p>{len(names)} models, {format_size(result['input_bytes'])} in all, became {result['tensors']:,} tensors"
        f" with {result['parameters']:,} parameters.</p>",
        "<h2>Health</h2>",
    ]
    if result["skipped"]:
        rows = [[escape(each[key]) for key in ("model", "tensor", "problem")] for each in result["skipped"]]
        parts += ["<p>These tensors were left out.</p>", _table(["Donor", "Tensor", "It holds"], rows)]
    else:
        parts.append("<p>No input holds a NaN, an inf or an absurd value.</p>")
    if ranked := result["distances"]:
        parts += [
            "<h2>Distance from the rest</h2>",
            "<p>The distance of two models is ‖a − b‖ over their size, estimated from about 2,000 values of each"
            " tensor. It is 0 for equal models and near 1.4 for unrelated ones. This is each donor's median.</p>",
            _table(["", "Donor", "Distance", ""], [_rank_row(i, each, ranked[0]) for i, each in enumerate(ranked)]),
            "<h2>Similarity</h2><p>Darker cells are closer pairs. Point at a cell for its distance.</p>",
            _heat_map([names.index(each["model"]) for each in ranked], names, distances),
        ]
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return f"{head}<title>graft merge</title><style>{_STYLE}</style>\n" + "\n".join(parts) + "\n</html>\n"


def _rank_row(index: int, donor: Json, farthest: Json) -> list[str]:
    name = escape(donor["model"]) + ' <span class="outlier">outlier</span>' * donor["outlier"]
    meter = f'<meter value="{donor["distance"]}" max="{farthest["distance"] or 1}"></meter>'
    return [str(index + 1), name, f"{donor['distance']:.3g}", meter]


def _table(header: list[str], rows: list[list[str]]) -> str:
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f"""<div class="list"><table><thead><tr><th>{"<th>".join(header)}<tbody>{body}</table></div>"""


def _heat_map(order: list[int], names: list[str], distances: np.ndarray) -> str:
    """Shades end at twice the median distance, so that one outlier does not wash out all the others."""
    shown = distances[np.ix_(order, order)]
    palest = min(np.nanmax(shown), 2 * np.nanmedian(shown[~np.eye(len(order), dtype=bool)]))
    lightness = 22 + 75 * np.minimum(shown / (palest or 1), 1)
    rows = []
    for i, donor in enumerate(order):
        cells = "".join(
            f'<td style="background:hsl(212 65% {light:.0f}%)" title="{i + 1} and {k + 1}: {distance:.3g}">'
            if np.isfinite(distance)
            else '<td title="never merged with each other">'
            for k, (distance, light) in enumerate(zip(shown[i], lightness[i], strict=True))
        )
        rows.append(f"<tr><th>{escape(names[donor][-40:])} · {i + 1}{cells}")
    numbers = "".join(f"<th>{i + 1}" for i in range(len(order)))
    cell = max(9, min(40, 800 // len(order)))
    return f'<div class="map" style="--cell:{cell}px"><table>{"".join(rows)}<tfoot><tr><th>{numbers}</table></div>'
