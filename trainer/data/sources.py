"""A source of training data: its settings, and how one of its records becomes a document."""

import glob
import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from graft.core.config import Config, TextRef
from graft.core.corpus import composed, field_of, text_of
from graft.core.corpus_files import kind_of
from graft.core.corpus_formats import FIX_RECORD, READERS, Record
from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.tokenizer.conversations import Conversation
from graft.trainer.data.chat_records import CHAT_FIELDS, chat_record, read_conversation
from graft.trainer.data.tokens import NO_LOSS

Document = str | list[int] | Conversation


class DataSource(Config):
    guessed_keys: ClassVar[Mapping[str, str]] = {"type": "format", "field": "text_field", "column": "text_field"}

    path: TextRef  # a file, a glob or a folder
    weight: Annotated[float, Field(ge=1e-12, le=1e15)] = 1.0  # a share of the tokens
    format: Literal["text", "lines", "tokens", "chat"] = "text"
    text_field: str = "text"
    special_tokens: bool | None = None  # None is False, unless the text is plainly rendered chat
    min_document_tokens: Annotated[int, Field(ge=0, le=10**8)] = 0  # shorter documents are left out
    on_bad_record: Literal["error", "skip"] = "error"
    max_bad_share: Annotated[float, Field(gt=0, lt=1)] = 0.05

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.special_tokens and self.format in ("tokens", "chat"):
            raise ValueError(f"Remove `special_tokens`, which is for text and not for `format: {self.format}`")
        return self

    @property
    def reading(self) -> Json:
        """The settings that decide the tokens, without those that have their defaults."""
        settings = self.model_dump(include={"format", "text_field", "min_document_tokens"}, exclude_defaults=True)
        return settings | ({"special_tokens": True} if self.special_tokens else {})

    @property
    def fields(self) -> Sequence[str]:
        """The fields of a record that are read."""
        named = [] if self.text_field == "text" else [self.text_field]
        if self.format == "chat":
            return [*named, "tools"] if named else CHAT_FIELDS
        return [*(named or ["input_ids"]), "labels", "attention_mask"] if self.format == "tokens" else [self.text_field]

    def document(self, record: Record) -> Document | None:
        """Returns a record's document, or None if it is null or empty."""
        if self.format == "chat":
            return read_conversation(record, None if self.text_field == "text" else self.text_field)
        if self.format != "tokens":
            return composed(text_of(record, self.text_field)) or None
        return _token_ids(record, self.fields[0]) or None


def _token_ids(record: Record, field: str) -> list[int]:
    """Reads ids as transformers does: `attention_mask` leaves out padding, and a label of -100 is not predicted."""
    ids = field_of(record, field) or []
    if ids and not (isinstance(ids, list) and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < NO_LOSS):
        raise InputError(f"{record.where}: `{field}` is {ids!r:.40}, not a list of token ids.", FIX_RECORD)
    assert isinstance(record.fields, dict)
    labels, mask = (record.fields.get(key) or ids for key in ("labels", "attention_mask"))
    if labels is ids and mask is ids:
        return ids
    if not all(isinstance(each, list) and len(each) == len(ids) for each in (labels, mask)):
        raise InputError(f"{record.where}: `labels` and `attention_mask` must be as long as `{field}`.", FIX_RECORD)
    kept = zip(ids, labels, [1] * len(ids) if mask is ids else mask, strict=True)
    return [token | NO_LOSS if label == -100 else token for token, label, is_text in kept if is_text]


def content_of(document: Document) -> bytes:
    """Returns all that training reads of a document."""
    return (document if isinstance(document, str) else json.dumps(document, default=str)).encode()


def plain_text(document: Document) -> str:
    """Returns the text by which a document is recognized as a duplicate, or as a held-out one."""
    if isinstance(document, Conversation):
        return "\n\n".join(message["content"] for message in document.messages if message["content"]).strip()
    return str(document).strip()


def as_record(document: Document) -> Json:
    """Returns a record that a source of the document's format reads back by default."""
    if isinstance(document, Conversation):
        return chat_record(document)
    return {"text": document} if isinstance(document, str) else {"input_ids": [token % NO_LOSS for token in document]}


def short_names(paths: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Names sources for the metrics: by the last part of the path that is no pattern, without its extension."""
    names: list[str] = []
    for path in paths:
        parts = [
            part for part in re.split(r"[/\\]", path.partition("?")[0] if "://" in path else path) if part.strip(".")
        ]
        name = next((part for part in reversed(parts) if not glob.has_magic(part)), "data")
        kind, is_compressed = kind_of(name)
        if kind in READERS:
            name = name.rsplit(".", 1 + is_compressed)[0] or name
        candidates = (name if number == 1 else f"{name}-{number}" for number in range(1, len(paths) + len(taken) + 2))
        names.append(next(each for each in candidates if each not in (*names, *taken)))
    return names
