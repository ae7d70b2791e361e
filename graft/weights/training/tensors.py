"""A training checkpoint's weights or moments, under Hugging Face's names, behind the reader's interface."""

from typing import Literal

import numpy as np

from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.training.manifest import unstacked
from graft.weights.training.saved import SavedState


class SavedTensors(Checkpoint):
    def __init__(self, saved: SavedState, part: Literal["weights", "optimizer"]) -> None:
        super().__init__([])
        self.saved, self.fingerprint = saved, saved.manifest["checksum"]
        self._homes = {
            tensor: (name, layer)
            for name, array in saved.arrays.items()
            if name.startswith(f"{part}:")
            for tensor, layer in unstacked(saved.manifest["tensors"][name], array.shape).items()
        }
        for tensor, (name, layer) in sorted(self._homes.items(), key=lambda home: home[1][1]):
            array = saved.arrays[name][layer]
            self.tensors[tensor] = Tensor(tensor, "I32" if array.dtype.name == "int32" else "F32", array.shape)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        tensor, (home, layer) = self.tensors[name], self._homes[name]
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        array = self.saved.checked(home)[layer]
        first, skip = divmod(start, tensor.row_size)
        with self.saved.reading():
            rows = (array[first : -(-stop // tensor.row_size)] if tensor.shape else array).read().result()
        values = rows.reshape(-1)[skip : skip + stop - start]
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out
