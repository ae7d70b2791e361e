"""A decoder's stored tensors, read with the names and shapes of the parameter table."""

import numpy as np

from graft.models.architecture import Architecture
from graft.models.mxfp4 import Mxfp4Weights
from graft.models.stored_layout import TensorLayout
from graft.weights.fused import Placement, by_matrix
from graft.weights.header import Tensor
from graft.weights.reader import BLOCK_VALUES, Checkpoint, Derived


class TableWeights(Derived):
    """Cuts fused tensors apart, and joins split experts. A range is read alone, unless the files transpose it."""

    def __init__(self, stored: Checkpoint, architecture: Architecture, layout: TensorLayout) -> None:
        super().__init__(stored)
        self._sources: dict[str, list[str]] = {}  # one stored tensor, or one for each expert
        self._placements: dict[str, Placement] = {}
        self.tensors = {}
        for source, tensor in layout.tensors(architecture).items():
            for part, placement in tensor.parts:
                name = layout.tensor_name(part.param.local_name, part.layer)
                self.tensors[name] = Tensor(name, stored.tensors[source].dtype, part.param.tensor_shape)
                self._sources.setdefault(name, []).append(source)
                if placement:
                    self._placements[name] = placement
        self.computed = {name for name, sources in self._sources.items() if sources != [name]}

    def row_size(self, name: str) -> int:
        return self.tensors[name].shape[-1]

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        *_, height, width = (1, *self.tensors[name].shape)
        blocks = [
            self._read_rows(name, matrix, part, (height, width), ahead) for matrix, part in by_matrix(rows, height)
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _read_rows(self, name: str, matrix: int, rows: range, shape: tuple[int, int], ahead: bool) -> np.ndarray:
        sources, place, (height, width) = self._sources[name], self._placements.get(name), shape

        def stored_rows(source: str, first: int, count: int, size: int) -> np.ndarray:
            return self.base.read_flat(source, first * size, (first + count) * size, ahead=ahead).reshape(count, size)

        if len(sources) > 1:
            return stored_rows(sources[matrix], rows.start, len(rows), width)
        [source] = sources
        if not place:
            return stored_rows(source, matrix * height + rows.start, len(rows), width)
        if place.axis == -2:
            return stored_rows(source, matrix * place.total + place.start + rows.start, len(rows), width)
        if not place.transposed:
            return stored_rows(source, matrix * height + rows.start, len(rows), place.total)[:, place.positions]

        columns = place.positions[rows.start : rows.stop]
        if isinstance(self.base, Mxfp4Weights) and source in self.base.computed:
            return self.base.read_columns(source, matrix, columns, ahead)
        step = max(1, BLOCK_VALUES // place.total)
        bands = (
            stored_rows(source, matrix * width + top, min(step, width - top), place.total)[:, columns].T
            for top in range(0, width, step)
        )
        return np.concatenate(list(bands), axis=1)
