"""Tensors under other names and shapes. Values are moved and never changed, and any range can be read alone."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graft.weights.dtypes import NUMPY
from graft.weights.header import Tensor
from graft.weights.reader import BLOCK_VALUES, Checkpoint


class View(NamedTuple):
    """A tensor whose values are those of `sources`, flattened and joined, from `start` on."""

    tensor: Tensor
    sources: tuple[str, ...]  # of one size and dtype
    start: int = 0
    transposed: bool = False  # then it is its one source, with the last two axes swapped


class Rearranged(Checkpoint):
    tables = ("tensors", "views")

    def __init__(self, base: Checkpoint, views: Mapping[str, View]) -> None:
        self.base, self.views = base, dict(views)
        self.files, self.metadata = base.files, base.metadata
        self.fingerprint, self.remote_bytes = base.fingerprint, base.remote_bytes
        self.tensors = {name: view.tensor for name, view in views.items()}

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        view = self.views[name]
        if view.tensor.dtype in NUMPY:
            return super().read_bytes(name, start, stop)
        [source] = view.sources  # packed types are only renamed
        return self.base.read_bytes(source, start, stop)

    def prefetch(self, name: str, start: int, stop: int) -> None:
        view = self.views[name]
        if len(view.sources) == 1 and not view.transposed:
            self.base.prefetch(view.sources[0], view.start + start, view.start + stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        view = self.views[name]
        if not 0 <= start <= stop <= view.tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        if len(view.sources) == 1 and not view.transposed:
            return self.base.read_flat(view.sources[0], view.start + start, view.start + stop, out, ahead=ahead)
        kind = NUMPY[view.tensor.dtype]
        out = np.empty(stop - start, kind) if out is None else out
        values = out.view(kind).reshape(-1)
        source = self.base.tensors[view.sources[0]]
        run = source.shape[-2] * source.shape[-1] if view.transposed else source.size
        position = start
        while position < stop:
            number, first = divmod(position, run)
            part = values[position - start :][: run - first]
            if view.transposed:
                part[:] = self._read_transposed(source, number, first, first + len(part), ahead)
            else:
                self.base.read_flat(view.sources[number], first, first + len(part), part, ahead=ahead)
            position += len(part)
        return out

    def _read_transposed(self, source: Tensor, matrix: int, start: int, stop: int, ahead: bool) -> np.ndarray:
        """Reads values of one matrix's transpose. Its rows are stored columns, so this passes over the matrix."""
        height, width = source.shape[-2:]
        first, last = start // height, -(-stop // height)
        rows = np.empty((last - first, height), NUMPY[source.dtype])
        step = max(1, BLOCK_VALUES // width)
        for top in range(0, height, step):
            count = min(step, height - top)
            begin = (matrix * height + top) * width
            block = self.base.read_flat(source.name, begin, begin + count * width, ahead=ahead)
            rows[:, top : top + count] = block.reshape(count, width)[:, first:last].T
        return rows.reshape(-1)[start - first * height : stop - first * height]
