"""The two commonest passes, a weighted sum and a Gram matrix, each as one kernel from the files to the result.

They give the same bits as the passes over tiles. Their values never leave the CPU's cache, and Python runs only
between parts.
"""

import numpy as np
from numpy import float32, uint16, uint32

from graft.merge.engine.disk import KIND, DiskInputs, read_row, read_rows
from graft.merge.engine.floats import BF16, F32, narrow, widen, widen_row
from graft.merge.engine.health import InputStats
from graft.merge.engine.reader import buffer
from graft.merge.methods.algebra import GramSum, WeightedSum, deltas
from graft.merge.methods.jit import STRIP, float_of, kernel, prefer_wide_vectors
from graft.merge.methods.products import add_products, add_products_wide, may_use_wide

SUM_VALUES = 1 << 15  # of one input, which are read at once for a weighted sum
GRAM_TILES = 1


class ReadFailed(Exception):
    """A kernel could not read an input."""


class FusedPart:
    """Runs a fused pass over the values `start` to `end`. With a `stride`, it samples them for the health check."""

    def __init__(self, inputs: DiskInputs, start: int, end: int, stride: int) -> None:
        self.places, self.start, self.end, self.stride = inputs.places, start, end, stride
        self.kinds = self.places[:, KIND].copy()
        self.halves = 2 if F32 in self.kinds else 1  # in a value of the widest input
        self.peaks = np.zeros(len(self.kinds), uint32)
        self.sample_count = len(range(start + -start % stride, end, stride)) if stride else 0
        self.samples = np.empty((len(self.kinds), self.sample_count * self.halves), uint16)

    def add_gram(self, step: GramSum, tile: int, gram: np.ndarray) -> None:
        inputs = len(self.kinds)
        block = buffer("block", (inputs, GRAM_TILES * tile * self.halves), uint16)
        strip = buffer("tile", (inputs * min(STRIP, tile),), float32)
        sampling = self.start, self.stride, self.samples
        work = block, strip, gram, may_use_wide()
        if not _add_gram(self.places, self.kinds, self.end, tile, step.from_base, self.peaks, *sampling, *work):
            raise ReadFailed

    def sum(self, step: WeightedSum, start: int, count: int, kind: int, out: np.ndarray) -> int:
        """Writes `count` values into `out` (uint16), and returns the bits of the largest magnitude."""
        length = min(SUM_VALUES, count)
        work = buffer("block", (length * self.halves,), uint16), buffer("tile", (3, length), float32)
        sampling = self.start, self.stride, self.samples
        peak = _sum(self.places, start, count, step.weights, step.from_base, self.peaks, *sampling, *work, kind, out)
        if peak < 0:
            raise ReadFailed
        return peak

    def stats(self) -> InputStats:
        samples = np.empty((len(self.kinds), self.sample_count), float32)
        widen(self.samples, self.kinds, 0, samples, self.peaks)
        return InputStats(self.peaks.view(float32), samples)


@kernel
def _sample(row: np.ndarray, kind: int, start: int, count: int, origin: int, stride: int, samples: np.ndarray) -> None:
    """Copies, as they are stored, the values whose index is a multiple of `stride`. `samples` begins at `origin`."""
    if stride:
        taken = -(-start // stride) + (-origin // stride)
        for j in range(-start % stride, count, stride):
            if kind == F32:
                samples[2 * taken], samples[2 * taken + 1] = row[2 * j], row[2 * j + 1]
            else:
                samples[taken] = row[j]
            taken += 1


@kernel
def _add_gram(
    places: np.ndarray,
    kinds: np.ndarray,
    end: int,
    tile: int,
    from_base: bool,
    peaks: np.ndarray,
    origin: int,
    stride: int,
    samples: np.ndarray,
    block: np.ndarray,
    strip: np.ndarray,
    gram: np.ndarray,
    wide: bool,
) -> bool:
    for start in range(origin, end, GRAM_TILES * tile):
        count = min(GRAM_TILES * tile, end - start)
        if not read_rows(places, start, count, block):
            return False
        for i in range(len(kinds)):
            _sample(block[i], kinds[i], start, count, origin, stride, samples[i])
        for first in range(0, count, tile):
            stop = min(first + tile, count)
            for offset in range(first, stop, STRIP):
                length = min(STRIP, stop - offset)
                x = strip[: len(kinds) * length].reshape(len(kinds), length)
                widen(block, kinds, offset, x, peaks)
                if from_base:
                    x = deltas(x)
                if wide:
                    add_products_wide(x, gram)
                else:
                    add_products(x, gram)
    return True


@kernel
def _sum(
    places: np.ndarray,
    first: int,
    size: int,
    weights: np.ndarray,
    from_base: bool,
    peaks: np.ndarray,
    origin: int,
    stride: int,
    samples: np.ndarray,
    stored: np.ndarray,
    rows: np.ndarray,
    out_kind: int,
    out: np.ndarray,
) -> int:
    prefer_wide_vectors()
    peak = 0
    for done in range(0, size, rows.shape[1]):
        count = min(rows.shape[1], size - done)
        total, base, row = rows[0, :count], rows[1, :count], rows[2, :count]
        total[:] = -0.0  # which, unlike 0, keeps the sign of any zero that is added to it
        for i in range(len(places)):
            kind, weight = places[i, KIND], weights[i - from_base]
            if not read_row(places[i], first + done, count, stored):
                return -1
            _sample(stored, kind, first + done, count, origin, stride, samples[i])
            if kind == BF16 and not from_base:
                peaks[i] = max(peaks[i], _add_bfloat16(stored, weight, total))
                continue
            peaks[i] = max(peaks[i], widen_row(stored, kind, base if from_base and i == 0 else row))
            if not from_base:
                for j in range(count):
                    total[j] += weight * row[j]
            elif i > 0:
                for j in range(count):
                    total[j] += weight * (row[j] - base[j])
        if from_base:
            for j in range(count):
                total[j] += base[j]
        peak = max(peak, narrow(total, out_kind, out[done * (2 if out_kind == F32 else 1) :]))
    return peak


@kernel
def _add_bfloat16(halves: np.ndarray, weight: float32, total: np.ndarray) -> uint32:
    """Adds weighted values to `total`, and returns the bits of their largest magnitude."""
    prefer_wide_vectors()
    peak = uint32(0)
    for j in range(len(total)):
        bits = uint32(halves[j] << 16)
        total[j] += weight * float_of(bits)
        peak = max(peak, uint32(bits & 0x7FFFFFFF))
    return peak
