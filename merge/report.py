"""The files that describe a merged model: report.html, mergekit_config.yml and the model card.

People publish them, so they name a model on a disk or in a bucket only by the last part of its path.
"""

import json
from html import escape

import numpy as np

from graft.core.config import map_refs
from graft.core.sizes import format_size
from graft.core.storage import Json
from graft.core.yaml_files import dump_yaml
from graft.merge.config import MergeConfig, MergekitConfig
from graft.merge.engine.health import BadTensor
from graft.merge.engine.state import MergeState
from graft.merge.inputs import Inputs
from graft.models.card import Card, code, new_card, public_names
from graft.models.card.names import parts_of
from graft.models.folder import Model

OUTLIER_RATIO = 3  # times the median model's distance
UNRELATED = 1.0  # a distance. Models from different pretraining runs lie near 1.4
# mergekit's keys, and those of graft's own that change the weights, or decide whether the merge runs at all.
REPEATING_KEYS = {
    *MergekitConfig.model_fields,
    "seed",
    "on_bad_donor",
    "absurd_ratio",
    "unshared_tensors",
    "truncate_embeddings",
    "allow_token_clash",
    "allow_mixed_architectures",
}

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: white; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: left }
h1, .name { overflow-wrap: anywhere }
.name { display: inline-block; min-width: 8rem }
thead { border-bottom: 1px solid #c5ccd6 }
meter { width: min(12rem, 20vw) }
.outlier { color: #b3261e; font-weight: 600 }
.map { overflow-x: auto }
.list { max-height: 32rem; max-width: 100%; overflow: auto; width: fit-content }
.map th { font-size: min(12px, var(--cell)); line-height: 1; font-weight: 400; padding: 0 .4rem; text-align: right;
  white-space: nowrap }
.map td { min-width: var(--cell); height: var(--cell); padding: 0 }
.map tfoot th { padding: .3rem 0 0; writing-mode: vertical-rl; text-align: left }
"""


def ranking(names: list[str], distances: np.ndarray) -> list[Json]:
    """Ranks the models by their median distance from the others, the farthest first."""
    typical = {}
    for i, row in enumerate(distances):
        others = np.delete(row, i)
        if np.isfinite(others).any():
            typical[i] = float(np.median(others[np.isfinite(others)]))
    limit = OUTLIER_RATIO * float(np.median(list(typical.values()))) if len(typical) > 3 else UNRELATED
    return [
        {"model": names[i], "distance": round(typical[i], 6), "outlier": bool(typical[i] > limit)}
        for i in sorted(typical, key=lambda i: -typical[i])
    ]


def report_page(method: str, sizes: Json, names: list[str], state: MergeState) -> str:
    """Returns report.html: what was left out, and how far apart the models are. It needs no other file."""
    distances = state.distances()
    parts = [
        f"<h1>A merge by {escape(method)}</h1>",
        f"<p>{len(names)} models, {format_size(sizes['input_bytes'])} in all, became {sizes['tensors']:,} tensors"
        f" with {sizes['parameters']:,} parameters.</p>",
        "<h2>Health</h2>",
    ]
    if state.skipped:
        rows = [[html_name(names[bad.model]), html_name(bad.tensor), escape(bad.problem)] for bad in state.skipped]
        parts += ["<p>These tensors were left out.</p>", html_table(["Model", "Tensor", "It holds"], rows)]
    else:
        parts.append("<p>No input holds a NaN, an inf or an absurd value.</p>")
    if ranked := ranking(names, distances):
        parts += [
            "<h2>Distance from the rest</h2>",
            "<p>The distance of two models is ‖a − b‖ over their size, estimated from about 2,000 values of each"
            " tensor. It is 0 for equal models and near 1.4 for unrelated ones. This is each model's median.</p>",
            html_table(["", "Model", "Distance", ""], [_rank_row(i, each, ranked[0]) for i, each in enumerate(ranked)]),
            "<h2>Similarity</h2><p>Darker cells are closer pairs. Point at a cell for its distance.</p>",
            _heat_map([names.index(each["model"]) for each in ranked], names, distances),
        ]
    return html_page("graft merge", parts)


def html_page(title: str, parts: list[str], style: str = "") -> str:
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return f"{head}<title>{title}</title><style>{_STYLE}{style}</style>\n" + "\n".join(parts) + "\n</html>\n"


def _rank_row(index: int, entry: Json, farthest: Json) -> list[str]:
    name = html_name(entry["model"])
    if entry["outlier"]:
        name += ' <span class="outlier">outlier</span>'
    meter = f'<meter value="{entry["distance"]}" max="{farthest["distance"] or 1}"></meter>'
    return [str(index + 1), name, f"{entry['distance']:.3g}", meter]


def html_name(name: str) -> str:
    """Returns a table's cell that may break anywhere on a narrow screen, as a figure must not."""
    return f'<span class="name">{escape(name)}</span>'


def html_table(header: list[str], rows: list[list[str]]) -> str:
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f"""<div class="list"><table><thead><tr><th>{"<th>".join(header)}<tbody>{body}</table></div>"""


def _heat_map(order: list[int], names: list[str], distances: np.ndarray) -> str:
    """Draws all distances. Shades end at twice the median, so that one outlier does not hide the differences."""
    shown = distances[np.ix_(order, order)]
    palest = min(np.nanmax(shown), 2 * np.nanmedian(shown[~np.eye(len(order), dtype=bool)]))
    lightness = 22 + 75 * np.minimum(shown / (palest or 1), 1)
    rows = []
    for i, model in enumerate(order):
        cells = "".join(
            f'<td style="background:hsl(212 65% {light:.0f}%)" title="{i + 1} and {k + 1}: {distance:.3g}">'
            if np.isfinite(distance)
            else '<td title="never merged with each other">'
            for k, (distance, light) in enumerate(zip(shown[i], lightness[i], strict=True))
        )
        rows.append(f"<tr><th>{escape(names[model][-40:])} · {i + 1}{cells}")
    numbers = "".join(f"<th>{i + 1}" for i in range(len(order)))
    cell = max(9, min(40, 800 // len(order)))
    return f'<div class="map" style="--cell:{cell}px"><table>{"".join(rows)}<tfoot><tr><th>{numbers}</table></div>'


def config_text(config: MergeConfig, inputs: Inputs) -> str:
    """Returns mergekit_config.yml, which repeats the merge. Comments say which version of each model was read."""
    revisions = [
        f"# {json.dumps(name, ensure_ascii=False)}: {_revision(model)}\n"
        for name, model in zip(public_names(inputs.models), inputs.models, strict=True)
    ]
    return dump_yaml(_public_settings(config, inputs)) + "\n" + "".join(revisions)


def model_card(config: MergeConfig, inputs: Inputs, skipped: list[BadTensor]) -> Card:
    names, notes = public_names(inputs.models), [f"It merged them by the {code(config.merge_method)} method."]
    if skipped:
        lines = (f"- {code(bad.tensor)} of {code(names[bad.model])} holds {bad.problem}" for bad in skipped)
        notes += ["These tensors were damaged, and were left out:", "\n".join(lines)]
    return new_card("merge", _public_settings(config, inputs), inputs.models, notes, title=config.name)


def _public_settings(config: MergeConfig, inputs: Inputs) -> Json:
    names = public_names(inputs.models)
    public = map_refs(config, "model", lambda reference: names[inputs.index[reference]])
    settings = public.model_dump(mode="json", include=REPEATING_KEYS, exclude_unset=True)
    return {"merge_method": config.merge_method} | settings


def _revision(model: Model) -> str:
    if not model.on_hub:
        return f"fingerprint {model.weights.fingerprint}"
    return "+".join(
        part.pinned if part.snapshot else f"fingerprint {part.weights.fingerprint}" for part in parts_of(model)
    )
