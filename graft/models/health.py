"""What makes a stored value bad. Merging, inspecting and healing all go by this."""

import math
from collections.abc import Sequence

import numpy as np

from graft.weights.header import Tensor

ABSURD_RATIO = 1000
LEAST_SCALE = 0.01  # keeps a bias that grew from nearly zero from looking absurd
SAMPLE_VALUES = 2048


def absurd_above(name: str, sample: np.ndarray, other_peaks: Sequence[float], ratio: float = ABSURD_RATIO) -> float:
    """The largest magnitude that is believable in a tensor, given a sample of it and its peaks in related models.

    Real outlier weights reach thousands of times their tensor's median, but stay in the hundreds, and fine-tunes of
    one base share them. The 99th percentile gives the closer bound, and the median holds when whole rows are damaged.
    """
    scale = math.inf
    sizes = np.sort(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    if len(sizes) and not name.endswith(("running_var", "running_mean")):  # statistics of activations have any size
        last = len(sizes) - 1
        scale = min(max(float(sizes[last * 99 // 100]), 1), max(float(sizes[last // 2]), 10))
    if sound := sorted(filter(math.isfinite, other_peaks)):
        scale = min(scale, max(sound[(len(sound) - 1) // 2], LEAST_SCALE))
    return ratio * scale


def sample_stride(tensor: Tensor) -> int:
    """Shares no factor with the row length, so that the sample visits every column."""
    stride = max(1, tensor.size // SAMPLE_VALUES)
    while math.gcd(stride, tensor.row_size) > 1:
        stride += 1
    return stride
