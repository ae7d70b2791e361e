"""The Karcher mean."""

import numpy as np

from graft.merge.methods.algebra import gram_matrix, linear_combination
from graft.merge.methods.method import Combine, Method, Tiles


class Karcher(Method):
    """The direction with the least sum of squared angles to the inputs, at their mean length.

    That direction is a mix of the inputs, so the iteration runs on N coefficients and the Gram matrix alone.
    Karcher 1977, "Riemannian center of mass and mollifier smoothing".
    """

    limits = (("max_iter", 0, 100_000), ("tol", 0, 1))
    max_iter: int = 10
    tol: float = 1e-5

    def passes(self) -> int:
        return 2

    def merge(self, tiles: Tiles) -> Combine:
        if tiles.inputs == 1:
            return linear_combination([1])
        gram = gram_matrix(tiles)
        norms = np.sqrt(gram.diagonal())
        nonzero = norms > max(self.tol, 0)
        weights = np.zeros(tiles.inputs)
        if nonzero.any():
            cosines = gram[np.ix_(nonzero, nonzero)] / np.outer(norms[nonzero], norms[nonzero])
            weights[nonzero] = norms.mean() * self._mean_direction(cosines) / norms[nonzero]
        return linear_combination(weights)

    def _mean_direction(self, cosines: np.ndarray) -> np.ndarray:
        """The coefficients of the mean over the inputs' unit vectors."""

        def length(coefficients: np.ndarray) -> float:
            return np.sqrt(max(coefficients @ cosines @ coefficients, 0))

        count = len(cosines)
        mean = np.full(count, 1 / count)
        mean = mean / length(mean) if length(mean) > self.tol else np.eye(count)[0]
        for _ in range(self.max_iter):
            cosines_to_mean = np.clip(cosines @ mean, -1, 1)
            angles = np.arccos(cosines_to_mean)
            pulling = np.sin(angles) > self.tol  # an input at the mean, or opposite it, pulls in no direction
            pull = np.divide(angles, count * np.sin(angles), out=np.zeros(count), where=pulling)
            tangent = pull - (pull @ cosines_to_mean) * mean
            if (step := length(tangent)) <= self.tol:
                break
            mean = np.cos(step) * mean + np.sin(step) * tangent / step
            mean /= length(mean)
        return mean
