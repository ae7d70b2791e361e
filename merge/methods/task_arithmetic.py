"""Sums of task vectors: the differences d_i between fine-tunes and their base."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from graft.merge.methods.algebra import deltas, linear_combination, weighted_sum
from graft.merge.methods.jit import STRIP, kernel, summing_kernel
from graft.merge.methods.method import Combine, Limits, Method, Tile, Tiles, per_model

Prune = Callable[[Tile, np.ndarray], None]  # zeroes entries of the tile's task vectors


class TaskArithmetic(Method):
    """out = b + λ·Σ w_i d_i, with the sum divided by Σ w_i if `normalize`.

    Ilharco et al. 2023, "Editing models with task arithmetic", arXiv:2212.04089.
    """

    base = "needed"
    only_in_last_pass = ("weight", "normalize", "lambda_")
    weight: np.ndarray = per_model()
    normalize: bool = False
    lambda_: float = 1.0
    int8_mask: bool = False  # saves memory in mergekit, and changes no value

    def merge(self, tiles: Tiles) -> Combine:
        return linear_combination(self._shares(), from_base=True)

    def _shares(self) -> np.ndarray:
        total = self.weight.sum()
        return self.lambda_ * self.weight / (total if self.normalize and abs(total) >= 1e-8 else 1)


class PrunedTaskArithmetic(TaskArithmetic):
    """Task arithmetic on vectors that keep only a share `density` of their entries.

    `rescale` gives a pruned vector its L1 norm back. With a vote, each entry takes the sign of Σ w_i d_i,
    and only the models that agree with it count.
    """

    votes = False
    limits: ClassVar[Limits] = (("density", 0, 1),)
    density: np.ndarray = per_model(1.0)
    rescale: bool = False

    def pruner(self, tiles: Tiles) -> Prune:
        raise NotImplementedError

    def passes(self) -> int:
        return 2 if self.rescale else 1

    def merge(self, tiles: Tiles) -> Combine:
        prune: Prune = self.pruner(tiles) if (self.density < 1).any() else lambda tile, d: None
        gain = self._l1_ratios(tiles, prune) if self.rescale else 1
        scales = (gain * (self.weight if self.votes else self._shares())).astype(np.float32)
        weights = self.weight.astype(np.float32)

        def combine(tile: Tile) -> np.ndarray:
            d = deltas(tile.x)
            prune(tile, d)
            if not self.votes:
                return tile.x[0] + weighted_sum(d, scales)
            agreed, weight = vote(d, scales, scales, weights)
            if self.normalize:
                agreed /= weight + (weight == 0)  # where no model agrees, the sum is zero already
            return tile.x[0] + self.lambda_ * agreed

        return combine

    def _l1_ratios(self, tiles: Tiles, prune: Prune) -> np.ndarray:
        def add_norms(tile: Tile, norms: np.ndarray) -> None:
            d = deltas(tile.x)
            _add_l1_norms(d, norms[0])
            prune(tile, d)
            _add_l1_norms(d, norms[1])

        whole, pruned = tiles.total(add_norms, (2, len(self.weight)))
        return np.divide(whole, pruned, out=np.ones_like(whole), where=np.minimum(whole, pruned) >= 1e-7)


@kernel
def vote(
    d: np.ndarray, vote_weights: np.ndarray, scales: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Elects a sign for each entry, that of Σ vote_weight_i·d_i.

    Returns Σ scale_i·d_i and Σ weight_i over the models that agree with it.
    """
    agreed, weight = np.zeros(d.shape[1], np.float32), np.zeros(d.shape[1], np.float32)
    election = np.empty(STRIP, np.float32)
    zero = np.float32(0)
    for start in range(0, d.shape[1], STRIP):
        values, shares = agreed[start : start + STRIP], weight[start : start + STRIP]
        for j in range(len(values)):
            election[j] = 0
        for i in range(len(d)):
            row, vote_weight = d[i, start : start + STRIP], vote_weights[i]
            for j in range(len(row)):
                election[j] += vote_weight * row[j]
        for i in range(len(d)):
            row, vote_weight, scale, share = d[i, start : start + STRIP], vote_weights[i], scales[i], weights[i]
            for j in range(len(row)):
                value = row[j]
                agrees = (vote_weight * value != zero) & ((vote_weight * value > zero) == (election[j] >= zero))
                values[j] += scale * value if agrees else zero
                shares[j] += share if agrees else zero
    return agreed, weight


@summing_kernel
def _add_l1_norms(d: np.ndarray, norms: np.ndarray) -> None:
    for i in range(len(d)):
        for start in range(0, d.shape[1], STRIP):
            row, total = d[i, start : start + STRIP], np.float32(0)
            for j in range(len(row)):
                total += abs(row[j])
            norms[i] += total
