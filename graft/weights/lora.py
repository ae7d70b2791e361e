"""One LoRA update, a few rows at a time: V = W + scale * B @ A.

Hu et al. 2021, arXiv:2106.09685. DoRA (Liu et al. 2024, arXiv:2402.09353) then gives each output's weights
a learned norm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graft.weights.reader import BLOCK_VALUES, Checkpoint, float_rows

# BLAS rounds a row differently in products of different heights, so rows are always multiplied in the same groups.
GROUP = 16


@dataclass
class Lora:
    adapter: Checkpoint
    a: str  # [rank, inputs]
    b: str  # [outputs, rank]
    magnitude: str | None  # [outputs]
    scale: float
    transposed: bool  # whether W is stored as [inputs, outputs]
    # The factors of fused experts hold them all: A is [experts * rank, inputs], and B is [outputs, rank * experts].
    expert: int = 0
    num_experts: int = 1
    _column_norms: np.ndarray | None = None

    def apply(self, weight: Callable[[range], np.ndarray], rows: range) -> np.ndarray:
        """Computes these rows of the result. `weight` gives rows of W."""
        values = weight(rows) + self._update(rows)
        if self.magnitude and self.transposed:
            values *= float_rows(self.adapter, self.magnitude).ravel() / self._norms(weight, values.shape[1])
        elif self.magnitude:
            norms = np.linalg.norm(values, axis=1, keepdims=True)
            values *= float_rows(self.adapter, self.magnitude).reshape(-1, 1)[rows.start : rows.stop] / norms
        return values

    @property
    def _height(self) -> int:
        return self.adapter.tensors[self.a].shape[1] if self.transposed else self.adapter.tensors[self.b].shape[0]

    def _update(self, rows: range) -> np.ndarray:
        # The factors are read anew each time, so that memory does not grow with the number of adapters.
        skip = rows.start % GROUP
        first, last = rows.start - skip, min(self._height, rows.stop + -rows.stop % GROUP)
        rank = self.adapter.tensors[self.a].shape[0] // self.num_experts
        a_rows = range(self.expert * rank, (self.expert + 1) * rank)
        right = self._b_rows().T if self.transposed else float_rows(self.adapter, self.a, a_rows)
        left = np.zeros((last - first + -last % GROUP, len(right)), np.float32)
        if self.transposed:
            for column, row in enumerate(a_rows):
                at = row * self._height
                left[: last - first, column] = self.adapter.read_flat(self.a, at + first, at + last)
        else:
            left[: last - first] = self._b_rows(range(first, last))
        update = (left.reshape(-1, GROUP, len(right)) @ right).reshape(len(left), -1)[skip : skip + len(rows)]
        update *= np.float32(self.scale)
        return update

    def _b_rows(self, rows: range | None = None) -> np.ndarray:
        return np.ascontiguousarray(float_rows(self.adapter, self.b, rows)[:, self.expert :: self.num_experts])

    def _norms(self, weight: Callable[[range], np.ndarray], width: int) -> np.ndarray:
        """Returns the norm of each column, for DoRA on a transposed weight. It takes a pass over the tensor."""
        if self._column_norms is None:
            squares, step = np.zeros(width), max(1, BLOCK_VALUES // width)
            for first in range(0, self._height, step):
                rows = range(first, min(self._height, first + step))
                squares += np.square(weight(rows) + self._update(rows)).sum(axis=0, dtype=np.float64)
            self._column_norms = np.sqrt(squares).astype(np.float32)
        return self._column_norms
