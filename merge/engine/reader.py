"""Reads one tensor of every input as float32 tiles."""

import math
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext

import numpy as np

from graft.merge.engine.disk import Block, DiskInputs
from graft.merge.engine.floats import F32, KINDS, round_to, widen
from graft.merge.engine.tensor_plan import InputTensor, TensorPlan
from graft.merge.engine.tiling import Resources, tiling
from graft.merge.methods import Tile
from graft.weights.dtypes import NUMPY
from graft.weights.leases import LEASES
from graft.weights.reader import Checkpoint

MAX_RUNS = 16
COPIED_VALUES = 1 << 17  # of each input. A larger block would not stay in the CPU's cache
MIN_MAPPED_VALUES = 1 << 16  # fewer are quicker to copy

_buffers = threading.local()


def buffer(name: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Returns an array that starts on a cache line. This thread reuses it, since fresh memory costs page faults."""
    count = math.prod(shape)
    if len(getattr(_buffers, name, ())) < count:
        room: np.ndarray = np.empty(count + 64, dtype)
        setattr(_buffers, name, room[-room.ctypes.data % 64 // room.itemsize :])
    return getattr(_buffers, name)[:count].reshape(shape)


def prefetch(plan: TensorPlan, checkpoints: Sequence[Checkpoint], start: int, stop: int) -> None:
    """Starts to fetch, from each remote input, what these values of the output need."""
    for source in plan.sources:
        spans, hidden_size = [(start, stop)], source.tensor.row_size
        if source.token_ids is not None:
            rows = _covering_runs(source.token_ids[start // hidden_size : stop // hidden_size])
            spans = [(first * hidden_size, last * hidden_size) for first, last in rows]
        for first, last in spans:
            checkpoints[source.model].prefetch(source.tensor.name, first, last)


def _covering_runs(token_ids: np.ndarray) -> list[tuple[int, int]]:
    """Returns the runs of consecutive ids, as (start, stop). Scattered ids get one run, which is quicker to fetch."""
    ids = np.unique(token_ids[token_ids >= 0])
    breaks = np.flatnonzero(np.diff(ids) > 1) + 1
    runs = np.split(ids, breaks if len(breaks) < MAX_RUNS else [])
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


class TileReader:
    """Reads blocks of each input, and converts them to float32 one tile at a time."""

    def __init__(self, plan: TensorPlan, checkpoints: Sequence[Checkpoint], resources: Resources) -> None:
        self.plan, self.checkpoints, self.tiling, self.resources = plan, checkpoints, tiling(plan), resources
        stored = [source.tensor.dtype for source in plan.sources]
        self.kinds = np.array([KINDS.get(dtype, F32) for dtype in stored])
        self.rounds = plan.load_dtype in ("BF16", "F16") and set(stored) != {plan.load_dtype}
        self.disk = DiskInputs.of(plan, checkpoints)

    def blocks(self, part: int) -> Generator[tuple[int, int, Block], None, None]:
        """Yields one part as (start, count, block), with zeros for the tokens that an input lacks. Close it after use.

        Each block holds whole tiles, and lasts until the next.
        """
        start, end = self.tiling.span(part)
        mapped = max(1, self.resources.block // self.tiling.tile) * self.tiling.tile
        disk = self.disk if self.resources.may_map and min(mapped, end - start) >= MIN_MAPPED_VALUES else None
        with LEASES.holding(disk.files) if disk else nullcontext(False) as is_leased:
            while disk and is_leased and start < end:
                count = min(mapped, end - start)
                if not (block := disk.map(start, count)):
                    LEASES.give_up()
                    break
                yield start, count, block
                start += count
        copied = min(mapped, max(1, COPIED_VALUES // self.tiling.tile) * self.tiling.tile)
        for first in range(start, end, copied):
            count = min(copied, end - first)
            halves = buffer("block", (len(self.kinds), count * (2 if F32 in self.kinds else 1)), np.uint16)
            if not (self.disk and self.disk.read(first, count, halves)):
                self._read_block(first, count, halves)
            yield first, count, Block(halves, np.zeros(len(halves), np.int64))

    def tiles(self, part: int, start: int, count: int, block: Block, peaks: np.ndarray) -> Iterator[Tile]:
        """Yields the tiles of one block. Raises `peaks` to the bits of each input's largest magnitude."""
        begin, _ = self.tiling.span(part)
        for offset in range(0, count, self.tiling.tile):
            x = buffer("tile", (len(self.kinds), min(self.tiling.tile, count - offset)), np.float32)
            widen(*block, self.kinds, offset, x, peaks)
            if self.rounds:
                round_to(x.ravel(), KINDS[str(self.plan.load_dtype)])
            yield Tile(x, start + offset, part, start + offset == begin)

    def require_unchanged(self) -> None:
        """Call it before using what was read, since the files are not checked at each block."""
        if self.disk:
            self.disk.require_unchanged()

    def _read_block(self, start: int, count: int, halves: np.ndarray) -> None:
        for source, row in zip(self.plan.sources, halves, strict=True):
            out = row.view(NUMPY[source.tensor.dtype if source.tensor.dtype in KINDS else "F32"])[:count]
            if source.token_ids is None:
                self._read_run(source, start, out)
            else:
                self._read_embeddings(source, source.token_ids, start, out)

    def _read_embeddings(self, source: InputTensor, token_ids: np.ndarray, start: int, out: np.ndarray) -> None:
        """Reads embeddings in the output's token order, one run of consecutive ids at a time."""
        hidden_size = source.tensor.row_size
        ids = token_ids[start // hidden_size : (start + len(out)) // hidden_size]
        breaks = np.flatnonzero(np.diff(ids) != np.where(ids[:-1] < 0, 0, 1)) + 1
        for first, stop in zip([0, *breaks], [*breaks, len(ids)], strict=True):
            if ids[first] < 0:
                out[first * hidden_size : stop * hidden_size] = 0
            else:
                self._read_run(source, int(ids[first]) * hidden_size, out[first * hidden_size : stop * hidden_size])

    def _read_run(self, source: InputTensor, start: int, out: np.ndarray) -> None:
        weights, tensor = self.checkpoints[source.model], source.tensor
        if tensor.dtype in KINDS:
            weights.read_flat(tensor.name, start, start + len(out), out)
        else:
            out[:] = weights.read_flat(tensor.name, start, start + len(out))
