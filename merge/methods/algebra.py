"""The sums and products that several methods share."""

from collections.abc import Sequence

import numpy as np

from graft.merge.methods.jit import kernel, summing_kernel
from graft.merge.methods.method import Combine, Tile, Tiles

STRIP = 1024  # values that a kernel's running arrays hold, so that they stay in the first-level cache


@kernel
def deltas(x: np.ndarray) -> np.ndarray:
    """Subtracts the base x[0] from the other inputs, in place, and returns those."""
    base = x[0]
    for i in range(1, len(x)):
        row = x[i]
        for j in range(len(row)):
            row[j] -= base[j]
    return x[1:]


def vectors(tile: Tile, from_base: bool) -> np.ndarray:
    """The task vectors, or with no base the inputs themselves."""
    return deltas(tile.x) if from_base else tile.x


def gram_matrix(tiles: Tiles, from_base: bool = False) -> np.ndarray:
    """One pass for the dot products of all pairs of inputs, or of their differences from the base."""
    count = tiles.inputs - 1 if from_base else tiles.inputs
    lower = tiles.total(lambda tile, gram: _add_products(vectors(tile, from_base), gram), (count, count))
    return np.tril(lower) + np.tril(lower, -1).T


def linear_combination(weights: Sequence[float] | np.ndarray, from_base: bool = False) -> Combine:
    """Σ w_i x_i, or b + Σ w_i (x_i - b)."""
    w = np.asarray(weights, np.float32)
    if from_base:
        return lambda tile: weighted_sum(deltas(tile.x), w) + tile.x[0]
    return lambda tile: weighted_sum(tile.x, w)


@kernel
def weighted_sum(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = np.empty(x.shape[1], np.float32)
    for start in range(0, len(out), STRIP):
        total, row = out[start : start + STRIP], x[0, start : start + STRIP]
        weight = weights[0]
        for j in range(len(total)):
            total[j] = weight * row[j]
        for i in range(1, len(x)):
            weight, row = weights[i], x[i, start : start + STRIP]
            for j in range(len(total)):
                total[j] += weight * row[j]
    return out


@summing_kernel
def _add_products(x: np.ndarray, gram: np.ndarray) -> None:
    """Fills the lower triangle, three rows by three at a time so that each load serves three products.

    Strips are summed in float32 and added up in float64.
    """
    last = len(x) - 1
    sums = np.empty(9, np.float32)
    for start in range(0, x.shape[1], STRIP):
        stop = start + STRIP
        for i in range(0, len(x), 3):
            a, b, c = x[i, start:stop], x[min(i + 1, last), start:stop], x[min(i + 2, last), start:stop]
            for k in range(0, i + 1, 3):
                p, q, r = x[k, start:stop], x[min(k + 1, last), start:stop], x[min(k + 2, last), start:stop]
                ap = aq = ar = bp = bq = br = cp = cq = cr = np.float32(0)
                for j in range(len(a)):
                    ap, aq, ar = ap + a[j] * p[j], aq + a[j] * q[j], ar + a[j] * r[j]
                    bp, bq, br = bp + b[j] * p[j], bq + b[j] * q[j], br + b[j] * r[j]
                    cp, cq, cr = cp + c[j] * p[j], cq + c[j] * q[j], cr + c[j] * r[j]
                sums[0], sums[1], sums[2], sums[3], sums[4] = ap, aq, ar, bp, bq
                sums[5], sums[6], sums[7], sums[8] = br, cp, cq, cr
                for row in range(min(3, len(x) - i)):
                    for column in range(min(3, len(x) - k)):
                        gram[i + row, k + column] += sums[3 * row + column]


def last_axis(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1
