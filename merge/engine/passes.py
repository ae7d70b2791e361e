"""Makes one pass of a method over some parts of a tensor.

A method is a plain function of the totals of its earlier passes. To find its next pass, any host runs it again
with those totals and stops it where it asks for one more. So no host keeps state between passes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import xxhash

from graft.core.errors import InputError
from graft.merge.engine.disk import Block
from graft.merge.engine.embeddings import EmbeddingFiller
from graft.merge.engine.floats import F32, KINDS, OVERFLOW, narrow
from graft.merge.engine.fused import add_gram, sample, sum_block
from graft.merge.engine.health import InputStats
from graft.merge.engine.reader import TileReader, buffer
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import tiling
from graft.merge.methods import Combine, Tile
from graft.merge.methods.algebra import GramSum, WeightedSum
from graft.merge.methods.jit import STRIP
from graft.merge.methods.products import wide_interleave
from graft.models.health import sample_stride
from graft.weights.dtypes import NUMPY

Add = Callable[[Tile, np.ndarray], None]


class Sink(Protocol):
    """Takes the last pass's output, as a `Writer` does. `values` is reused afterwards."""

    def write(self, name: str, start: int, values: np.ndarray) -> None: ...


@dataclass
class PassResult:
    """What a pass found in a run of parts."""

    sums: list[np.ndarray] = field(default_factory=list)  # none in the last pass, which writes
    stats: list[InputStats] = field(default_factory=list)  # only in the first pass
    peak: float = 0.0  # the largest magnitude in the output

    @staticmethod
    def joined(results: Iterable["PassResult"]) -> "PassResult":
        """Joins the results of consecutive parts. Float sums stay apart, because their grouping changes the total."""
        whole = PassResult()
        for result in results:
            for sums in result.sums:
                if whole.sums and sums.dtype.kind != "f":
                    whole.sums[0] = whole.sums[0] + sums
                else:
                    whole.sums.append(sums)
            whole.stats += result.stats
            whole.peak = float(np.maximum(whole.peak, result.peak))
        return whole


def fits(peak: float, dtype: str) -> bool:
    """Whether a value of this magnitude is finite in `dtype`."""
    return peak < OVERFLOW.get(dtype, np.inf)


@dataclass
class Gather(Exception):
    """Stops a method where it asks for a total that is not known yet."""

    add: Add
    shape: tuple[int, ...]
    dtype: type
    fixed: bool


class _Replay:
    """The `Tiles` that a method is given."""

    def __init__(self, plan: TensorPlan, totals: Sequence[np.ndarray], seed: int) -> None:
        self.shape, self.size, self.parts = plan.output.shape, plan.output.size, tiling(plan).parts
        self.inputs, self.has_base = len(plan.sources), plan.has_base
        self._plan, self._seed, self._totals = plan, seed, iter(totals)

    @cached_property
    def keys(self) -> np.ndarray:
        names = [f"{self._seed} {self._plan.output.name} {source.position}" for source in self._plan.sources]
        return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)

    def total(self, add: Add, shape: tuple[int, ...], dtype: type = float, *, fixed: bool = False) -> np.ndarray:
        for known in self._totals:
            return known
        raise Gather(add, shape, dtype, fixed)


def _count_differences(tile: Tile, count: np.ndarray) -> None:
    bits = tile.x.view(np.uint32)
    count += np.count_nonzero(bits[1:] != bits[0])


@dataclass
class _PartWork:
    """What the health check gathers in one part."""

    part: int
    peaks: np.ndarray  # the bits of each input's largest magnitude
    samples: list[np.ndarray] = field(default_factory=list)


