"""Packs held-out text into sequences, in which every token of every document is a target exactly once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graft.core.corpus import read_corpus
from graft.core.storage import Json
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import Batch
from graft.trainer.evaluation.packing import Packed, Request, first_fit, pack_requests

# Tokenizing takes over 100 bytes of memory for each byte, so only this many characters are tokenized at once.
MAX_CHARACTERS = 250_000

Window = tuple[Sequence[int], Sequence[int]]  # tokens and their targets, or -1


@dataclass(frozen=True)
class TextFiles:
    """The documents of a corpus, which are read anew for each loop over them."""

    path: str
    field: str

    def __iter__(self) -> Iterator[str]:
        return read_corpus(self.path, self.field)


class TextScore(NamedTuple):
    """The loss and the size of each document."""

    nats: np.ndarray
    tokens: np.ndarray
    bytes: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable["TextScore"]) -> "TextScore":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def figures(self) -> Json:
        nats, tokens, size = float(self.nats.sum()), int(self.tokens.sum()), int(self.bytes.sum())
        return {
            "bits_per_byte": bits_per_byte(nats, size),
            "tokens_per_kilobyte": 1000 * tokens / size,
            "perplexity": math.exp(min(nats / max(1, tokens), 700)),
            "tokens": tokens,
            "bytes": size,
        }

    def difference(self, first: "TextScore") -> Json:
        """Compares two models document by document. The error is that of a ratio of sums, and needs two documents."""
        nats, count, size = self.nats - first.nats, len(self.nats), self.bytes.sum()
        residuals = nats - self.bytes * nats.sum() / size
        error = bits_per_byte(math.sqrt(count) * residuals.std(ddof=1), size) if count > 1 else None
        return {"bits_per_byte": bits_per_byte(nats.sum(), size), "standard_error": error}


@dataclass(frozen=True)
class PackedDocuments:
    """Text that is packed for a score of each document."""

    packed: Packed
    documents: np.ndarray  # the one that each request is a window of
    tokens: np.ndarray  # of each document
    bytes: np.ndarray

    def score(self, log_probs: np.ndarray) -> TextScore:
        return TextScore(-np.bincount(self.documents, log_probs, len(self.bytes)), self.tokens, self.bytes)


@dataclass(frozen=True)
class PackedText:
    """Text that is packed for the training loss."""

    sequences: Batch
    bytes: int


def bits_per_byte(nats: float, size: int) -> float:
    return float(nats / math.log(2) / size)


def first_bytes(documents: Iterable[str], limit: int) -> tuple[list[str], bool]:
    """Returns the start of a text, up to `limit` bytes and at least one character, and whether more follows."""
    taken: list[str] = []
    for document in documents:
        start = document[:limit].encode()[:limit].decode(errors="ignore") or ("" if taken else document[0])
        if start:
            taken.append(start)
        if len(start) < len(document):
            return taken, True
        limit = max(0, limit - len(start.encode()))
    return taken, False


def pack_documents(tokenizer: Tokenizer, documents: Iterable[str], length: int) -> Iterator[PackedDocuments]:
    """Tokenizes and packs a group of documents at a time, in windows of up to `length` tokens."""
    for group in _groups(documents):
        encoded, sizes = tokenizer.encode(group), np.array([len(document.encode()) for document in group])
        windows = [list(_windows(ids, tokenizer.start, length)) for ids in encoded]
        packed = pack_requests([window for each in windows for window in each], int(sizes.sum()), branches=False)
        owners = np.repeat(range(len(group)), [len(each) for each in windows])
        yield PackedDocuments(packed, owners, np.array([len(ids) for ids in encoded]), sizes)


def pack(tokenizer: Tokenizer, documents: Sequence[str], length: int) -> PackedText:
    """Packs documents into sequences of `length` tokens."""
    encoded = (ids for group in _groups(documents) for ids in tokenizer.encode(group))
    requests = (window for ids in encoded for window in _windows(ids, tokenizer.start, length))
    windows = [(each.inputs, [-1] * (len(each.context) - 1) + each.continuation) for each in requests]
    return PackedText(pack_windows(windows, length), sum(len(document.encode()) for document in documents))


def pack_windows(windows: Sequence[Window], length: int) -> Batch:
    rows = first_fit([len(tokens) for tokens, _ in windows], length)
    sequences = Batch(*(np.full((len(rows), length), fill, np.int32) for fill in (0, -1, length, 0)))
    for row, numbers in enumerate(rows):
        start = 0
        for tokens, targets in (windows[number] for number in numbers):
            for part, values in zip(sequences, (tokens, targets, start, range(len(tokens))), strict=True):
                part[row, start : start + len(tokens)] = values
            start += len(tokens)
    return sequences


def _groups(documents: Iterable[str]) -> Iterator[list[str]]:
    group, characters = [], 0
    for part in (part for document in documents for part in _parts(document)):
        group.append(part)
        characters += len(part)
        if characters >= MAX_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _parts(document: str) -> Iterator[str]:
    """Cuts a long document after a line, or else before a space. Each part then counts as a document."""
    start = 0
    while len(document) - start > MAX_CHARACTERS:
        span = start + MAX_CHARACTERS // 2, start + MAX_CHARACTERS
        stop = document.rfind("\n", *span) + 1 or max(0, document.rfind(" ", *span)) or span[1]
        yield document[start:stop]
        start = stop
    yield document[start:]


def _windows(ids: list[int], start_token: int, length: int) -> Iterator[Request]:
    """Cuts a document into windows that open with the start token. Later ones repeat an eighth, unscored."""
    scored = 0
    while scored < len(ids):
        repeated = min(scored, max(1, length // 8))
        yield Request([start_token, *ids[scored - repeated : scored]], ids[scored : scored - repeated + length])
        scored += length - repeated
