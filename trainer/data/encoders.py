"""Turns a source's documents into the tokens that the cache stores. There is an encoder for each format."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from graft.core.corpus_formats import FIX_RECORD
from graft.core.errors import InputError
from graft.models.tokenizer.conversations import ChatFormat, Rendered
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data.encoding import batches, encode
from graft.trainer.data.sources import DataSource
from graft.trainer.data.tokens import DOCUMENT_START, NO_LOSS, TOKEN

PACKED_EXAMPLES = 4096  # that are packed together, at most

Encoded = tuple[int, np.ndarray, Counter[str]]  # a block's number, some of its tokens, and what happened to documents


@dataclass(frozen=True)
class Encoder(ABC):
    source: DataSource
    tokenizer: Tokenizer

    @property
    def key(self) -> list[Any]:
        """What decides the tokens, beside the tokenizer and the source's settings."""
        return []

    def prepare(self, document: Any, where: str) -> Any:
        """Checks a document while its place is known, and returns what `encode` takes."""
        return document

    @abstractmethod
    def encode(self, documents: Iterable[tuple[int, Any]]) -> Iterator[Encoded]:
        """Encodes documents, each of which comes with its block's number."""

    def _unless_short(self, block: int, tokens: np.ndarray) -> Encoded:
        if len(tokens) < self.source.min_document_tokens:
            return block, tokens[:0], Counter(short=1)
        tokens[:1] |= DOCUMENT_START
        return block, tokens, Counter()


class TextEncoder(Encoder):
    def prepare(self, document: str, where: str) -> str:
        """Rendered text may spell the BOS and the EOS that every document gets."""
        if not self.source.special_tokens:
            return document
        start, eos = (self.tokenizer.decode([token]) for token in (self.tokenizer.start, self.tokenizer.eos))
        text = document.removeprefix(start if self.tokenizer.adds_bos else "")
        return text.rstrip().removesuffix(eos) if text.rstrip().endswith(eos) else text

    def encode(self, documents: Iterable[tuple[int, str]]) -> Iterator[Encoded]:
        blocks: deque[int] = deque()

        def texts() -> Iterator[str]:
            for block, text in documents:
                blocks.append(block)
                yield text

        pieces: list[np.ndarray] = []
        tokenizer = self.tokenizer.with_special_tokens() if self.source.special_tokens else self.tokenizer
        with closing(encode(texts(), tokenizer)) as encoded:
            for piece in encoded:
                if pieces and len(piece) and piece[0] >= DOCUMENT_START:
                    yield self._unless_short(blocks.popleft(), np.concatenate(pieces))
                    pieces = []
                pieces.append(piece)
        if pieces:
            yield self._unless_short(blocks.popleft(), np.concatenate(pieces))


@dataclass(frozen=True)
class TokenEncoder(Encoder):
    """Takes token ids as they are, and adds none."""

    vocabulary: int

    def prepare(self, document: list[int], where: str) -> list[int]:
        if (highest := max(token % NO_LOSS for token in document)) >= self.vocabulary:
            cause = f"{where} has the token id {highest}, and the model has {self.vocabulary:,} tokens."
            raise InputError(cause, "Tokenize the data with this model's tokenizer, or train on its text.")
        return document

    def encode(self, documents: Iterable[tuple[int, list[int]]]) -> Iterator[Encoded]:
        return (self._unless_short(block, np.array(ids, TOKEN)) for block, ids in documents)


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    """Packs whole conversations into padded sequences, so that no answer is cut from its question."""

    chat: ChatFormat
    sequence_length: int

    @property
    def key(self) -> list[Any]:
        return [self.chat.template.text, sorted(self.chat.template.special_tokens.items()), self.sequence_length]

    def prepare(self, document: Any, where: str) -> list[Rendered]:
        try:
            return self.chat.render(document)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"The chat template refuses {where}: {error}.", FIX_RECORD) from None

    def encode(self, documents: Iterable[tuple[int, list[Rendered]]]) -> Iterator[Encoded]:
        for block, of_block in groupby(documents, itemgetter(0)):
            examples, counts = [], Counter[str]()
            for example in self.examples((rendered for _, each in of_block for rendered in each), counts):
                examples.append(example)
                if len(examples) == PACKED_EXAMPLES:
                    yield block, *self._packed(examples, Counter())
                    examples = []
            yield block, *self._packed(examples, counts)

    def examples(self, rendered: Iterable[Rendered], counts: Counter[str]) -> Iterator[np.ndarray]:
        """Yields the marked tokens of each example that has an answer within a sequence's length."""
        for batch in batches(rendered, lambda each: len(each.text)):
            for ids, is_answer in self.chat.encode(batch):
                if len(ids) < self.source.min_document_tokens:
                    counts["short"] += 1
                elif not is_answer[1 : self.sequence_length].any():
                    counts["without_answer"] += 1
                else:
                    counts["truncated"] += bool(is_answer[self.sequence_length :].any())
                    tokens = np.where(is_answer, ids, ids | NO_LOSS)[: self.sequence_length].astype(TOKEN)
                    tokens[0] |= DOCUMENT_START
                    yield tokens

    def _packed(self, examples: list[np.ndarray], counts: Counter[str]) -> tuple[np.ndarray, Counter[str]]:
        """Best fit, by decreasing length."""
        length, sequences = self.sequence_length, list[list[np.ndarray]]()
        rooms: list[tuple[int, int]] = []  # the free tokens of each sequence with its number, ascending
        for example in sorted(examples, key=len, reverse=True):
            fitting = bisect_left(rooms, (len(example), 0))
            room, number = rooms.pop(fitting) if fitting < len(rooms) else (length, len(sequences))
            if number == len(sequences):
                sequences.append([])
            sequences[number].append(example)
            insort(rooms, (room - len(example), number))
        packed = np.full((len(sequences), length), self.tokenizer.eos | NO_LOSS, TOKEN)
        for row, parts in zip(packed, sequences, strict=True):
            used = sum(map(len, parts))
            row[:used] = np.concatenate(parts)
            row[used : used + 1] |= DOCUMENT_START
        return packed.ravel(), counts + Counter(padding=packed.size - sum(map(len, examples)))


def encoder_for(source: DataSource, tokenizer: Tokenizer, chat: ChatFormat | None, sequence_length: int) -> Encoder:
    if source.format == "chat":
        assert chat
        return ChatEncoder(source, tokenizer, chat, sequence_length)
    return (
        TokenEncoder(source, tokenizer, tokenizer.size) if source.format == "tokens" else TextEncoder(source, tokenizer)
    )
