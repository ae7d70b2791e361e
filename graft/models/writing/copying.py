"""Copies tensors into shards, a few megabytes at a time, and records its progress so that a restart can resume."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from upath import UPath

from graft.core.progress import note, progress
from graft.core.records import RecordFormat
from graft.core.sizes import format_size
from graft.models.health import HEAL_FIX, is_checkable, is_finite
from graft.models.writing.folder import start_folder
from graft.models.writing.plan import Span, TensorCopy, WritePlan
from graft.weights.dtypes import BITS, NUMPY, Overflow, cast
from graft.weights.header import Tensor
from graft.weights.reader import BLOCK_VALUES, Checkpoint
from graft.weights.writer import Writer

PROGRESS_RECORD = RecordFormat("record of written bytes", version=1)
BATCH_BYTES = 256 << 20  # between records
THREADS = min(4, os.cpu_count() or 1)


class Block(NamedTuple):
    """A few megabytes of one output tensor."""

    plan: WritePlan
    span: Span
    writer: Writer
    tensor: Tensor
    start: int  # in `tensor`

    @property
    def nbytes(self) -> int:
        return (self.span.stop - self.span.start) * BITS[self.tensor.dtype] // 8

    def read(self) -> np.ndarray:
        """Returns the block's bytes in the output's dtype."""
        weights = self.plan.weights
        if weights.tensors[self.span.name].dtype == self.tensor.dtype:
            return weights.read_bytes(*self.span)
        return cast(weights.read_flat(*self.span), self.tensor.dtype, self.span.name).view(np.uint8)

    def write(self) -> int:
        data, dtype = self.read(), self.tensor.dtype
        if self.plan.only_finite and is_checkable(self.tensor) and not is_finite(data.view(NUMPY[dtype]), dtype):
            raise Overflow(f"{self.span.name} holds a value that is not finite.", HEAL_FIX)
        # Not by copy_file_range, which is slower when the two offsets differ within a page, as they nearly always do.
        self.writer.write_bytes(self.tensor.name, self.start, data)
        return self.nbytes


def blocks(plan: WritePlan, writer: Writer) -> Iterator[Block]:
    for copy in plan.copies:
        position = 0
        for name, first, last in copy.spans:
            for start in range(first, last, BLOCK_VALUES):
                span = Span(name, start, min(last, start + BLOCK_VALUES))
                yield Block(plan, span, writer, copy.tensor, position + start - first)
            position += last - first


def copy_tensors(weights: Checkpoint, names: Iterable[str], writer: Writer) -> None:
    """Copies the named tensors into a writer that has them too, and casts them if its dtype differs."""
    tensors = {name: tensor for _, header in writer.shards.values() for name, tensor in header.tensors.items()}
    for block in blocks(WritePlan(weights, [TensorCopy.whole(tensors[name]) for name in names]), writer):
        block.write()


def copy_weights(out: UPath, plans: Sequence[WritePlan], writers: Sequence[Writer], record: UPath) -> None:
    """Starts the folder `out` and writes every value, from wherever `record` says that an earlier attempt stopped."""
    total = sum(tensor.nbytes for plan in plans for tensor in plan.tensors)
    can_resume = all(writer.can_resume() for writer in writers)
    done = PROGRESS_RECORD.read(record).get("bytes", 0) if can_resume else 0
    if done:
        note(f"Resuming: {format_size(done)} of {format_size(total)} are written.")

    def save_progress(written: int) -> None:
        for writer in writers:
            writer.sync()
        PROGRESS_RECORD.write(record, {"bytes": written})

    PROGRESS_RECORD.write(record, {"bytes": done})
    start_folder(out, writers)
    all_blocks = (block for plan, writer in zip(plans, writers, strict=True) for block in blocks(plan, writer))
    # One more thread waits for the disk, while the others go on copying.
    with progress("write", total, "bytes", done) as bar, ThreadPoolExecutor(THREADS + 1) as pool:
        saving: Future[None] = pool.submit(lambda: None)
        for batch in _batches(all_blocks, done):
            for size in pool.map(Block.write, batch):
                bar.advance(size)
            if saving.done():
                saving.result()
                saving = pool.submit(save_progress, int(bar.done))
        saving.result()
    save_progress(total)


def _batches(all_blocks: Iterator[Block], skipped: int) -> Iterator[list[Block]]:
    """Groups the blocks that come after the first `skipped` bytes."""
    batch: list[Block] = []
    position, end = 0, skipped + BATCH_BYTES
    for block in all_blocks:
        position += block.nbytes
        if position > skipped:
            batch.append(block)
        if position >= end:
            yield batch
            batch, end = [], position + BATCH_BYTES
    yield batch
