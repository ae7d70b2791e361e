"""The sums and products that several methods share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graft.merge.methods.jit import STRIP, kernel
from graft.merge.methods.method import Combine, Tile, Tiles
from graft.merge.methods.products import NOTHING_UPCOMING, add_products_wide, wide_interleave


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


@dataclass(frozen=True)
class GramSum:
    """Adds a tile to the lower triangle of a Gram matrix. The engine has a faster way to do the same."""

    from_base: bool

    def __call__(self, tile: Tile, gram: np.ndarray) -> None:
        add_products_wide(vectors(tile, self.from_base), gram, wide_interleave(), NOTHING_UPCOMING)


@dataclass(frozen=True)
class WeightedSum:
    """Combines a tile's inputs with fixed weights. The engine has a faster way to do the same."""

    weights: np.ndarray
    from_base: bool

    def __call__(self, tile: Tile) -> np.ndarray:
        total = weighted_sum(vectors(tile, self.from_base), self.weights)
        return total + tile.x[0] if self.from_base else total


def gram_matrix(tiles: Tiles, from_base: bool = False) -> np.ndarray:
    """One pass for the dot products of all pairs of inputs, or of their differences from the base."""
    count = tiles.inputs - 1 if from_base else tiles.inputs
    lower = tiles.total(GramSum(from_base), (count, count), fixed=True)
    return np.tril(lower) + np.tril(lower, -1).T


def linear_combination(weights: Sequence[float] | np.ndarray, from_base: bool = False) -> Combine:
    """Σ w_i x_i, or b + Σ w_i (x_i - b)."""
    return WeightedSum(np.asarray(weights, np.float32), from_base)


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


def last_axis(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1
