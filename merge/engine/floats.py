"""Conversions between stored floats and float32, done on their bits so that they vectorize on any CPU."""

import numpy as np
from numpy import float32, uint16, uint32

from graft.merge.methods.jit import bits_of, float_of, inner_kernel, kernel, prefer_wide_vectors

BF16, F16, F32 = range(3)
KINDS = {"BF16": BF16, "F16": F16, "F32": F32}
# The smallest magnitude that rounds to infinity.
OVERFLOW = {"F16": 65520.0, "BF16": 2.0**128 - 2.0**119}


@inner_kernel
def widen(
    halves: np.ndarray, shifts: np.ndarray, kinds: np.ndarray, start: int, x: np.ndarray, peaks: np.ndarray
) -> None:
    """Fills each row of `x` from the same row of a `Block`, and raises `peaks` to its largest magnitude.

    Peaks are kept as bits, which order like the magnitudes and put NaN above infinity.
    """
    for i in range(len(x)):
        first = shifts[i] + (2 * start if kinds[i] == F32 else start)
        peaks[i] = max(peaks[i], widen_row(halves[i, first:], kinds[i], x[i]))


@inner_kernel
def widen_row(halves: np.ndarray, kind: int, row: np.ndarray) -> uint32:
    """Fills `row` from the start of `halves` (uint16), and returns the bits of its largest magnitude."""
    prefer_wide_vectors()
    peak = uint32(0)
    if kind == BF16:
        for j in range(len(row)):
            row[j] = float_of(uint32(halves[j] << 16))
            peak = max(peak, uint32(uint32(halves[j] << 16) & 0x7FFFFFFF))
    elif kind == F16:
        for j in range(len(row)):
            size = bits_of(float_of(uint32((halves[j] & 0x7FFF) << 13)) * float32(2.0**112))
            size = uint32(size | 0x7F800000) if size >= 0x47800000 else size
            row[j] = float_of(uint32(size | uint32((halves[j] & 0x8000) << 16)))
            peak = max(peak, size)
    else:
        words = halves[: 2 * len(row)].view(uint32)
        for j in range(len(row)):
            row[j] = float_of(words[j])
            peak = max(peak, uint32(words[j] & 0x7FFFFFFF))
    return peak


@kernel
def round_to(values: np.ndarray, kind: int) -> None:
    """Rounds float32 values, in place, to the precision of a 16-bit type."""
    dropped = uint32(16 if kind == BF16 else 13)
    half, min_normal = uint32((1 << (dropped - 1)) - 1), float32(0 if kind == BF16 else 2.0**-14)
    for j in range(len(values)):
        value, bits = values[j], bits_of(values[j])
        normal = float_of(uint32(uint32(bits + half + ((bits >> dropped) & 1)) >> dropped << dropped))
        subnormal = (value + float32(0.75)) - float32(0.75)  # sums near 0.75 are spaced like float16's subnormals
        values[j] = subnormal if abs(value) < min_normal else normal


@kernel
def narrow(values: np.ndarray, kind: int, out: np.ndarray) -> int:
    """Rounds to nearest even into `out` (uint16), and returns the bits of the largest magnitude."""
    peak = uint32(0)
    for j in range(len(values)):
        peak = max(peak, uint32(bits_of(values[j]) & 0x7FFFFFFF))
    if kind == BF16:
        for j in range(len(values)):
            bits = bits_of(values[j])
            out[j] = uint16(uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    elif kind == F16:
        for j in range(len(values)):
            bits = bits_of(values[j])
            size = uint32(bits & 0x7FFFFFFF)
            normal = uint32(size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13
            subnormal = bits_of(float_of(size) + float32(0.5))
            out[j] = uint16(uint32(subnormal if size < 0x38800000 else normal) | ((bits >> 16) & 0x8000))
    else:
        words = out.view(uint32)
        for j in range(len(values)):
            words[j] = bits_of(values[j])
    return int(peak)
