"""Reads MXFP4, in which gpt-oss's experts are published: 4-bit floats, with a power of two for each 32 of them.

The weight `name`, [experts, inputs, outputs], is stored transposed as two tensors of bytes:
`name_blocks`, [experts, outputs, inputs / 32, 16], and `name_scales`, [experts, outputs, inputs / 32].
"""

import numpy as np

from graft.core.fingerprint import digest
from graft.weights.fused import by_matrix
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint, Derived

BLOCKS, SCALES = "_blocks", "_scales"
GROUP = 32  # values that share a scale
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_CODES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([np.tile(_CODES, 16), _CODES.repeat(16)], axis=1)  # a byte's two values, the low half first


def mxfp4_weights(tensors: dict[str, Tensor]) -> list[str]:
    """Returns the names of the weights that these tensors hold in MXFP4."""

    def is_pair(blocks: Tensor, scales: Tensor | None) -> bool:
        are_bytes = scales is not None and blocks.dtype == scales.dtype == "U8" and len(scales.shape) == 3
        return are_bytes and scales is not None and blocks.shape == (*scales.shape, GROUP // 2)

    names = (name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS))
    return [name for name in names if is_pair(tensors[name + BLOCKS], tensors.get(name + SCALES))]


class Mxfp4Weights(Derived):
    """Shows each pair of blocks and scales as the plain weight that transformers loads from it."""

    def __init__(self, stored: Checkpoint, names: list[str], dtype: str) -> None:
        super().__init__(stored)
        self.computed, self.fingerprint = set(names), digest(stored.fingerprint, "mxfp4", dtype)
        for name in names:
            experts, outputs, groups = self.tensors.pop(name + SCALES).shape
            del self.tensors[name + BLOCKS]
            self.tensors[name] = Tensor(name, dtype, (experts, groups * GROUP, outputs))

    def row_size(self, name: str) -> int:
        return self.tensors[name].shape[-1]

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        _, height, width = self.tensors[name].shape
        blocks = []
        for expert, part in by_matrix(rows, height):
            first, skip = divmod(part.start, GROUP)
            values = self._decode(name, expert, range(width), slice(first, -(-part.stop // GROUP)), ahead)
            blocks.append(values[:, skip : skip + len(part)].T)
        return np.concatenate(blocks)

    def read_columns(self, name: str, expert: int, columns: range, ahead: bool) -> np.ndarray:
        """Returns columns of one expert's matrix, as rows. Each column's codes lie together, so no others are read."""
        return self._decode(name, expert, columns, slice(None), ahead)

    def _decode(self, name: str, expert: int, outputs: range, groups: slice, ahead: bool) -> np.ndarray:
        first, count = expert * self.row_size(name) + outputs[0], outputs[-1] - outputs[0] + 1
        num_groups = self.tensors[name].shape[1] // GROUP

        def read(suffix: str, bytes_per_group: int) -> np.ndarray:
            size = num_groups * bytes_per_group
            data = self.base.read_flat(name + suffix, first * size, (first + count) * size, ahead=ahead)
            return data.reshape(count, num_groups, bytes_per_group)[:: outputs.step, groups]

        values = _PAIRS.take(read(BLOCKS, GROUP // 2), axis=0).reshape(len(outputs), -1, GROUP)
        return np.ldexp(values, read(SCALES, 1).astype(np.int32) - 127, out=values).reshape(len(outputs), -1)
