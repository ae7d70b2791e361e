"""What the first pass learns about the donors: whether their values are sound, and how far apart they are."""

import math
from dataclasses import dataclass

import numpy as np

from graft.merge.engine.tensor_plan import TensorPlan
from graft.models.health import LEAST_SCALE, absurd_above


@dataclass(frozen=True, order=True)
class BadTensor:
    donor: int
    tensor: str
    problem: str  # completes "<tensor> holds ..."


@dataclass(frozen=True)
class InputStats:
    peaks: np.ndarray  # each input's largest magnitude, NaN if it holds one
    sample: np.ndarray  # [inputs, values], from the same evenly spaced places in each

    @staticmethod
    def joined(surveys: list["InputStats"]) -> "InputStats":
        return InputStats(
            np.max([each.peaks for each in surveys], axis=0), np.hstack([each.sample for each in surveys])
        )

    def findings(self, plan: TensorPlan, ratio: float) -> dict[int, BadTensor]:
        """By the input's place in the plan."""
        peaks = self.peaks.tolist()
        found = {}
        for i, (source, peak) in enumerate(zip(plan.sources, peaks, strict=True)):
            if problem := _problem(source.tensor.name, peak, peaks[:i] + peaks[i + 1 :], self.sample[i], ratio):
                found[i] = BadTensor(source.donor, source.tensor.name, problem)
        return found

    def distances(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Estimates of ‖x_i - x_k‖² and of (‖x_i‖² + ‖x_k‖²) / 2."""
        sample = self.sample.astype(float) * math.sqrt(size / self.sample.shape[1])
        squares = np.einsum("ij,ij->i", sample, sample)
        sample -= sample[0]
        gram = sample @ sample.T
        apart = np.maximum(np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram, 0)
        return apart, np.add.outer(squares, squares) / 2


def _problem(name: str, peak: float, others: list[float], sample: np.ndarray, ratio: float) -> str | None:
    if not math.isfinite(peak):
        return "a NaN" if math.isnan(peak) else "an inf"
    if peak > ratio * LEAST_SCALE and peak > (bound := absurd_above(name, sample, others, ratio)):
        return f"a value of size {peak:.3g}, where anything over {bound:.3g} is absurd"
    return None
