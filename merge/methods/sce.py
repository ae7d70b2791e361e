"""Select, calculate, erase."""

import numpy as np

from graft.merge.methods.algebra import deltas
from graft.merge.methods.jit import STRIP, kernel, summing_kernel
from graft.merge.methods.method import Combine, Method, Tile, Tiles
from graft.merge.methods.ranking import Cut, Ranking
from graft.merge.methods.task_arithmetic import vote


class Sce(Method):
    """out = b + Σ h_i d_i / Σ h_i, where h_i is d_i's share of the sum of squares.

    Select: of the entries on which the d_i differ, only the share `select_topk` with the most variance is kept.
    Calculate: h is found from those. Erase: at each entry, only the d_i with the sign of Σ d_i count.
    Wan et al. 2024, "FuseChat: knowledge fusion of chat models", arXiv:2408.07990.
    """

    base = "needed"
    limits = (("select_topk", 0, 1),)
    select_topk: float = 1.0
    int8_mask: bool = False  # saves memory in mergekit, and changes no value

    def passes(self) -> int:
        return 4 if self.select_topk < 1 else 2

    def histograms(self) -> int:
        return 1

    def merge(self, tiles: Tiles) -> Combine:
        count = tiles.inputs - 1
        cut = self._most_varied(tiles) if self.select_topk < 1 else None

        def selected(tile: Tile) -> np.ndarray:
            """1 for each selected entry, else 0."""
            if not cut:
                return np.ones(tile.x.shape[1], np.float32)
            cut.zero(tile, variance := _variance(tile.x[1:]), largest=False)
            return (variance[0] > 0).astype(np.float32)

        energy = tiles.total(lambda tile, sums: _add_squares(tile.x, selected(tile), sums), (count,)) / tiles.size
        weights = (energy / energy.sum() if energy.sum() >= 1e-6 else np.full(count, 1 / count)).astype(np.float32)

        def combine(tile: Tile) -> np.ndarray:
            mask = selected(tile)
            agreed, weight = vote(deltas(tile.x), np.ones_like(weights), weights, weights)
            return tile.x[0] + mask * agreed / np.maximum(weight, 1e-6)

        return combine

    def _most_varied(self, tiles: Tiles) -> Cut:
        ranking = Ranking(tiles, lambda tile: _variance(tile.x[1:]), 1)
        varied = ranking.positives()
        kept = (varied.astype(np.float32) * np.float32(self.select_topk)).astype(np.int64).clip(0, varied)
        return ranking.cuts(kept[:, None])[0]


@kernel
def _variance(d: np.ndarray) -> np.ndarray:
    """Over the models, as one row. The base cancels. Measured from the first, so equal entries give exactly zero."""
    variance, mean, count = np.zeros((1, d.shape[1]), np.float32), np.empty(STRIP, np.float32), np.float32(len(d))
    for start in range(0, d.shape[1], STRIP):
        first, squares = d[0, start : start + STRIP], variance[0, start : start + STRIP]
        for j in range(len(first)):
            mean[j] = 0
        for i in range(1, len(d)):
            row = d[i, start : start + STRIP]
            for j in range(len(row)):
                offset = row[j] - first[j]
                mean[j] += offset
                squares[j] += offset * offset
        for j in range(len(first)):
            squares[j] = abs(squares[j] - mean[j] * mean[j] / count) / count
    return variance


@summing_kernel
def _add_squares(x: np.ndarray, mask: np.ndarray, sums: np.ndarray) -> None:
    for start in range(0, x.shape[1], STRIP):
        base, kept = x[0, start : start + STRIP], mask[start : start + STRIP]
        for i in range(1, len(x)):
            row, total = x[i, start : start + STRIP], np.float32(0)
            for j in range(len(row)):
                d = kept[j] * (row[j] - base[j])
                total += d * d
            sums[i - 1] += total
