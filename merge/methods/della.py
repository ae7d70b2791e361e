"""Task vectors pruned at random, sparing their larger entries."""

import math

import numpy as np

from graft.merge.methods.draws import fill_draws
from graft.merge.methods.jit import kernel
from graft.merge.methods.method import Tile, Tiles, per_model
from graft.merge.methods.task_arithmetic import Prune, PrunedTaskArithmetic


class DellaLinear(PrunedTaskArithmetic):
    """Keeps an entry with a probability that rises with the rank of its magnitude in its row.

    It runs from density - ε for the smallest to density + ε for the largest. Equal entries share their mean rank.
    Deep et al. 2024, "DELLA-Merging", arXiv:2406.11617.
    """

    is_random = True
    rescale: bool = True
    epsilon: np.ndarray = per_model(0.15)

    def __post_init__(self) -> None:
        room = np.minimum(self.density, 1 - self.density)
        if ((room > 0) & ((self.epsilon >= room) | (self.epsilon < 0))).any():
            raise ValueError("`epsilon` must not be negative, and `density` ± `epsilon` must lie between 0 and 1")

    def unit(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[1:] or shape)

    def pruner(self, tiles: Tiles) -> Prune:
        length, *inner = tiles.shape[1:] or (tiles.size,)
        middle = np.where(self.density > 0, self.density, -1)  # not even a draw of 0 keeps an entry
        spread = np.where((self.density > 0) & (self.density < 1) & (length > 1), self.epsilon, 0)

        def prune(tile: Tile, d: np.ndarray) -> None:
            along_axis_1 = d.reshape(len(d), -1, length, math.prod(inner)).swapaxes(2, 3)
            rows = np.ascontiguousarray(along_axis_1).reshape(len(d), -1, length)
            for i, key in enumerate(tiles.keys[1:]):
                sizes = np.abs(rows[i])
                sizes.sort()
                _drop(rows[i], sizes, key, tile.start, middle[i] - spread[i], middle[i] + spread[i])
            if not np.may_share_memory(rows, d):
                along_axis_1[:] = rows.reshape(along_axis_1.shape)

        return prune


class Della(DellaLinear):
    """DELLA, with the sign election and the averaging of TIES."""

    votes = True
    normalize: bool = True


@kernel
def _drop(
    rows: np.ndarray, sorted_sizes: np.ndarray, key: np.uint64, start: int, min_chance: float, max_chance: float
) -> None:
    """A draw names the rank that an entry must exceed, so one look at the sorted row decides it.

    An entry that equals the one at the nearest rank is taken to have that rank. Over a run of equal entries
    this keeps half of the draws that land in it, as their mean rank would.
    """
    length = rows.shape[1]
    draws, pivots, ranks = np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length, np.int32)
    floor, ranks_per_draw = np.float32(min_chance), np.float32(max(length - 1, 1) / max(max_chance - min_chance, 1e-20))
    for r in range(len(rows)):
        row, sizes = rows[r], sorted_sizes[r]
        fill_draws(key, start + r * length, draws)
        for j in range(length):
            draws[j] = (draws[j] - floor) * ranks_per_draw
            ranks[j] = np.int32(min(max(draws[j] + np.float32(0.5), np.float32(0)), np.float32(length - 1)))
        for j in range(length):
            pivots[j] = sizes[np.uint32(min(ranks[j], length - 1))]
        for j in range(length):
            size = abs(row[j])
            row[j] *= np.float32((size > pivots[j]) | ((size == pivots[j]) & (np.float32(ranks[j]) > draws[j])))
