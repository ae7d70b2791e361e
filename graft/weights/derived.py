"""Tensors that are computed from stored ones as they are read, behind the reader's interface."""

from abc import ABC, abstractmethod

import numpy as np

from graft.weights.dtypes import cast
from graft.weights.reader import Checkpoint


class Derived(Checkpoint, ABC):
    """Subclasses edit `tensors`, and list in `computed` those that do not pass through from `base`."""

    def __init__(self, base: Checkpoint) -> None:
        self.base = base
        self.files, self.metadata = base.files, base.metadata
        self.fingerprint, self.remote_bytes = base.fingerprint, base.remote_bytes
        self.tensors = dict(base.tensors)
        self.computed: set[str] = set()

    @abstractmethod
    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        """These rows in float32, each flattened. A row's values must not depend on which rows come with it."""

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        read = super().read_bytes if name in self.computed else self.base.read_bytes
        return read(name, start, stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        if name not in self.computed:
            return self.base.read_flat(name, start, stop, out, ahead=ahead)
        tensor = self.tensors[name]
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        values = np.empty(0, np.float32)
        if start < stop:
            first, skip = divmod(start, tensor.row_size)
            with np.errstate(all="ignore"):  # a stored NaN or inf is for the caller to find
                rows = self.compute(name, range(first, -(-stop // tensor.row_size)), ahead)
            values = rows.reshape(-1)[skip : skip + stop - start]
        values = cast(values, tensor.dtype, name)
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out


def float_rows(weights: Checkpoint, name: str, rows: range | None = None, ahead: bool = True) -> np.ndarray:
    """Rows of a tensor, or all of them, as a new float32 matrix."""
    tensor = weights.tensors[name]
    rows = range(tensor.shape[0] if tensor.shape else 1) if rows is None else rows
    values = weights.read_flat(name, rows.start * tensor.row_size, rows.stop * tensor.row_size, ahead=ahead)
    return values.astype(np.float32, copy=False).reshape(len(rows), tensor.row_size)
