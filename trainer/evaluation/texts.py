"""Packs held-out text into sequences, in which every token of every document is a target exactly once."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from graft.core.storage import Json
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import Batch

Window = tuple[list[int], list[int]]  # tokens and their targets


@dataclass(frozen=True)
class Score:
    nats: float = 0
    tokens: int = 0
    bytes: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(self.nats + other.nats, self.tokens + other.tokens, self.bytes + other.bytes)

    def figures(self) -> Json:
        return {
            "bits_per_byte": self.nats / math.log(2) / self.bytes,
            "tokens_per_kilobyte": 1000 * self.tokens / self.bytes,
            "perplexity": math.exp(min(self.nats / self.tokens, 700)),
            "tokens": self.tokens,
            "bytes": self.bytes,
        }


@dataclass(frozen=True)
class PackedText:
    sequences: Batch
    bytes: int

    def score(self, nats: float) -> Score:
        return Score(nats, int((self.sequences.targets >= 0).sum()), self.bytes)


def group_documents(documents: Iterable[str], size: int) -> Iterator[list[str]]:
    """Groups whole documents. Each group but the last has at least `size` bytes."""
    group, used = [], 0
    for document in documents:
        group.append(document)
        used += len(document.encode())
        if used >= size:
            yield group
            group, used = [], 0
    if group:
        yield group


def pack(tokenizer: Tokenizer, documents: list[str], length: int, shrink: bool = False) -> PackedText:
    """Packs documents, first fit by decreasing length. With `shrink`, sequences are as short as they can be."""
    windows = [window for ids in tokenizer.encode(documents) for window in _windows(ids, tokenizer.start, length)]
    windows.sort(key=lambda window: -len(window[0]))
    if shrink and windows:
        length = min(length, math.ceil(len(windows[0][0]) / 128) * 128)
    free = np.full(len(windows), length)
    places = []
    for tokens, _ in windows:
        sequence = int(np.argmax(free >= len(tokens)))
        places.append((sequence, length - free[sequence]))
        free[sequence] -= len(tokens)

    shape = (int((free < length).sum()), length)
    sequences = Batch(*(np.full(shape, fill, np.int32) for fill in (0, -1, length, 0)))
    for (sequence, start), (tokens, targets) in zip(places, windows, strict=True):
        for part, values in zip(sequences, (tokens, targets, start, range(len(tokens))), strict=True):
            part[sequence, start : start + len(tokens)] = values
    return PackedText(sequences, sum(len(document.encode()) for document in documents))


def _windows(ids: list[int], start_token: int, length: int) -> Iterator[Window]:
    """Cuts a document into windows that open with the start token. Later ones repeat an eighth, unscored."""
    scored = 0
    while scored < len(ids):
        repeated = min(scored, max(1, length // 8))
        text = ids[scored - repeated : scored - repeated + length]
        yield [start_token, *text[:-1]], [-1] * repeated + text[repeated:]
        scored += len(text) - repeated
