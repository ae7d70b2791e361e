"""What the first pass learns about a tensor's inputs, for the health check and for the distances between models."""

from dataclasses import dataclass, field

import numpy as np

from graft.merge.engine.tensor_plan import TensorPlan
from graft.models.health import find_fault


@dataclass(frozen=True, order=True)
class BadTensor:
    """An input model's tensor that cannot be merged."""

    model: int
    tensor: str
    problem: str  # completes "<tensor> holds ..."
    is_absurd: bool = field(default=False, compare=False)  # finite, so a higher `absurd_ratio` would accept it


@dataclass(frozen=True)
class InputStats:
    """A summary of one tensor, or of a part of it, in each input."""

    peaks: np.ndarray  # each input's largest magnitude, NaN if it holds one
    samples: np.ndarray  # [inputs, values], from the same evenly spaced places in each

    @staticmethod
    def joined(parts: list["InputStats"]) -> "InputStats":
        return InputStats(np.max([part.peaks for part in parts], axis=0), np.hstack([part.samples for part in parts]))

    def bad_tensors(self, plan: TensorPlan, absurd_ratio: float) -> dict[int, BadTensor]:
        """Returns the inputs that fail the health check, by their position in `plan.sources`."""
        peaks, bad = self.peaks.tolist(), {}
        for i, source in enumerate(plan.sources):
            name = source.tensor.name
            if fault := find_fault(name, peaks[i], self.samples[i], peaks[:i] + peaks[i + 1 :], absurd_ratio):
                bad[i] = BadTensor(source.model, name, fault.text, is_absurd=fault.kind == "absurd")
        return bad
