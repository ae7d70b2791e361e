"""Reads the cards of a command's inputs, and makes the card of its output from them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

from graft.core.errors import GraftError
from graft.core.storage import Json, read_small_file
from graft.models.card.facts import CARD, CARD_RECORD, UNKNOWN_LICENCE, Card, Step, StepInput, read_facts
from graft.models.card.metadata import stated_facts
from graft.models.card.names import hub_datasets, languages_in, parts_of, public_location, public_names
from graft.models.folder import Model

MAX_STEPS = 50  # merges of merges would otherwise list thousands
READ_AT_ONCE = 8


def new_card(
    command: str,
    settings: Json,
    inputs: Sequence[Model],
    notes: Sequence[str] = (),
    *,
    data: Sequence[str] = (),
    new_tokens: int = 0,
    title: str | None = None,
) -> Card:
    """Returns the card of a model that `command` makes. Licences, languages and earlier steps come from its inputs.

    Args:
        settings: What repeats the command, as `public_settings` gives it.
        inputs: The models that it reads.
        notes: What it did, as sentences in Markdown. Wrap any text of the user's in `code`.
        data: The paths of the texts that it learns from. Their names may show their languages.
        new_tokens: How many tokens it adds.
        title: The model's name, if the user gave one.
    """
    parts = list({part.pinned: part for model in inputs for part in parts_of(model)}.values())
    with ThreadPoolExecutor(READ_AT_ONCE) as pool:
        cards = list(pool.map(read_card, parts))
    step = Step(
        command=command,
        inputs=list(map(_step_input, parts, public_names(parts), cards)),
        settings=settings,
        notes=list(notes),
        data=_distinct(map(public_location, data)),
    )
    licences = _distinct(*(card.licences or [UNKNOWN_LICENCE] for card in cards))
    return Card(
        title=title,
        base_models=_distinct(*(card.base_models for card in cards)),
        licences=[] if licences == [UNKNOWN_LICENCE] else licences,
        licence_name=_only(card.licence_name for card in cards),
        licence_link=_only(card.licence_link for card in cards),
        languages=_distinct(languages_in(data), *(card.languages for card in cards)),
        datasets=_distinct(*(card.datasets for card in cards), hub_datasets(data)),
        new_tokens=new_tokens + max((card.new_tokens for card in cards), default=0),
        training_tokens=max((card.training_tokens for card in cards), default=0),
        steps=[*_earlier_steps(cards), step][-MAX_STEPS:],
    )


def read_card(model: Model) -> Card:
    """Returns what is known of a model with no adapter. Its README.md has the last word, since people correct that."""
    card = Card()
    if model.owns_folder:
        if model.snapshot:
            with suppress(GraftError):  # a model that is in the Hub cache but for its card needs no network
                model.fetch(sorted(model.snapshot.sizes.keys() & {CARD, CARD_RECORD}))
        card = read_facts(model.file(CARD_RECORD)) or card
        with suppress(OSError):  # it may have none
            card = card.updated(**stated_facts(read_small_file(model.file(CARD))))
    return card.updated(base_models=[model.snapshot.repository]) if model.snapshot else card


def _step_input(model: Model, name: str, card: Card) -> StepInput:
    made_by = card.steps[-1].id if card.steps else None
    if model.snapshot:
        return StepInput(name=model.snapshot.repository, commit=model.snapshot.commit, made_by=made_by)
    return StepInput(name=name.removeprefix("./"), made_by=made_by)


def _earlier_steps(cards: Sequence[Card]) -> list[Step]:
    """Lists each step once. Of several checkpoints of one run, the latest stands for it."""
    steps: dict[str, Step] = {}
    for step in chain.from_iterable(card.steps for card in cards):
        steps[step.id] = max(steps.get(step.id, step), step, key=lambda each: each.tokens)
    return list(steps.values())


def _distinct(*groups: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(chain(*groups)))


def _only(values: Iterable[str | None]) -> str | None:
    given = set(filter(None, values))
    return given.pop() if len(given) == 1 else None
