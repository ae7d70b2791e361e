"""Reinforced agent merging, for the sparse task vectors that reinforcement learning leaves."""

import numpy as np

from graft.merge.methods.algebra import deltas
from graft.merge.methods.jit import kernel
from graft.merge.methods.method import Combine, Method, Tile, Tiles


class Ram(Method):
    """out = b + the mean of the d_i that are active at an entry, which means |d_i| > ε.

    Yuan et al. 2026, "Behavior knowledge merge in reinforced agentic models", arXiv:2601.13572.
    """

    base = "needed"
    limits = (("epsilon", 0, 1),)
    epsilon: float = 1e-5

    def merge(self, tiles: Tiles) -> Combine:
        epsilon, boosts = np.float32(self.epsilon), self._boosts(tiles).astype(np.float32)
        return lambda tile: tile.x[0] + _mean_of_active(deltas(tile.x), epsilon, boosts)

    def _boosts(self, tiles: Tiles) -> np.ndarray:
        return np.ones(tiles.inputs - 1)


class RamPlus(Ram):
    """As RAM, but an entry where model i alone is active is scaled by 1 + r · min(shared_i / unique_i, α).

    Those count the entries where it is active with other models, and alone.
    """

    only_in_last_pass = ("r", "alpha")
    r: float = 0.1
    alpha: float = 0.2

    def passes(self) -> int:
        return 2

    def _boosts(self, tiles: Tiles) -> np.ndarray:
        def count(tile: Tile, counts: np.ndarray) -> None:
            _count_active(deltas(tile.x), np.float32(self.epsilon), counts)

        active, unique = tiles.total(count, (2, tiles.inputs - 1), np.int64)
        return 1 + self.r * np.minimum((active - unique) / np.maximum(unique, max(self.epsilon, 1e-30)), self.alpha)


@kernel
def _num_active(d: np.ndarray, epsilon: np.float32) -> np.ndarray:
    active = np.zeros(d.shape[1], np.float32)
    for i in range(len(d)):
        row = d[i]
        for j in range(len(row)):
            active[j] += np.float32(abs(row[j]) > epsilon)
    return active


@kernel
def _count_active(d: np.ndarray, epsilon: np.float32, counts: np.ndarray) -> None:
    num_active = _num_active(d, epsilon)
    for i in range(len(d)):
        row, active, unique = d[i], 0, 0
        for j in range(len(row)):
            active += abs(row[j]) > epsilon
            unique += (abs(row[j]) > epsilon) & (num_active[j] == np.float32(1))
        counts[0, i] += active
        counts[1, i] += unique


@kernel
def _mean_of_active(d: np.ndarray, epsilon: np.float32, boosts: np.ndarray) -> np.ndarray:
    num_active, total, one = _num_active(d, epsilon), np.zeros(d.shape[1], np.float32), np.float32(1)
    for i in range(len(d)):
        row, boost = d[i], boosts[i]
        for j in range(len(row)):
            value = row[j] * (boost if num_active[j] == one else one)
            total[j] += value if abs(row[j]) > epsilon else np.float32(0)
    for j in range(len(total)):
        total[j] /= max(num_active[j], one)
    return total
