"""Files of tokens, which are written once and read back by range. docs/formats.md gives the format."""

import json
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash
from upath import UPath

from graft.core.errors import JobError
from graft.core.storage import read_into, write_json, write_whole
from graft.models.tokenizer.reader import Tokenizer

TOKEN = np.dtype("<u4")
DOCUMENT_START = 1 << 31  # set on a document's first token, so that one read gives a sequence's tokens and boundaries
NO_LOSS = 1 << 30  # set on a token that is not to be predicted: a prompt's, or padding
PART_TOKENS = 8 << 20
CHECKED_TOKENS = 1023  # so many are followed by their checksum, so that one range read gives both
INDEX = "index.json"
_IMPLAUSIBLE_ZEROS = 32  # no text gives so many of token 0 in a row


class DamagedCache(JobError):
    """Tokens are not what was written. Their index is emptied, so that they are made again."""


@dataclass(frozen=True)
class TokenPart:
    """One file of tokens. Those of version 1 have no checksums."""

    name: str  # its path in the cache
    group: str  # the path of the folder whose index lists it
    has_checksums: bool = True


@dataclass(frozen=True)
class TokenizedSource:
    """A source's documents as one array of tokens, or the first rounds of it.

    The parts, end to end, hold the tokens in the order in which they were made. Spans put them in the source's order.
    """

    path: str
    folder: UPath
    parts: tuple[TokenPart, ...]
    offsets: tuple[int, ...]  # where each part starts, and then the end
    span_starts: tuple[int, ...]  # in the parts
    span_offsets: tuple[int, ...]  # where each span starts in the source, and then the end
    round_ends: tuple[int, ...] = ()  # in the source, but for its last round
    is_whole: bool = True
    counts: Mapping[str, int] = field(default_factory=dict)  # of the records read, and of those left out by reason

    @property
    def tokens(self) -> int:
        return self.span_offsets[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns tokens as stored, with their marks. After the last token comes the first."""
        start, size = start % self.tokens, min(count, self.tokens)
        ranges = (range(start, min(start + size, self.tokens)), range(start + size - self.tokens))
        pieces = [
            self._read_part(part, within)
            for wanted in ranges
            for span, inside in _cut(wanted, self.span_offsets)
            for part, within in _cut(_moved(inside, self.span_starts[span]), self.offsets)
        ]
        return np.resize(np.concatenate(pieces), count)

    def _read_part(self, number: int, wanted: range) -> np.ndarray:
        part, size = self.parts[number], self.offsets[number + 1] - self.offsets[number]
        path = self.folder / part.name
        if part.has_checksums:
            first, skip = divmod(wanted.start, CHECKED_TOKENS)
            stop = min(size, -(-wanted.stop // CHECKED_TOKENS) * CHECKED_TOKENS)
            words = _read_words(path, first * (CHECKED_TOKENS + 1), stored_words(stop))
            runs = [words[at : at + CHECKED_TOKENS + 1] for at in range(0, len(words), CHECKED_TOKENS + 1)]
            if all(_checksum(run[:-1], part.name, n) == run[-1] for n, run in enumerate(runs, first)):
                return np.concatenate([run[:-1] for run in runs])[skip : skip + len(wanted)]
        else:
            words = _read_words(path, wanted.start, wanted.stop)
            if bytes(_IMPLAUSIBLE_ZEROS * TOKEN.itemsize) not in words.tobytes():
                return words
        write_json(self.folder / part.group / INDEX, {"parts": []})
        raise DamagedCache(f"{path} is damaged.", "Run the same command again, which tokenizes that text again.")


def write_part(cache: UPath, name: str, tokens: np.ndarray) -> None:
    runs = (tokens[at : at + CHECKED_TOKENS] for at in range(0, len(tokens), CHECKED_TOKENS))
    stored = (run.tobytes() + _checksum(run, name, n).to_bytes(4, "little") for n, run in enumerate(runs))
    write_whole(cache / name, b"".join(stored))


def part_name(number: int) -> str:
    return f"{number:05}.tokens"


def stored_words(tokens: int) -> int:
    """Counts tokens together with their checksums."""
    return tokens + -(-tokens // CHECKED_TOKENS)


def cache_key(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def tokenizer_key(tokenizer: Tokenizer) -> str:
    return cache_key(tokenizer.backend.to_str(), tokenizer.start, tokenizer.eos, tokenizer.adds_bos)


def _cut(wanted: range, offsets: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Yields the number of each piece that a range touches, with the range inside that piece."""
    at = wanted.start
    while at < wanted.stop:
        number = bisect_right(offsets, at) - 1
        stop = min(wanted.stop, offsets[number + 1])
        yield number, _moved(range(at, stop), -offsets[number])
        at = stop


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _checksum(tokens: np.ndarray, part: str, number: int) -> int:
    """Returns the CRC-32 of the tokens and of their place, so that tokens in the wrong place fail too."""
    return zlib.crc32(tokens.data, zlib.crc32(f"{part} {number}".encode()))


def _read_words(path: UPath, start: int, stop: int) -> np.ndarray:
    words = np.empty(stop - start, TOKEN)
    read_into(path, start * TOKEN.itemsize, words.data.cast("B"))
    return words