class Pass:
    """The pass that follows those whose `totals` are given."""

    def __init__(
        self, reader: TileReader, totals: Sequence[np.ndarray], writer: Sink, seed: int, checks_health: bool = True
    ) -> None:
        plan = reader.plan
        self.reader, self.output, self.writer, self.is_first = reader, plan.output, writer, checks_health and not totals
        self.filler = EmbeddingFiller(plan, reader.checkpoints) if plan.remaps_tokens else None
        self.may_fuse = not self.filler and not self.reader.rounds
        self.step: Gather | Combine
        try:
            self.step = self._combiner(plan, _Replay(plan, totals, seed))
        except Gather as gather:
            self.step = gather.with_traceback(None)
        except ValueError as error:
            raise InputError(f"{plan.output.name}: {error}.", "Change the weights or the method.") from None

    def _combiner(self, plan: TensorPlan, tiles: _Replay) -> Combine:
        if plan.keep_if_equal and not tiles.total(_count_differences, (1,), np.int64, fixed=True)[0]:
            return lambda tile: tile.x[0]
        if not self.filler:
            return plan.method.merge(tiles)
        if plan.needs_mean_embedding:
            self.filler.use_sums(
                tiles.total(self.filler.add_embeddings, (tiles.inputs, plan.output.row_size), np.int64, fixed=True)
            )
        return self.filler.keeping_unique_tokens(plan.method.merge(tiles))

    def over(self, part: int) -> PassResult:
        """Runs the pass on one part of the tensor."""
        result = PassResult()
        if isinstance(self.step, Gather):
            result.sums.append(np.zeros(self.step.shape, self.step.dtype))
        work = _PartWork(part, np.zeros(len(self.reader.kinds), np.uint32))
        # The health check names the input that holds a NaN.
        with np.errstate(all="ignore"), closing(self.reader.blocks(part)) as blocks:
            for start, count, block in blocks:
                if isinstance(self.step, Gather):
                    self._gather(work, start, count, block, self.step.add, result.sums[0])
                else:
                    result.peak = self._write(work, start, count, block, self.step, result.peak)
        if self.is_first:
            result.stats.append(InputStats(work.peaks.view(np.float32), np.hstack(work.samples)))
        return result

    def _gather(self, work: _PartWork, start: int, count: int, block: Block, add: Add, sums: np.ndarray) -> None:
        if self.may_fuse and isinstance(add, GramSum):
            kinds, tile = self.reader.kinds, self.reader.tiling.tile
            room = buffer("tile", (len(kinds) * min(STRIP, tile),), np.float32)
            add_gram(*block, kinds, work.peaks, count, tile, add.from_base, wide_interleave(), room, sums)
            self._sample(work, start, count, block)
        else:
            for each in self._tiles(work, start, count, block):
                add(each, sums)

    def _write(self, work: _PartWork, start: int, count: int, block: Block, combine: Combine, peak: float) -> float:
        """Returns the largest magnitude so far. It writes nothing more once that is not finite in the output's type."""
        kind = KINDS.get(self.output.dtype, F32)
        halves = 2 if kind == F32 else 1
        out, bits = buffer("output", (count * halves,), np.uint16), 0
        if self.may_fuse and isinstance(combine, WeightedSum):
            bits = sum_block(
                *block, self.reader.kinds, work.peaks, count, combine.weights, combine.from_base, kind, out
            )
            self._sample(work, start, count, block)
        else:
            for tile in self._tiles(work, start, count, block):
                merged = np.ascontiguousarray(combine(tile), np.float32).reshape(tile.x.shape[1])
                bits = max(bits, narrow(merged, kind, out[(tile.start - start) * halves :]))
        peak = float(np.maximum(peak, np.uint32(bits).view(np.float32)))
        if fits(peak, self.output.dtype):
            self.writer.write(self.output.name, start, out.view("f4" if kind == F32 else NUMPY[self.output.dtype]))
        return peak

    def _tiles(self, work: _PartWork, start: int, count: int, block: Block) -> Iterator[Tile]:
        stride = sample_stride(self.output)
        for tile in self.reader.tiles(work.part, start, count, block, work.peaks):
            if self.filler:
                self.filler.fill(tile)
            if self.is_first:
                work.samples.append(tile.x[:, -tile.start % stride :: stride].copy())
            yield tile

    def _sample(self, work: _PartWork, start: int, count: int, block: Block) -> None:
        """Takes from a block the samples that `_tiles` would."""
        if self.is_first:
            stride, kinds = sample_stride(self.output), self.reader.kinds
            work.samples.append(np.empty((len(kinds), len(range(-start % stride, count, stride))), np.float32))
            sample(*block, kinds, -start % stride, stride, work.samples[-1])
