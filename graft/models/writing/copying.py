"""Fills shards from drafts, a few megabytes at a time, and records how far it is so that a restart goes on."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, progress
from graft.core.sizes import format_size
from graft.core.storage import is_file, read_json, write_json
from graft.models.writing.draft import Draft, Span
from graft.weights.dtypes import BITS, cast
from graft.weights.header import Tensor
from graft.weights.reader import BLOCK_VALUES, Checkpoint
from graft.weights.writer import Writer

FORMAT = 1
BATCH_BYTES = 256 << 20  # between records
THREADS = min(4, os.cpu_count() or 1)


class Block(NamedTuple):
    weights: Checkpoint
    span: Span
    writer: Writer
    tensor: Tensor
    start: int  # in `tensor`

    @property
    def nbytes(self) -> int:
        return (self.span.stop - self.span.start) * BITS[self.tensor.dtype] // 8

    def read(self) -> np.ndarray:
        """Its bytes in the output."""
        if self.weights.tensors[self.span.name].dtype == self.tensor.dtype:
            return self.weights.read_bytes(*self.span)
        return cast(self.weights.read_flat(*self.span), self.tensor.dtype, self.span.name).view(np.uint8)

    def write(self) -> int:
        # Not by copy_file_range, which is slower when the two offsets differ within a page, as they nearly always do.
        self.writer.write_bytes(self.tensor.name, self.start, self.read())
        return self.nbytes


def blocks(draft: Draft, writer: Writer) -> Iterator[Block]:
    for copy in draft.copies:
        position = 0
        for name, first, last in copy.spans:
            for start in range(first, last, BLOCK_VALUES):
                span = Span(name, start, min(last, start + BLOCK_VALUES))
                yield Block(draft.weights, span, writer, copy.tensor, position + start - first)
            position += last - first


def fill(drafts: Sequence[Draft], writers: Sequence[Writer], journal: UPath) -> None:
    """Writes every value. The shards get their names when the caller finishes the writers."""
    total = sum(copy.tensor.nbytes for draft in drafts for copy in draft.copies)
    done = _recorded(journal) if all(writer.can_resume() for writer in writers) else 0
    if done:
        note(f"Resuming: {format_size(done)} of {format_size(total)} are written.")

    def record(written: int) -> None:
        for writer in writers:
            writer.sync()
        write_json(journal, {"format": FORMAT, "bytes": written})

    write_json(journal, {"format": FORMAT, "bytes": done})
    for writer in writers:
        writer.create()
    every = (block for pair in zip(drafts, writers, strict=True) for block in blocks(*pair))
    # A thread of its own waits for the disk, while the others go on.
    with progress("write", total, "bytes", done) as bar, ThreadPoolExecutor(THREADS + 1) as pool:
        recording = pool.submit(lambda: None)
        for batch in _batches(every, done):
            for size in pool.map(Block.write, batch):
                bar.advance(size)
            if recording.done():
                recording.result()
                recording = pool.submit(record, int(bar.done))
        recording.result()
    record(total)


def _batches(every: Iterator[Block], skipped: int) -> Iterator[list[Block]]:
    batch: list[Block] = []
    position, end = 0, skipped + BATCH_BYTES
    for block in every:
        position += block.nbytes
        if position > skipped:
            batch.append(block)
        if position >= end:
            yield batch
            batch, end = [], position + BATCH_BYTES
    yield batch


def _recorded(journal: UPath) -> int:
    record = read_json(journal) if is_file(journal) else {"format": FORMAT, "bytes": 0}
    if record.get("format") != FORMAT:
        raise InputError(f"{journal} has format {record.get('format')}; this graft reads {FORMAT}.", "Upgrade graft.")
    return record["bytes"]
