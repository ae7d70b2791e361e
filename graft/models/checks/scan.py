"""One pass over a tensor at about the speed of reading it, and a closer look if that shows anything."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graft.models import tensor_names
from graft.models.folder import Model
from graft.models.health import absurd_above, sample_stride
from graft.models.quantized import fp8_block
from graft.weights.dtypes import NUMPY, is_float
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

CACHED_BYTES = 2 << 20  # a block is still in the CPU's cache when it is searched
# In these types the bits after the sign order like the magnitudes, with NaN above infinity.
_ORDERED = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


@dataclass(frozen=True)
class Scan:
    tensor: Tensor
    peak: float  # the largest magnitude, or NaN if there is one
    sample: np.ndarray  # from evenly spaced places

    def bound(self, others: Sequence["Scan"]) -> float:
        """`others` are the same tensor in related models."""
        return absurd_above(self.tensor.name, self.sample, [other.peak for other in others])

    def is_sound(self, bound: float) -> bool:
        return math.isfinite(self.peak) and self.peak <= bound


def judged_weights(model: Model) -> Checkpoint:
    """FP8 blocks are judged with their scales applied, and other quantized models as they are stored."""
    return model.weights if fp8_block(model.stored_config) else model.stored


def can_be_bad(tensor: Tensor) -> bool:
    return (
        is_float(tensor.dtype)
        and tensor.dtype in NUMPY
        and bool(tensor.size)
        and not tensor_names.is_mask_value(tensor.name)
    )


def scan(weights: Checkpoint, name: str) -> Scan:
    tensor, kind = weights.tensors[name], NUMPY[weights.tensors[name].dtype]
    stride, top, samples = sample_stride(tensor), 0, []
    for start, values in _cached_blocks(weights, tensor):
        samples.append(values[-start % stride :: stride].copy())
        top = max(top, _peak_bits(values if tensor.dtype in _ORDERED else values.astype(np.float32)))
    if tensor.dtype not in _ORDERED:
        kind = NUMPY["F32"]
    peak = np.array([top], f"u{kind.itemsize}").view(kind)
    return Scan(tensor, float(widened(peak)[0]), widened(np.concatenate(samples)))


def _cached_blocks(weights: Checkpoint, tensor: Tensor) -> Iterator[tuple[int, np.ndarray]]:
    buffer = np.empty(min(tensor.size, CACHED_BYTES // NUMPY[tensor.dtype].itemsize), NUMPY[tensor.dtype])
    for start in range(0, tensor.size, len(buffer)):
        stop = min(tensor.size, start + len(buffer))
        yield start, weights.read_flat(tensor.name, start, stop, buffer[: stop - start])


def _peak_bits(values: np.ndarray) -> int:
    """As signed integers the greatest is the greatest positive value, and as unsigned the most negative one."""
    magnitude = (1 << (8 * values.itemsize - 1)) - 1
    return max(int(values.view(f"{sign}{values.itemsize}").max()) & magnitude for sign in "iu")


def widened(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(np.float64)


def is_bad(values: np.ndarray, bound: float) -> np.ndarray:
    sizes = np.abs(widened(values))
    return ~np.isfinite(sizes) | (sizes > bound)


def place_in(tensor: Tensor, position: int) -> list[int]:
    return [int(index) for index in np.unravel_index(position, tensor.shape)]
