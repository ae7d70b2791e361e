"""Which parameter transformers loads a stored tensor into. One model is published under several sets of names.

The table is generated from transformers by tests/models/conversions_oracle.py, so a merge need not import it.
"""

import json
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from graft.core.storage import Json
from graft.models.config import ModelConfig

CONVERSIONS_FILE = Path(__file__).with_name("conversions.json")
# What lies above a decoder's own names, with or without a multimodal wrapper or a head.
_PREFIXES = ("model", "language_model", "text_model")
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert, in a name


class Form(StrEnum):
    """How a stored tensor relates to its parameter."""

    PLAIN = "plain"
    EXPERT = "expert"  # one matrix of one expert. The parameter fuses all experts, and often gate with up
    TRANSPOSED = "transposed"  # in its last two axes
    EITHER_WAY = "either_way"  # transposed or not, as its shape shows
    OTHER = "other"  # converted in a way that graft does not implement


class Loaded(NamedTuple):
    """Where a stored tensor goes."""

    parameter: str  # without prefixes, so that a text model and its multimodal twin agree
    form: Form = Form.PLAIN
    expert: int | None = None
    piece: int = 0  # of those that are joined: gate is 0 and up is 1
    num_pieces: int = 1


class Rule(NamedTuple):
    pattern: re.Pattern[str]  # with a group g0, g1... for each piece
    target: str | None  # replaces the match
    form: Form
    scope: str | None  # the module below which it applies


@dataclass(frozen=True)
class Conversions:
    """The rules of one model type."""

    prefix: str  # transformers' `base_model_prefix`
    rules: tuple[Rule, ...]  # renamings first
    other_modules: tuple[str, ...]  # of a multimodal model, beside its decoder and head

    def load(self, name: str) -> Loaded:
        """Applies every renaming in turn, and then the first conversion that matches."""
        for rule in self.rules:
            scope = self._scope_in(name, rule)
            match = None if scope is None else rule.pattern.search(name.removeprefix(scope))
            if not match:
                continue
            piece = next(group for group, text in match.groupdict().items() if text is not None)
            target = match[0] if rule.target is None else rule.target
            if r"\1" in target:
                target = target.replace(r"\1", match[rule.pattern.groupindex[piece] + 1])
            name = f"{scope}{match.string.replace(match[0], target, 1)}"
            if rule.form is not Form.PLAIN:
                numbers = NUMBER.findall(match[0]) if rule.target else []
                expert = int(numbers[-1]) if numbers and not NUMBER.search(target) else None
                return Loaded(self.without_prefix(name), rule.form, expert, int(piece[1:]), len(match.groupdict()))
        return Loaded(self.without_prefix(name))

    def without_prefix(self, name: str) -> str:
        first, dot, rest = name.partition(".")
        return self.without_prefix(rest) if dot and first in (*_PREFIXES, self.prefix) else name

    def _scope_in(self, name: str, rule: Rule) -> str | None:
        """Returns the start of the name that a rule does not see, or None if the name is outside its module."""
        if rule.scope is None:
            return ""
        scope = f"{rule.scope}." if rule.scope else ""
        return next((start for start in (f"{self.prefix}.{scope}", scope) if name.startswith(start)), None)


def conversions_of(config: ModelConfig) -> Conversions:
    return _conversions(config.model_type, config.text.model_type)


@cache
def _conversions(model_type: str | None, decoder_type: str | None) -> Conversions:
    types = _table()["model_types"]
    entry = types.get(model_type, {})
    rules = [_rule(number) for number in entry.get("rules", ())]
    if decoder_type not in (model_type, entry.get("decoder_type")):  # LLaVA and its like wrap any decoder
        own = map(_rule, types.get(decoder_type, {}).get("rules", ()))
        rules += [rule._replace(scope=None) for rule in own if "^" not in rule.pattern.pattern]
    rules.sort(key=lambda rule: rule.form is not Form.PLAIN)
    return Conversions(entry.get("prefix", "model"), tuple(rules), tuple(entry.get("other_modules", ())))


def _rule(number: int) -> Rule:
    pattern, target, form, scope = _table()["rules"][number]
    return Rule(re.compile(pattern), target, Form(form), scope)


@cache
def _table() -> Json:
    return json.loads(CONVERSIONS_FILE.read_bytes())
