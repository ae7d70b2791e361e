"""The one health check of stored values. Merge, inspect and heal all use it.

A tensor is summed up by its peak (its largest magnitude) and by a sample of its values. These tell whether it holds a
NaN, an infinity or an absurdly large value, and how far it lies from the same tensor in other models.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graft.models import tensor_names
from graft.weights.dtypes import NUMPY, is_float
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

ABSURD_RATIO = 1000
LEAST_SCALE = 0.01  # keeps a bias that grew from nearly zero from looking absurd
SAMPLE_VALUES = 2048
CACHED_BYTES = 2 << 20  # a block is still in the CPU's cache when it is searched
HEAL_FIX = "Run `graft heal`, with the model that this one came from as --reference if you have it."

# In these types the bits after the sign order like the magnitudes, with NaN above infinity.
_ORDERED = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


@dataclass(frozen=True)
class Fault:
    """What is wrong with a tensor's values."""

    kind: Literal["nan", "inf", "absurd"]
    text: str  # completes "<tensor> holds ..."
    bound: float  # the largest magnitude that is believable in this tensor


@dataclass(frozen=True)
class TensorStats:
    tensor: Tensor
    peak: float  # the largest magnitude, or NaN if the tensor holds one
    sample: np.ndarray  # from evenly spaced places

    def fault(self, relatives: Sequence["TensorStats"] = ()) -> Fault | None:
        """Judges the tensor. `relatives` are the same tensor in related models."""
        return find_fault(self.tensor.name, self.peak, self.sample, [relative.peak for relative in relatives])


def find_fault(
    name: str, peak: float, sample: np.ndarray, other_peaks: Sequence[float], ratio: float = ABSURD_RATIO
) -> Fault | None:
    """Judges a tensor by its peak, a sample of it, and its peaks in related models. Returns None if it is healthy."""
    if is_small(peak, ratio):
        return None
    bound = absurd_above(name, sample, other_peaks, ratio)
    if math.isnan(peak):
        return Fault("nan", "a NaN", bound)
    if math.isinf(peak):
        return Fault("inf", "an inf", bound)
    if peak > bound:
        return Fault("absurd", f"a value of size {peak:.3g}, where anything over {bound:.3g} is absurd", bound)
    return None


def is_small(peak: float, ratio: float = ABSURD_RATIO) -> bool:
    """Tells whether a peak is believable in any tensor. NaN is not."""
    return math.isfinite(peak) and peak <= ratio * LEAST_SCALE


def absurd_above(name: str, sample: np.ndarray, other_peaks: Sequence[float], ratio: float = ABSURD_RATIO) -> float:
    """Returns the largest believable magnitude in a tensor, given a sample of it and its peaks in related models.

    Real outlier weights reach thousands of times their tensor's median, but stay in the hundreds, and fine-tunes of
    one base share them. The 99th percentile gives the closer bound, and the median holds when whole rows are damaged.
    """
    scale = math.inf
    sizes = np.sort(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    if len(sizes) and not name.endswith(("running_var", "running_mean")):  # statistics of activations have any size
        last = len(sizes) - 1
        scale = min(max(float(sizes[last * 99 // 100]), 1), max(float(sizes[last // 2]), 10))
    if finite := sorted(filter(math.isfinite, other_peaks)):
        scale = min(scale, max(finite[(len(finite) - 1) // 2], LEAST_SCALE))
    return ratio * scale


def squared_distances(samples: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Estimates ‖x_i - x_k‖² and (‖x_i‖² + ‖x_k‖²) / 2 for each pair of tensors of `size` values.

    `samples` is [tensors, values], taken from the same places in each tensor.
    """
    scaled = samples.astype(float) * math.sqrt(size / samples.shape[1])
    squares = np.einsum("ij,ij->i", scaled, scaled)
    scaled -= scaled[0]
    gram = scaled @ scaled.T
    apart = np.maximum(np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram, 0)
    return apart, np.add.outer(squares, squares) / 2


def sample_stride(tensor: Tensor) -> int:
    """Returns the step between samples. It shares no factor with the row length, so every column is visited."""
    stride = max(1, tensor.size // SAMPLE_VALUES)
    while math.gcd(stride, tensor.row_size) > 1:
        stride += 1
    return stride


def is_checkable(tensor: Tensor) -> bool:
    """Tells whether the tensor holds floats that can be read and judged."""
    readable = is_float(tensor.dtype) and tensor.dtype in NUMPY
    return readable and tensor.size > 0 and not tensor_names.is_mask_value(tensor.name)


def scan(weights: Checkpoint, name: str) -> TensorStats:
    """Finds a tensor's peak and sample in one pass, at about the speed of reading it."""
    tensor = weights.tensors[name]
    is_ordered = tensor.dtype in _ORDERED
    stride, top, samples = sample_stride(tensor), 0, []
    for start, values in _cached_blocks(weights, tensor):
        samples.append(values[-start % stride :: stride].copy())
        top = max(top, _peak_bits(values if is_ordered else values.astype(np.float32)))
    peak = _magnitude(top, NUMPY[tensor.dtype if is_ordered else "F32"])
    return TensorStats(tensor, peak, as_float64(np.concatenate(samples)))


def is_finite(values: np.ndarray, dtype: str) -> bool:
    """Tells whether a block holds no NaN and no infinity. It is many times faster than NumPy on 16-bit floats."""
    if dtype not in _ORDERED:
        return bool(np.isfinite(values).all())
    return math.isfinite(_magnitude(_peak_bits(values), values.dtype))


def is_bad(values: np.ndarray, bound: float) -> np.ndarray:
    """Marks the values that are not finite, or larger in magnitude than `bound`."""
    sizes = np.abs(as_float64(values))
    return ~np.isfinite(sizes) | (sizes > bound)


def as_float64(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(np.float64)


def _cached_blocks(weights: Checkpoint, tensor: Tensor) -> Iterator[tuple[int, np.ndarray]]:
    buffer = np.empty(min(tensor.size, CACHED_BYTES // NUMPY[tensor.dtype].itemsize), NUMPY[tensor.dtype])
    for start in range(0, tensor.size, len(buffer)):
        stop = min(tensor.size, start + len(buffer))
        yield start, weights.read_flat(tensor.name, start, stop, buffer[: stop - start])


def _magnitude(bits: int, dtype: np.dtype) -> float:
    return float(as_float64(np.array([bits], f"u{dtype.itemsize}").view(dtype))[0])


def _peak_bits(values: np.ndarray) -> int:
    """Returns the bits of the largest magnitude.

    Read as signed integers, the greatest is the greatest positive value. Read as unsigned, it is the most negative one.
    """
    magnitude = (1 << (8 * values.itemsize - 1)) - 1
    return max(int(values.view(f"{sign}{values.itemsize}").max()) & magnitude for sign in "iu")
