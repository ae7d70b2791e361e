"""Task vectors pruned by magnitude."""

import numpy as np

from graft.merge.methods.algebra import deltas
from graft.merge.methods.method import Tile, Tiles, per_model
from graft.merge.methods.ranking import Ranking
from graft.merge.methods.task_arithmetic import Prune, PrunedTaskArithmetic


class _ByMagnitude(PrunedTaskArithmetic):
    def passes(self) -> int:
        ranking_passes = 2 if (self.density < 1).any() else 0
        return super().passes() + ranking_passes

    def histograms(self) -> int:
        return 3

    def _ranking(self, tiles: Tiles) -> Ranking:
        return Ranking(tiles, lambda tile: deltas(tile.x), len(self.weight))


class Ties(_ByMagnitude):
    """Keeps each vector's largest entries, elects a sign for each entry, and averages the vectors that agree.

    Yadav et al. 2023, "TIES-Merging: resolving interference when merging models", arXiv:2306.01708.
    """

    votes = True
    normalize: bool = True

    def pruner(self, tiles: Tiles) -> Prune:
        kept = np.maximum(_share_of(tiles, self.density), self.density > 0)
        [cut] = self._ranking(tiles).cuts(kept[:, None])
        return lambda tile, d: cut.zero(tile, d, largest=False)


class Breadcrumbs(_ByMagnitude):
    """Drops each vector's largest entries, a share `gamma`, and keeps the next largest, a share `density`.

    Where the two add up to more than 1, fewer are dropped.
    Davari and Belilovsky 2024, "Model breadcrumbs", arXiv:2312.06795.
    """

    limits = (("density", 0, 1), ("gamma", 0, 1))
    gamma: np.ndarray = per_model(0.01)

    def pruner(self, tiles: Tiles) -> Prune:
        kept = _share_of(tiles, self.density)
        outliers = np.minimum(_share_of(tiles, self.gamma), tiles.size - kept)
        lower, upper = self._ranking(tiles).cuts(np.stack([outliers + kept, outliers], axis=1))

        def prune(tile: Tile, d: np.ndarray) -> None:
            lower.zero(tile, d, largest=False)
            upper.zero(tile, d, largest=True)

        return prune


class BreadcrumbsTies(Breadcrumbs):
    """Breadcrumbs, with the sign election of TIES."""

    votes = True


def _share_of(tiles: Tiles, shares: np.ndarray) -> np.ndarray:
    return (shares.clip(0, 1) * tiles.size).astype(np.int64)
