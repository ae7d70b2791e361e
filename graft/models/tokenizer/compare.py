"""Compares models' tokenizers: what their ids mean, where they stop, and how they frame a chat."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import xxhash

from graft.core.errors import InputError
from graft.core.storage import is_file
from graft.models.folder import Model
from graft.models.small_files import read_small_file
from graft.models.tokenizer.roles import MAX_TOKEN_ID, added_tokens, role_tokens, stop_ids, tokenizer_settings

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

Tokens = list[str | None]  # by id


@dataclass
class TokenizerGroup:
    """Models whose tokenizers behave alike."""

    tokens: Tokens = field(repr=False)
    roles: dict[str, str]  # the text of bos, eos and pad
    stops: list[str]  # the tokens at which generation ends, eos first
    chat_template: Any
    members: list[int] = field(default_factory=list, compare=False)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens) if token is not None}

    def token(self, index: object) -> str | None:
        return self.tokens[index] if isinstance(index, int) and 0 <= index < len(self.tokens) else None


def group_tokenizers(models: Sequence[Model | None]) -> list[TokenizerGroup]:
    """Leaves out models with no tokenizer. Files with the same hash are parsed once."""
    groups: list[TokenizerGroup] = []
    parsed: dict[bytes, Tokens] = {}
    for index, model in enumerate(models):
        if model and (name := next((name for name in _VOCABULARY_FILES if is_file(model.file(name))), None)):
            digest = xxhash.xxh3_128_digest(stored_bytes(model, name))
            try:
                if digest not in parsed:
                    parsed[digest] = _read_tokens(model, name)
                group = _describe(model, parsed[digest])
            except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
                cause = f"The tokenizer files of {model.name} are damaged: {error!r}."
                raise InputError(cause, "Download or copy them again.") from None
            if group not in groups:
                groups.append(group)
            groups[groups.index(group)].members.append(index)
    return groups


def clashing_ids(groups: Sequence[TokenizerGroup]) -> dict[int, dict[str, list[int]]]:
    """The ids that mean more than one token, and for each meaning the models that hold it."""
    distinct = {id(group.tokens): group.tokens for group in groups}.values()
    clashes: dict[int, dict[str, list[int]]] = {}
    for index, meanings in enumerate(zip_longest(*distinct) if len(distinct) > 1 else ()):
        if len(set(meanings) - {None}) > 1:
            clashes[index] = {}
            for group in groups:
                if (token := group.token(index)) is not None:
                    clashes[index].setdefault(token, []).extend(group.members)
    return clashes


def stored_bytes(model: Model, name: str) -> bytes:
    return read_small_file(model.file(name))


def _read_tokens(model: Model, name: str) -> Tokens:
    if name == "tokenizer.model":
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(model_proto=stored_bytes(model, name))
        return _with_ids([], {i: pieces.id_to_piece(i) for i in range(len(pieces))})
    data = model.json(name)
    vocabulary, added = (data["model"]["vocab"], data.get("added_tokens")) if name == "tokenizer.json" else (data, None)
    if isinstance(vocabulary, list):  # Unigram: pieces and scores
        by_id = {i: piece for i, (piece, _) in enumerate(vocabulary)}
    else:
        by_id = {i: token for token, i in vocabulary.items()}
    return _with_ids([], by_id | {token["id"]: token["content"] for token in added or ()})


def _with_ids(tokens: Tokens, by_id: dict[int, str]) -> Tokens:
    if not by_id:
        return tokens
    if not 0 <= min(by_id) <= max(by_id) < MAX_TOKEN_ID:
        raise ValueError(f"a token id is not between 0 and {MAX_TOKEN_ID}")
    tokens = tokens + [None] * (max(by_id) + 1 - len(tokens))
    for index, token in by_id.items():
        tokens[index] = sys.intern(token)  # 90 donors share one copy of each string
    return tokens


def _describe(model: Model, tokens: Tokens) -> TokenizerGroup:
    added = {i: token["content"] for i, token in added_tokens(model).items()}
    tokens = _with_ids(tokens, {i: token for i, token in added.items() if i >= len(tokens) or tokens[i] is None})
    group = TokenizerGroup(tokens, {}, [], _chat_template(model))
    group.roles = role_tokens(model, group.token)
    group.stops = list(dict.fromkeys(filter(None, [group.roles.get("eos"), *map(group.token, stop_ids(model))])))
    return group


def _chat_template(model: Model) -> Any:
    """Jinja text, a list of named templates, or None."""
    if is_file(model.file("chat_template.jinja")):
        return stored_bytes(model, "chat_template.jinja").decode()
    return tokenizer_settings(model).get("chat_template") or model.json("chat_template.json").get("chat_template")
