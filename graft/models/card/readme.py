"""Shows a card as README.md. Its last line holds a checksum of the rest, which tells whether anyone has edited it."""

from collections.abc import Iterable, Iterator

import xxhash

from graft import __version__
from graft.core.yaml_files import dump_yaml
from graft.models.card.facts import UNKNOWN_LICENCE, Card, Score, Step, StepInput
from graft.models.card.metadata import METRICS, hub_metadata
from graft.models.card.names import code, longer_backticks

NAMES_SHOWN = 8

_BEFORE_CHECKSUM = b"<!-- Once you edit this file, graft leaves it as it is. "


def render(card: Card) -> bytes:
    heading = _heading(card)
    blocks = [
        f"---\n{dump_yaml(hub_metadata(card, card.title or heading.replace('`', '')))}---",
        f"# {heading}",
        "\n".join(f"- **{label}:** {value}" for label, value in _overview(card).items() if value),
    ]
    if card.scores:
        blocks += ["## Scores", "Fewer bits per byte are better. ± gives one standard error.", _score_table(card)]
    if card.steps:
        blocks.append("## Recipe")
    numbers = {step.id: number for number, step in enumerate(card.steps, start=1)}
    for number, step in enumerate(card.steps, start=1):
        blocks += [f"### {number}. {code(f'graft {step.command}')}", *_step_blocks(step, numbers)]
    blocks.append(f"Written by graft {__version__}.\n\n")
    return _with_checksum("\n\n".join(blocks).encode(errors="replace"))


def is_unedited(readme: bytes) -> bool:
    """Tells whether a README.md is as graft rendered it."""
    return readme == _with_checksum(readme.rpartition(_BEFORE_CHECKSUM)[0])


def _with_checksum(text: bytes) -> bytes:
    return text + _BEFORE_CHECKSUM + f"{xxhash.xxh3_64_hexdigest(text)} -->\n".encode()


def _heading(card: Card) -> str:
    """Does not use the output folder's name, since the same job must write the same bytes anywhere."""
    if card.title:
        return code(card.title)
    if not card.steps or card.steps[-1].is_merge:
        return "A merged model" if card.steps else "A model"
    origins = [*card.base_models, *(each.name for each in card.steps[0].inputs), "a model"]
    return f"{'An adapter for' if card.library == 'peft' else 'A model based on'} {code(origins[0])}"


def _overview(card: Card) -> dict[str, str]:
    local = (each.name for step in card.steps for each in step.inputs if not each.commit and not each.made_by)
    return {
        "Base": _listed([*card.base_models, *local]),
        "Licence": _licence(card),
        "Languages": _listed(card.languages),
        "New tokens": f"{card.new_tokens:,}" if card.new_tokens else "",
        "Training": f"{card.training_tokens:,} tokens" if card.training_tokens else "",
        "Data": _listed(card.data),
    }


def _licence(card: Card) -> str:
    known = [licence for licence in card.licences if licence != UNKNOWN_LICENCE]
    if not known:
        return "Not known. The terms of the models that it was made from apply."
    names = _listed(card.licence_name or name if name == "other" else name for name in known)
    return names if known == card.licences else f"{names}, and the terms of inputs whose licence is not known"


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - NAMES_SHOWN} more" if len(distinct) > NAMES_SHOWN else ""
    return ", ".join(map(code, distinct[:NAMES_SHOWN])) + more


def _score_table(card: Card) -> str:
    rows = [["Text or task", "Metric", "This model", "Compared with", "Its score"], ["---"] * 5]
    for score in card.scores:
        own = _figure(score, score.value)
        if score.standard_error is not None:
            own += f" ± {_figure(score, score.standard_error)}"
        other = ["", ""]
        if score.baseline and score.baseline_value is not None:
            other = [code(score.baseline), _figure(score, score.baseline_value)]
        rows.append([code(score.name), METRICS[score.metric], own, *other])
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def _figure(score: Score, value: float) -> str:
    return f"{value:.1%}" if score.metric == "accuracy" else f"{value:.3f}"


def _step_blocks(step: Step, numbers: dict[str, int]) -> Iterator[str]:
    yield "\n".join(["Its inputs:\n", *(_input_line(each, numbers) for each in step.inputs)])
    yield from step.notes
    if step.settings:
        settings = dump_yaml(step.settings)
        fence = "``" + longer_backticks(settings)
        yield f"{fence}yaml\n{settings}{fence}"


def _input_line(model: StepInput, numbers: dict[str, int]) -> str:
    name = code(f"{model.name}@{model.commit}" if model.commit else model.name)
    if model.made_by in numbers:
        return f"- {name}: the result of step {numbers[model.made_by]}"
    return f"- {name}: {'on the Hub' if model.commit else 'a local model'}"
