"""Cuts a source's files into blocks, and orders them so that every prefix is an even sample of the source.

A run tokenizes only a prefix of that order, so a larger budget only appends to it. The order depends on nothing but the
files' sizes and kinds. It is part of the stored formats, like the numbers here: to change one needs a new version.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import IO, Any

import numpy as np

from graft.core.corpus import format_of, open_stream
from graft.core.corpus_files import CorpusFile, kind_of
from graft.core.corpus_formats import (
    BLOCK_BYTES,
    READERS,
    Record,
    has_separate_lines,
    read_json,
    read_json_lines,
    read_parquet,
    read_plain_text,
    read_text_lines,
)
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.trainer.data.sources import DataSource, Document, content_of

# Sizes are nominal: those of a compressed file's text cannot be known without reading it.
COMPRESSION_RATIO, PARQUET_RATIO = 8, 4
FILE_BYTES = 4 << 10  # what it costs to open a file
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES, BLOCKS_PER_FILE = 32 << 10, 1 << 20, 256
CHAT_BLOCK_BYTES = 256 << 10  # a block's conversations are packed together, which takes many of them
MAX_BLOCKS = 1 << 20
WHOLE_BYTES = 2 << 20  # a source up to this size is read whole, in the order of its files
SCANNED_BYTES = 128 << 20  # in a source up to this size, even files that cannot seek are drawn from evenly
FIRST_ROUND_BYTES, FIRST_ROUND_BLOCKS, ROUND_GROWTH = 1 << 20, 32, 8
MAX_FIRST_ROUND_BYTES = 40 << 20  # a text file is one block, however large
_GOLDEN_RATIO = 0x9E3779B9  # of 2^32. Its multiples are spread evenly, however many are taken
_COUNTED_BYTES = 1 << 30  # an error further into a file names its byte, since counting the lines would take too long

Entry = Document | InputError | None  # what a record turned out to be


@dataclass(frozen=True)
class FileBlocks:
    """Some blocks of one file."""

    file: CorpusFile
    first: int  # the number of the file's first block
    count: int
    block_bytes: int
    numbers: Sequence[int]  # in the source, ascending


class Blocks:
    """A source's blocks, numbered through its files.

    The order is cut into rounds, each an eighth of all before it. A run reads whole rounds, and shuffles within each.
    """

    def __init__(self, files: Sequence[CorpusFile], source: DataSource) -> None:
        self.files = files
        kinds = [kind_of(file.path) for file in files]
        sizes = np.array([file.size for file in files], np.int64)
        is_compressed = np.array([is_compressed for _, is_compressed in kinds])
        is_parquet = np.array([kind == "parquet" for kind, _ in kinds])
        sizes *= np.where(is_parquet, PARQUET_RATIO, np.where(is_compressed, COMPRESSION_RATIO, 1))
        least = max(CHAT_BLOCK_BYTES if source.format == "chat" else MIN_BLOCK_BYTES, int(sizes.sum()) // MAX_BLOCKS)
        self.block_bytes = np.maximum(least, np.minimum(sizes // BLOCKS_PER_FILE, MAX_BLOCK_BYTES))
        readers = [READERS[kind] for kind, _ in kinds]
        is_one_document = np.array([read is read_plain_text and source.format != "lines" for read in readers])
        self.counts = np.where(is_one_document, 1, np.maximum(1, -(-sizes // self.block_bytes)))
        self.firsts = np.cumsum(self.counts) - self.counts
        self.file_of = np.repeat(np.arange(len(files), dtype=np.int32), self.counts)
        self.can_seek = np.array([read in (read_json, read_plain_text) for read in readers]) & ~is_compressed
        self.bytes = np.maximum(FILE_BYTES, sizes // self.counts)[self.file_of]
        self.is_read_from_start = is_compressed & (self.counts > 4) & (sizes.sum() > SCANNED_BYTES)
        if self.bytes.sum() <= WHOLE_BYTES:
            self.order, self.rounds = np.arange(len(self.file_of)), [len(self.file_of)]
            return
        starts = np.where(is_parquet, max(1, FIRST_ROUND_BLOCKS // len(files)), 1)
        times = self._even_times(np.where(self.can_seek | (sizes.sum() <= SCANNED_BYTES), self.counts, starts))
        # A compressed file's last block holds all that is past its nominal size, which may be most of it.
        times[(self.firsts + self.counts - 1)[is_compressed & (self.counts > 1)]] += 1
        self.order = np.argsort(times, kind="stable")
        first = max(min(FIRST_ROUND_BLOCKS, self.covering(MAX_FIRST_ROUND_BYTES)), self.covering(FIRST_ROUND_BYTES))
        self.rounds = [min(first, len(self.order))]
        while self.rounds[-1] < len(self.order):
            self.rounds.append(min(len(self.order), self.rounds[-1] + max(first, self.rounds[-1] // ROUND_GROWTH)))

    def covering(self, size: float) -> int:
        """Returns how many of the first blocks hold this many bytes."""
        return min(len(self.order), 1 + int(np.searchsorted(np.cumsum(self.bytes[self.order]), size)))

    def bytes_of_first(self, count: int) -> int:
        return int(self.bytes[self.order[:count]].sum())

    def by_file(self, numbers: Iterable[int]) -> Iterator[FileBlocks]:
        for index, group in groupby(sorted(map(int, numbers)), self.file_of.__getitem__):
            place = (int(array[index]) for array in (self.firsts, self.counts, self.block_bytes))
            yield FileBlocks(self.files[index], next(place), next(place), next(place), list(group))

    def _even_times(self, starts: np.ndarray) -> np.ndarray:
        """Returns when each block is read, from 0 to 1. A file is read from so many places on, all at an even pace."""
        starts = np.minimum(starts, self.counts)
        counts, stripes = self.counts[self.file_of], starts[self.file_of]
        block = np.arange(len(self.file_of)) - self.firsts[self.file_of]
        stripe = block * stripes // counts
        first, end = (-(-index * counts // stripes) for index in (stripe, stripe + 1))
        phase = ((np.cumsum(starts) - starts)[self.file_of] + stripe + 1) * _GOLDEN_RATIO % 2**32 / 2**32
        return (block - first + phase) / (end - first)


def read_blocks(blocks: FileBlocks, source: DataSource, count_lines: bool = False) -> Iterator[tuple[int, str, Entry]]:
    """Yields each record of the blocks with its block's number and its place. The last block holds a file's rest."""
    path = locate(blocks.file.path)
    read, decompress = format_of(path)
    if read is read_plain_text and source.format == "lines":
        read = read_text_lines
    wanted = [number - blocks.first for number in blocks.numbers]
    is_dense = len(wanted) > wanted[-1] // 2
    with open_stream(path, BLOCK_BYTES if is_dense else blocks.block_bytes) as stored, decompress(stored) as stream:
        records: Iterable[tuple[int, Record]]
        if read is read_parquet:
            records = _rows(stream, blocks, wanted, source)
        elif read is not read_plain_text and has_separate_lines(read, stream):
            reader = read_json_lines if read is read_json else read_text_lines
            records = _lines(stream, blocks, wanted, partial(reader, wanted=source.fields), count_lines)
        else:
            yield from _in_turn(read(stream, path, source.fields), blocks, source)
            return
        for block, record in records:
            yield blocks.first + block, record.where, _entry(record, source)


def _entry(record: Record, source: DataSource) -> Entry:
    try:
        return source.document(record)
    except InputError as error:
        return error


def _in_turn(records: Iterable[Record], blocks: FileBlocks, source: DataSource) -> Iterator[tuple[int, str, Entry]]:
    """For a file that can only be parsed from its start. Its blocks are measured in bytes of documents."""
    wanted, offset = set(blocks.numbers), 0
    for record in records:
        number = blocks.first + min(offset // blocks.block_bytes, blocks.count - 1)
        if number > blocks.numbers[-1]:
            return
        entry = _entry(record, source)
        if number in wanted:
            yield number, record.where, entry
        if entry and not isinstance(entry, InputError):
            offset += len(content_of(entry))


def _rows(stream: Any, blocks: FileBlocks, wanted: list[int], source: DataSource) -> Iterator[tuple[int, Record]]:
    """A Parquet file's blocks have equal numbers of rows."""
    chosen: list[range] = []

    def choose(groups: list[range]) -> list[range]:
        rows = groups[-1].stop if groups else 0
        chosen.extend(range(block * rows // blocks.count, (block + 1) * rows // blocks.count) for block in wanted)
        return chosen

    numbers = (block for index, block in enumerate(wanted) for _ in chosen[index])
    for record in read_parquet(stream, blocks.file.path, source.fields, choose):
        yield next(numbers), record


def _lines(
    stream: IO[bytes], blocks: FileBlocks, wanted: list[int], read: Any, count_lines: bool
) -> Iterator[tuple[int, Record]]:
    """A block holds the lines that start in its bytes. `count_lines` numbers them as in the file, for one block."""
    for block in wanted:
        start, name, first_line = block * blocks.block_bytes, blocks.file.path, 1
        if count_lines and start <= _COUNTED_BYTES:
            before = _WholeLines(stream, start)
            first_line += sum(data.count(b"\n") for data in iter(partial(before.read, BLOCK_BYTES), b""))
        elif start:
            if stream.tell() < start:
                stream.seek(start - 1)
                _WholeLines(stream, start).skip()
            name = f"{name} from byte {stream.tell()}"
        lines = _WholeLines(stream, start + blocks.block_bytes if block < blocks.count - 1 else 2**63)
        for record in read(io.BufferedReader(lines, 1 << 16), name, first_line=first_line):
            yield block, record


class _WholeLines(io.RawIOBase):
    """A stream from where it stands up to an offset, and on to the end of that line."""

    def __init__(self, stream: IO[bytes], stop: int) -> None:
        self.stream, self.left, self.is_in_line = stream, stop - stream.tell(), False

    def readinto(self, buffer: Any) -> int:
        if self.left > 0:
            data = self.stream.read(min(len(buffer), self.left))
        else:
            data = self.stream.readline(len(buffer)) if self.is_in_line else b""
        self.left, self.is_in_line = self.left - len(data), data[-1:] not in (b"", b"\n")
        buffer[: len(data)] = data
        return len(data)

    def skip(self) -> None:
        while self.read(1 << 16):
            pass

    def readable(self) -> bool:
        return True
