"""Reads a corpus once, in bounded memory, and keeps what an expansion needs: its words' counts, and some passages."""

import heapq
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.tokenizer.learn.base import BpeTokenizer, NewToken
from graft.tokenizer.learn.pairs import EMPTY
from graft.tokenizer.learn.sampling import sample_documents, whole_documents

MAX_WORD_CHARACTERS = 30_000_000  # in the distinct words; learning takes about 100 bytes for each
MAX_PASSAGE_CHARACTERS = 4_000_000
_BATCH_CHARACTERS = 500_000

WordCounts = dict[str, float]  # by word, as a token string


@dataclass(frozen=True)
class CorpusFiles:
    """The files of one part of a corpus."""

    files: list[UPath]
    text_field: str
    weight: float | None = None  # its share of the text, or None to count by its size

    def __str__(self) -> str:
        return str(self.files[0]) + (f" and {len(self.files) - 1} more" if self.files[1:] else "")

    def documents(self, fraction: float = 1.0, seed: int = 0) -> Iterator[str]:
        if fraction == 1:
            return whole_documents(self.files, self.text_field)
        return sample_documents(self.files, self.text_field, fraction, seed)


@dataclass(frozen=True)
class CorpusCounts:
    """What is kept of a corpus after it is read."""

    words: WordCounts
    size: float  # in bytes, weighted as the words are
    passages: list[str]  # in random order, so that the first few are a sample too


def passages(documents: Iterable[str], longest: int = 65536) -> Iterator[str]:
    """Cuts long documents, at a space if there is one: a tokenizer takes a hundred times its input's size in memory."""
    passage = re.compile(rf".{{1,{longest}}}(?=\s|\Z)|.{{{longest}}}", re.DOTALL)
    return (match[0] for document in documents for match in passage.finditer(document))


def count_corpus(
    base: BpeTokenizer, sources: Sequence[CorpusFiles], fraction: float = 1.0, seed: int = 0
) -> CorpusCounts:
    """Counts the words of a corpus, and draws passages from it.

    Sources are scaled down to their weights, never up, so that a count of two always means two occurrences.
    """
    random, share = Random(seed), max(1, len(sources))
    counters = [_WordCounter(MAX_WORD_CHARACTERS // share, random) for _ in sources]
    for source, counter in zip(sources, counters, strict=True):
        for passage in passages(source.documents(fraction, seed)):
            counter.add(passage, base.words(passage))
        if not counter.size:
            raise InputError(f"A sample of {fraction:g} of {source} holds no text.", "Take a larger sample.")
        if counter.threshold > 1:
            warn(f"{source} has more distinct words than fit in memory, so the rare ones are sampled.")
    per_byte = [
        (source.weight or counter.size) / counter.size for source, counter in zip(sources, counters, strict=True)
    ]
    scaled = [(counter, rate / max(per_byte)) for counter, rate in zip(counters, per_byte, strict=True)]
    words: WordCounts = {}
    for counter, scale in scaled:
        for word, count in counter.words.items():
            words[word] = words.get(word, 0) + count * scale
    complete = min((counter.first_dropped / scale for counter, scale in scaled), default=0)
    drawn = sorted((-key / scale, passage) for counter, scale in scaled for key, passage in counter.passages)
    size = sum(counter.size * scale for counter, scale in scaled)
    return CorpusCounts(words, size, [passage for key, passage in drawn if key < complete])


class _WordCounter:
    def __init__(self, limit: int, random: Random) -> None:
        self.limit, self.random = limit, random
        self.words: Counter[str] = Counter()
        self.size, self.next_check, self.threshold = 0, limit, 1
        self.passages: list[tuple[float, str]] = []  # a heap of those with the lowest random keys, negated
        self.passage_characters, self.first_dropped = 0, 1.0

    def add(self, text: str, words: list[str]) -> None:
        self.words.update(words)
        self.size += len(text.encode())
        if self.size > self.next_check:
            self._thin()
        for passage in passages([text], 4000):
            if (key := self.random.random()) < self.first_dropped:
                heapq.heappush(self.passages, (-key, passage))
                self.passage_characters += len(passage)
        while self.passage_characters > MAX_PASSAGE_CHARACTERS:
            key, passage = heapq.heappop(self.passages)
            self.first_dropped, self.passage_characters = -key, self.passage_characters - len(passage)

    def _thin(self) -> None:
        """Frees memory: a rare word is dropped or raised to the threshold, at odds that keep its expected count."""
        threshold = max(2, self.threshold)
        while (held := sum(map(len, self.words))) > 0.9 * self.limit:
            kept = ((word, count) for word, count in self.words.items() if count > threshold * self.random.random())
            self.words = Counter({word: max(count, threshold) for word, count in kept})
            self.threshold, threshold = threshold, 2 * threshold
        self.next_check = self.size + self.limit - held


def encode_words(base: BpeTokenizer, tokens: list[NewToken], words: WordCounts) -> tuple[np.ndarray, np.ndarray]:
    """The ids of every distinct word with EMPTY after each, and for each position its word's count."""
    bpe, distinct, flat = base.bpe_model(tokens), list(words), array("i")
    batches = np.cumsum(np.fromiter(map(len, distinct), np.int64)) // _BATCH_CHARACTERS
    starts = np.flatnonzero(np.diff(batches, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], None], strict=False):
        for encoding in bpe.encode_batch_fast(distinct[start:stop]):
            flat.extend([*encoding.ids, EMPTY])
    symbols = np.array(flat, np.int32)
    lengths = np.diff(np.flatnonzero(symbols == EMPTY), prepend=-1)
    return symbols, np.repeat(np.fromiter(words.values(), np.float64), lengths)


def count_uses(base: BpeTokenizer, tokens: list[NewToken], words: WordCounts) -> np.ndarray:
    """How often the words use each id, once the base has gained `tokens`."""
    symbols, weights = encode_words(base, tokens, words)
    return np.bincount(symbols + 1, weights, base.first_new_id + len(tokens) + 1)[1:].astype(np.float64)
