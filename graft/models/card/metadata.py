"""The YAML at the top of README.md, which the Hub reads. The Hub refuses a card with a value that it does not know."""

import json
import re
from contextlib import suppress

from ruamel.yaml import YAML, YAMLError

from graft.core.redaction import redact
from graft.core.storage import Json
from graft.models.card.facts import Card, Score

MAX_KEY_CHARACTERS = 20_000

METRICS = {"bits_per_byte": "bits per byte", "accuracy": "accuracy"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.S)
_HUB_ID = r"[A-Za-z0-9][\w.-]*/[\w.-]+"
# Each key that passes on to later models, with its field and the form of a value.
_KEYS = {
    "base_model": ("base_models", _HUB_ID),
    "license": ("licences", r"[a-z0-9][a-z0-9.+-]*"),
    "license_name": ("licence_name", r"[a-z0-9][a-z0-9.-]*"),
    "license_link": ("licence_link", r"https?://[^\s<>]+|LICEN[CS]E[\w.-]*"),
    "language": ("languages", r"[a-z]{2,3}|code|multilingual"),
    "datasets": ("datasets", rf"{_HUB_ID}|\w[\w.-]*"),
}
_SINGLE = ("license_name", "license_link")


def stated_facts(readme: bytes) -> Json:
    """Returns the fields of a `Card` that a README.md states, without any value that has the wrong form."""
    text = readme.decode(json.detect_encoding(readme), errors="replace").replace("\r\n", "\n")
    found, facts = _FRONT_MATTER.match(text), dict[str, object]()
    if not found:
        return facts
    for key, (field, form) in _KEYS.items():
        values = [value.lower() if key in ("license", "language") else value for value in _values(found[1], key)]
        values = list(dict.fromkeys(redact(value) for value in values if re.fullmatch(form, value, re.ASCII)))
        facts[field] = next(iter(values), None) if key in _SINGLE else values
    return facts


def hub_metadata(card: Card, title: str) -> Json:
    metadata = {key: getattr(card, field) for key, (field, _) in _KEYS.items()} | {
        "library_name": card.library,
        "pipeline_tag": card.pipeline_tag,
        "tags": card.tags,
    }
    if len(card.licences) == 1:
        metadata["license"] = card.licences[0]
    if card.base_models:
        metadata["base_model_relation"] = _relation(card)
    if card.scores:
        metadata["model-index"] = [{"name": title, "results": list(map(_result, card.scores))}]
    return {key: value for key, value in metadata.items() if value}


def _values(front_matter: str, key: str) -> list[str]:
    """Parses one key alone. That is far quicker than a leaderboard's results, and a mistake in another does no harm."""
    entry = re.search(rf"^{key} *:.*(\n([ \t#-].*)?$)*", front_matter, re.M)
    if entry and len(entry[0]) <= MAX_KEY_CHARACTERS:
        with suppress(YAMLError, RecursionError, ValueError, TypeError):
            value = YAML(typ="base", pure=True).load(entry[0])[key]  # as text, so that `no` is Norwegian
            values = value if isinstance(value, list) else [value]
            return [each for each in values if isinstance(each, str) and each != "null"]
    return []


def _relation(card: Card) -> str:
    if card.library == "peft":
        return "adapter"
    return "merge" if len(card.base_models) > 1 else "finetune"


def _result(score: Score) -> Json:
    return {
        "task": {"type": "text-generation"},
        "dataset": {"name": score.name, "type": re.sub(r"[^\w.-]+", "-", score.name, flags=re.ASCII)},
        "metrics": [{"type": score.metric, "name": METRICS[score.metric], "value": round(score.value, 4)}],
    }
