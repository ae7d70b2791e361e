"""Tokenizes documents on all cores and in bounded memory.

A tokenizer needs hundreds of bytes for each character of a text and gives it one core, so long documents go in pieces.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from graft.core.hosts import usable_cores
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data.prefetch import prefetch
from graft.trainer.data.tokens import DOCUMENT_START, TOKEN

PIECE_CHARACTERS = 25_000  # the cache counts pieces to resume, so where they are cut is part of its format
CONTEXT_CHARACTERS = 256
BATCH_CHARACTERS_PER_CORE = 200_000
_WORD_END = re.compile(r"(?<=\S)\s")

T = TypeVar("T")


class Piece(NamedTuple):
    text: str
    context_tokens: int | None  # how many of its tokens belong to the piece before; None for a document's first
    last: bool


def cut(document: str, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Cuts a document into pieces. Each repeats the end of the one before, so it is not tokenized as a text's start."""
    start, context_tokens = 0, None
    for near in range(PIECE_CHARACTERS, len(document) - CONTEXT_CHARACTERS, PIECE_CHARACTERS):
        if found := _token_boundary(document, near, tokenizer):
            end, tokens = found
            yield Piece(document[start:end], context_tokens, last=False)
            start, context_tokens = end - CONTEXT_CHARACTERS, tokens
    yield Piece(document[start:], context_tokens, last=True)


def _token_boundary(document: str, near: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place where the text after leaves the tokens before as they are, and the token count of its context."""
    stop = near + CONTEXT_CHARACTERS
    word_ends = [match.start() for match in islice(_WORD_END.finditer(document, near, stop), 8)]
    for at in [*word_ends, *range(near, stop)]:
        start = at - CONTEXT_CHARACTERS
        before, across = tokenizer.encode([document[start:at], document[start : at + CONTEXT_CHARACTERS]])
        if across[: len(before)] == before:
            return at, len(before)
    return None


def encode(documents: Iterable[str], tokenizer: Tokenizer, skip: int = 0) -> Generator[np.ndarray, None, None]:
    """The tokens of each piece after the first `skip`. Reading, tokenizing and the caller's work overlap."""
    read = prefetch(batches(documents, len), 1)
    # Cutting and tokenizing share a thread, because a tokenizer cannot be set up while another thread uses it.
    pieces = islice((piece for batch in read for document in batch for piece in cut(document, tokenizer)), skip, None)
    grouped = batches(pieces, lambda piece: len(piece.text))
    done = prefetch(((batch, tokenizer.documents([piece.text for piece in batch])) for batch in grouped), 1)
    with closing(read), closing(done):
        for batch, encoded in done:
            for piece, ids in zip(batch, encoded, strict=True):
                tokens = np.array(ids if piece.last else ids[:-1], TOKEN)
                if piece.context_tokens is None:
                    tokens[:1] |= DOCUMENT_START
                    yield tokens
                else:
                    yield tokens[int(tokenizer.adds_bos) + piece.context_tokens :]


def batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    limit = BATCH_CHARACTERS_PER_CORE * usable_cores()
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += characters(item) + 20  # even a one-letter document takes room
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
