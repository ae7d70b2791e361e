"""Task vectors pruned at random."""

import numpy as np

from graft.merge.methods.draws import fill_draws
from graft.merge.methods.jit import STRIP, kernel
from graft.merge.methods.method import Tiles
from graft.merge.methods.task_arithmetic import Prune, PrunedTaskArithmetic


class DareLinear(PrunedTaskArithmetic):
    """Keeps each entry with probability `density`, and rescales.

    As in mergekit, rescaling restores the L1 norm, which only on average is the paper's 1/density.
    Yu et al. 2024, "Language models are Super Mario", arXiv:2311.03099.
    """

    is_random = True
    rescale: bool = True

    def pruner(self, tiles: Tiles) -> Prune:
        density = self.density.astype(np.float32)
        return lambda tile, d: _drop(d, tiles.keys[1:], tile.start, density)


class DareTies(DareLinear):
    """DARE, with the sign election of TIES."""

    votes = True


@kernel
def _drop(d: np.ndarray, keys: np.ndarray, start: int, density: np.ndarray) -> None:
    draws = np.empty(STRIP, np.float32)
    for i in range(len(d)):
        for offset in range(0, d.shape[1], STRIP):
            row, chance = d[i, offset : offset + STRIP], density[i]
            fill_draws(keys[i], start + offset, draws[: len(row)])
            for j in range(len(row)):
                row[j] *= np.float32(draws[j] < chance)
