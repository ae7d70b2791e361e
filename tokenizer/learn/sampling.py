"""A seeded sample of a corpus, which leaves unread as much as its format allows.

Whole files are skipped if there are many, and so are Parquet row groups. A plain file is read only at the chosen
blocks. A compressed one has to be unpacked on the way to them, but the rest of it is not parsed.
CSV, Arrow and JSON arrays are read whole.
"""

import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import IO, TypeVar

from upath import UPath

from graft.core.corpus import composed, format_of, open_stream, read_documents, text_of
from graft.core.corpus_formats import BLOCK_BYTES, MAX_DOCUMENT_CHARACTERS, Record, has_separate_lines, read_parquet
from graft.core.progress import progress
from graft.core.storage import translate_storage_errors

MIN_PARTS = 32  # files or row groups to draw from, since each may hold text of only one kind
BLOCKS = 1000
MIN_BLOCK_BYTES = 1024
_MAX_LINE_BYTES = 4 * MAX_DOCUMENT_CHARACTERS + 1  # in bytes; the reader refuses what is cut off here

Part = TypeVar("Part")


def sample_documents(files: Sequence[UPath], text_field: str, fraction: float, seed: int) -> Iterator[str]:
    """Yields a sample in which each record, or line of a text file, has the probability `fraction`."""
    random = Random(seed)
    files, fraction = _draw(files, fraction, random)
    sizes = [file_size(file) for file in files]
    block = min(BLOCK_BYTES, max(MIN_BLOCK_BYTES, int(sum(sizes) * fraction / BLOCKS)))
    with progress("Reading a sample", sum(sizes), "bytes") as bar:
        for file, size in zip(files, sizes, strict=True):
            end = bar.done + size
            read, decompress = format_of(file)
            with open_stream(file, block) as stored, decompress(stored) as stream:
                if read is read_parquet:
                    yield from _texts(_parquet_records(stream, file, text_field, fraction, random), text_field)
                elif not has_separate_lines(read, stream):
                    records = read(stream, file, [text_field])
                    yield from _texts((record for record in records if random.random() < fraction), text_field)
                else:
                    for start, lines in _blocks(stream, block, fraction, random):
                        part: io.BufferedReader = io.BufferedReader(io.BytesIO(lines))
                        yield from _texts(read(part, f"{file} from byte {start}", [text_field]), text_field)
                        bar.advance(end - size + stored.tell() - bar.done)
            bar.advance(end - bar.done)


def whole_documents(files: Sequence[UPath], text_field: str) -> Iterator[str]:
    for file in files:
        with progress(f"Reading {file.name}", file_size(file), "bytes") as bar:
            yield from read_documents(file, text_field, bar)


def file_size(file: UPath) -> int:
    with translate_storage_errors(file):
        return file.stat().st_size


def _texts(records: Iterable[Record], text_field: str) -> Iterator[str]:
    return (composed(text_of(record, text_field)) for record in records)


def _draw(parts: Sequence[Part], fraction: float, random: Random) -> tuple[list[Part], float]:
    """Some of the parts, and the fraction of those that is still to be taken."""
    count = min(len(parts), max(MIN_PARTS, math.ceil(len(parts) * fraction)))
    chosen = [parts[index] for index in sorted(random.sample(range(len(parts)), count))]
    return chosen, fraction * len(parts) / max(1, count)


def _parquet_records(
    stream: io.BufferedReader, file: UPath, text_field: str, fraction: float, random: Random
) -> Iterator[Record]:
    def choose(groups: list[range]) -> list[range]:
        nonlocal fraction
        chosen, fraction = _draw(groups, fraction, random)
        return chosen

    records = read_parquet(stream, file, [text_field], choose)
    return (record for record in records if random.random() < fraction)


def _blocks(stream: IO[bytes], size: int, fraction: float, random: Random) -> Iterator[tuple[int, bytes]]:
    """The whole lines that start in each chosen block, with their offset. It never seeks back."""
    for start in itertools.count(0, size):
        if random.random() >= fraction:
            continue
        if stream.tell() < start:
            stream.seek(start - 1)
            stream.readline(_MAX_LINE_BYTES)
        offset = stream.tell()
        if offset < start + size:
            lines = stream.read(start + size - 1 - offset) + stream.readline(_MAX_LINE_BYTES)
            if not lines:
                return
            yield offset, lines
