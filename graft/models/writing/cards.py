"""Puts model cards into model folders. A README.md that someone has edited is never replaced."""

import json
import stat
from collections.abc import Sequence
from itertools import count

from upath import UPath

from graft.core.privacy import ANYONE, restrict
from graft.core.progress import note
from graft.core.storage import is_file, is_local, read_small_file, write_whole
from graft.models.adapted import WithAdapter
from graft.models.card import CARD, CARD_RECORD, Card, Score, new_card, read_card
from graft.models.card.facts import read_facts
from graft.models.card.readme import is_unedited, render
from graft.models.config import CONFIG_FILE
from graft.models.folder import Model
from graft.models.tokenizer.files import NEW_TOKENS_RECORD
from graft.models.writing.side_files import Files, content, json_file


def card_files(card: Card) -> dict[str, bytes]:
    return {CARD: render(card)} | record_file(card)


def adapter_card_files(card: Card) -> dict[str, bytes]:
    return card_files(card.updated(library="peft", pipeline_tag=None))


def record_file(card: Card) -> dict[str, bytes]:
    """Returns the facts without a README.md. That suits a checkpoint, in which no file may be edited."""
    return {CARD_RECORD: json_file(card.to_json())}


def fitted_to(card: Card, files: Files) -> Card:
    """Adds what the model's other files show: which library loads it, and whether it has kept an input's new tokens."""
    if card.steps and card.steps[-1].command == "merge" and NEW_TOKENS_RECORD not in files:
        card = card.updated(new_tokens=0)
    config = json.loads(content(files.get(CONFIG_FILE, b"{}")))
    if "model_type" not in config:
        return card
    writes_text = "ForCausalLM" in str(config.get("architectures"))
    return card.updated(library="transformers", pipeline_tag="text-generation" if writes_text else None)


def card_of_copy(model: Model, command: str) -> Card:
    """Returns the card of what `command` writes from one model. Only an adapter makes that a new model."""
    if isinstance(model, WithAdapter):
        return new_card(command, {}, [model], ["The adapter is merged into the weights."])
    card = read_card(model)
    return card if card.steps else new_card(command, {}, [model])


def write_side_file(path: UPath, text: bytes) -> None:
    """Writes a small file, unless it is a README.md and the one that is there may hold someone's own words."""
    if path.name != CARD or not is_file(path) or is_unedited(earlier := read_small_file(path)):
        write_whole(path, text)
    elif earlier != text:
        note(f"{path} has been edited, so it is left as it is.")


def keep_edited_card(folder: UPath) -> None:
    """Copies a README.md that someone has edited to beside its folder, which is about to be replaced."""
    if is_file(folder / CARD) and not is_unedited(text := read_small_file(folder / CARD)):
        paths = (folder.with_name(f"{folder.name}.old-{number}.md") for number in count(1))
        write_whole(kept := next(path for path in paths if not is_file(path)), text)
        note(f"The edited {CARD} of the earlier {folder.name} is kept as {kept}.")


def add_scores(folder: UPath, scores: Sequence[Score]) -> None:
    """Adds scores to the card of a finished model, if it has one. The card stays as private as it was."""
    record = folder / CARD_RECORD
    card = read_facts(record)
    if card and card.with_scores(scores) != card:
        mode = stat.S_IMODE(record.stat().st_mode) if is_local(record) else ANYONE
        for name, text in card_files(card.with_scores(scores)).items():  # the record last, so a rerun mends a cut
            write_side_file(folder / name, text)
            restrict(folder / name, mode)
