"""Makes one pass of a method over some parts of a tensor.

A method is a plain function of the totals of its earlier passes. To find its next pass, any host runs it again
with those totals and stops it where it asks for one more. So no host keeps state between passes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import xxhash

from graft.core.errors import InputError
from graft.merge.engine.disk import DiskInputs
from graft.merge.engine.embeddings import EmbeddingFiller
from graft.merge.engine.floats import F32, KINDS, OVERFLOW, narrow
from graft.merge.engine.fused import FusedPart, ReadFailed
from graft.merge.engine.health import InputStats
from graft.merge.engine.reader import TileReader, buffer
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import tiling
from graft.merge.methods import Combine, Tile
from graft.merge.methods.algebra import GramSum, WeightedSum
from graft.models.health import sample_stride
from graft.weights.dtypes import NUMPY
from graft.weights.reader import Checkpoint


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
class _Gather(Exception):
    """Stops a method where it asks for a total that is not known yet."""

    add: Callable[[Tile, np.ndarray], None]
    shape: tuple[int, ...]
    dtype: type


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

    def total(self, add: Callable[[Tile, np.ndarray], None], shape: tuple[int, ...], dtype: type = float) -> np.ndarray:
        for known in self._totals:
            return known
        raise _Gather(add, shape, dtype)


def _count_differences(tile: Tile, count: np.ndarray) -> None:
    bits = tile.x.view(np.uint32)
    count += np.count_nonzero(bits[1:] != bits[0])


class Pass:
    """The pass that follows those whose `totals` are given."""

    def __init__(
        self,
        plan: TensorPlan,
        totals: Sequence[np.ndarray],
        checkpoints: Sequence[Checkpoint],
        writer: Sink,
        seed: int,
        block: int,
    ) -> None:
        self.output, self.writer, self.is_first = plan.output, writer, not totals
        self.reader = TileReader(plan, checkpoints, block)
        self.filler = EmbeddingFiller(plan, checkpoints) if plan.remaps_tokens else None
        self.step: _Gather | Combine
        try:
            self.step = self._combiner(plan, _Replay(plan, totals, seed))
        except _Gather as gather:
            self.step = gather.with_traceback(None)
        except ValueError as error:
            raise InputError(f"{plan.output.name}: {error}.", "Change the weights or the method.") from None

    def _combiner(self, plan: TensorPlan, tiles: _Replay) -> Combine:
        if plan.keep_if_equal and not tiles.total(_count_differences, (1,), np.int64)[0]:
            return lambda tile: tile.x[0]
        if not self.filler:
            return plan.method.merge(tiles)
        if plan.needs_mean_embedding:
            self.filler.use_sums(
                tiles.total(self.filler.add_embeddings, (tiles.inputs, plan.output.row_size), np.int64)
            )
        return self.filler.keeping_unique_tokens(plan.method.merge(tiles))

    def over(self, part: int) -> PassResult:
        """Runs the pass on one part of the tensor."""
        if self.reader.disk and not self.reader.rounds:
            with suppress(ReadFailed):  # the pass over tiles meets the same error, and explains it
                if result := self._fused(self.reader.disk, part):
                    return result
        result = PassResult()
        tiles = self._tiles(part, result)
        with np.errstate(all="ignore"):  # the health check names the input that holds a NaN
            if isinstance(self.step, _Gather):
                result.sums.append(np.zeros(self.step.shape, self.step.dtype))
                for tile in tiles:
                    self.step.add(tile, result.sums[0])
            else:
                result.peak = self._write(part, self.reader.block, partial(_combine_tiles, tiles, self.step))
                next(tiles, None)  # it adds its statistics as it ends
        return result

    def require_unchanged_inputs(self) -> None:
        """Call it before using what the pass has found. The kernels do not check the files that they read."""
        if self.reader.disk:
            self.reader.disk.require_unchanged()

    def _fused(self, disk: DiskInputs, part: int) -> PassResult | None:
        step = self.step.add if isinstance(self.step, _Gather) else self.step
        if not isinstance(step, GramSum | WeightedSum):
            return None
        result, inputs = PassResult(), len(disk.files)
        fused = FusedPart(disk, *self.reader.tiling.span(part), sample_stride(self.output) if self.is_first else 0)
        if isinstance(step, GramSum):
            result.sums.append(np.zeros((inputs - step.from_base,) * 2))
            fused.add_gram(step, self.reader.tiling.tile, result.sums[0])
        else:  # the output takes the room that the inputs' blocks would
            result.peak = self._write(part, self.reader.block * min(inputs, 8), partial(fused.sum, step))
        if self.is_first:
            result.stats.append(fused.stats())
        return result

    def _tiles(self, part: int, result: PassResult) -> Iterator[Tile]:
        peaks, samples = np.zeros(len(self.reader.kinds), np.uint32), []
        stride = sample_stride(self.output)
        for tile in self.reader.tiles(part, peaks):
            if self.filler:
                self.filler.fill(tile)
            if self.is_first:
                samples.append(tile.x[:, -tile.start % stride :: stride].copy())
            yield tile
        if self.is_first:
            result.stats.append(InputStats(peaks.view(np.float32), np.hstack(samples)))

    def _write(self, part: int, length: int, fill: Callable[[int, int, int, np.ndarray], int]) -> float:
        """Writes `length` values at a time, and nothing more once a value is not finite in the output's type.

        `fill` takes a start, a count, a kind of float and the block, and returns the bits of the largest magnitude.
        """
        begin, end = self.reader.tiling.span(part)
        kind = KINDS.get(self.output.dtype, F32)
        block = buffer("output", (min(length, end - begin) * (2 if kind == F32 else 1),), np.uint16)
        values = block.view(np.float32 if kind == F32 else NUMPY[self.output.dtype])
        peak = np.zeros(1, np.uint32)
        for start in range(begin, end, length):
            count = min(length, end - start)
            peak[0] = max(peak[0], fill(start, count, kind, block))
            if fits(float(peak.view(np.float32)[0]), self.output.dtype):
                self.writer.write(self.output.name, start, values[:count])
        return float(peak.view(np.float32)[0])


def _combine_tiles(tiles: Iterator[Tile], combine: Combine, start: int, count: int, kind: int, out: np.ndarray) -> int:
    peak, filled = 0, 0
    while filled < count:
        tile = next(tiles)
        merged = np.ascontiguousarray(combine(tile), np.float32).reshape(tile.x.shape[1])
        peak = max(peak, narrow(merged, kind, out[filled * (2 if kind == F32 else 1) :]))
        filled += len(merged)
    return peak
