"""The two commonest passes, a weighted sum and a Gram matrix, as kernels that widen the stored values as they go.

They give the same bits as the passes over tiles, but no float32 tile is ever written out of the CPU's cache.
"""

import numpy as np
from numpy import float32, uint32

from graft.merge.engine.floats import BF16, F32, narrow, widen, widen_row
from graft.merge.methods.algebra import deltas
from graft.merge.methods.jit import STRIP, float_of, inner_kernel, kernel, prefer_wide_vectors
from graft.merge.methods.products import add_products_wide

SUM_STRIP = 2048


@kernel
def sample(halves: np.ndarray, shifts: np.ndarray, kinds: np.ndarray, first: int, stride: int, x: np.ndarray) -> None:
    """Fills `x` with every `stride`th value of a block, from `first` on."""
    taken = np.empty(2 * x.shape[1], np.uint16)
    for i in range(len(x)):
        row = halves[i, shifts[i] :]
        for j in range(x.shape[1]):
            at = first + j * stride
            if kinds[i] == F32:
                taken[2 * j], taken[2 * j + 1] = row[2 * at], row[2 * at + 1]
            else:
                taken[j] = row[at]
        widen_row(taken, kinds[i], x[i])


@kernel
def add_gram(
    halves: np.ndarray,
    shifts: np.ndarray,
    kinds: np.ndarray,
    peaks: np.ndarray,
    count: int,
    tile: int,
    from_base: bool,
    interleave: int,
    room: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Does what `GramSum` does to each tile of a block. `room` holds a strip of each input."""
    upcoming = np.empty(len(kinds), np.int64)
    for first in range(0, count, tile):
        stop = min(first + tile, count)
        for start in range(first, stop, STRIP):
            length = min(STRIP, stop - start)
            x = room[: len(kinds) * length].reshape(len(kinds), length)
            widen(halves, shifts, kinds, start, x, peaks)
            if from_base:
                x = deltas(x)
            for i in range(len(kinds)):
                place = i * halves.shape[1] + shifts[i] + (start + length) * (2 if kinds[i] == F32 else 1)
                upcoming[i] = np.int64(halves.ctypes.data) + 2 * place
            add_products_wide(x, gram, interleave, upcoming)


@kernel
def sum_block(
    halves: np.ndarray,
    shifts: np.ndarray,
    kinds: np.ndarray,
    peaks: np.ndarray,
    count: int,
    weights: np.ndarray,
    from_base: bool,
    out_kind: int,
    out: np.ndarray,
) -> int:
    """Does what `WeightedSum` and then `narrow` do, for a block."""
    prefer_wide_vectors()
    rows, peak = np.empty((3, SUM_STRIP), float32), 0
    fours = 0  # how many inputs can be taken four at a time
    while not from_base and fours < len(kinds) and kinds[fours] == BF16:
        fours += 1
    fours -= fours % 4
    for start in range(0, count, SUM_STRIP):
        length = min(SUM_STRIP, count - start)
        total, base, row = rows[0, :length], rows[1, :length], rows[2, :length]
        total[:] = -0.0  # which, unlike 0, keeps the sign of a zero that is added to it
        for i in range(0, fours, 4):
            _add_four(halves, shifts, i, start, weights, total, peaks)
        for i in range(fours, len(kinds)):
            stored, weight = halves[i, shifts[i] + start * (2 if kinds[i] == F32 else 1) :], weights[i - from_base]
            peaks[i] = max(peaks[i], widen_row(stored, kinds[i], base if from_base and i == 0 else row))
            if not from_base:
                for j in range(length):
                    total[j] += weight * row[j]
            elif i > 0:
                for j in range(length):
                    total[j] += weight * (row[j] - base[j])
        if from_base:
            for j in range(length):
                total[j] += base[j]
        peak = max(peak, narrow(total, out_kind, out[start * (2 if out_kind == F32 else 1) :]))
    return peak


@inner_kernel
def _add_four(
    halves: np.ndarray, shifts: np.ndarray, i: int, start: int, w: np.ndarray, total: np.ndarray, peaks: np.ndarray
) -> None:
    """Adds four bfloat16 inputs. Memory delivers four streams faster than one."""
    prefer_wide_vectors()
    a, b = halves[i, shifts[i] + start :], halves[i + 1, shifts[i + 1] + start :]
    c, d = halves[i + 2, shifts[i + 2] + start :], halves[i + 3, shifts[i + 3] + start :]
    wa, wb, wc, wd = w[i], w[i + 1], w[i + 2], w[i + 3]
    pa, pb, pc, pd = peaks[i], peaks[i + 1], peaks[i + 2], peaks[i + 3]
    for j in range(len(total)):
        xa, xb, xc, xd = uint32(a[j] << 16), uint32(b[j] << 16), uint32(c[j] << 16), uint32(d[j] << 16)
        total[j] = total[j] + wa * float_of(xa) + wb * float_of(xb) + wc * float_of(xc) + wd * float_of(xd)
        pa, pb = max(pa, uint32(xa & 0x7FFFFFFF)), max(pb, uint32(xb & 0x7FFFFFFF))
        pc, pd = max(pc, uint32(xc & 0x7FFFFFFF)), max(pd, uint32(xd & 0x7FFFFFFF))
    peaks[i], peaks[i + 1], peaks[i + 2], peaks[i + 3] = pa, pb, pc, pd
