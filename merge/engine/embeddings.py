"""Fills the rows of an embedding or head that some inputs lack."""

from collections.abc import Sequence

import numpy as np

from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.methods import Combine, Tile
from graft.weights.reader import Checkpoint

FIXED_POINT = 2.0**32


class EmbeddingFiller:
    """A missing row comes from its token's configured source, else the base, else the mean of those that have it."""

    def __init__(self, plan: TensorPlan, donors: Sequence[Checkpoint]) -> None:
        self.plan, self.donors, self.width = plan, donors, plan.output.row_size
        self.base = next((i for i, source in enumerate(plan.sources) if source.is_base), None)
        self.padding: np.ndarray | None = None  # each input's mean row, once a pass has found it
        self.owners = np.zeros(plan.output.shape[0], np.int32)
        for source in plan.sources:
            self.owners += 1 if source.rows is None else source.rows >= 0
        self.given = np.zeros(len(self.owners), bool)
        self.given[list(plan.given)] = True
        self.irregular = self.given | (self.owners < len(plan.sources))

    def fill(self, tile: Tile) -> None:
        span, x = self._rows(tile)
        if not self.irregular[span].any():
            return
        has = self._has(span)
        filling = x.sum(axis=0) / np.maximum(self.owners[span], 1).astype(np.float32)[:, None]
        if self.base is not None:
            filling[has[self.base]] = x[self.base, has[self.base]]
        for row in np.flatnonzero(self.given[span]):
            given = self.plan.given[span.start + row]
            filling[row] = 0
            if given.donor is not None:
                filling[row] = self.donors[given.donor].read(given.tensor, slice(given.row, given.row + 1))[0]
            has[:, row] &= not given.force
        np.copyto(x, filling, where=~has[..., None])
        if self.padding is not None:
            x[:, max(0, len(self.owners) - self.plan.padding - span.start) :] = self.padding[:, None]

    def add_rows(self, tile: Tile, sums: np.ndarray) -> None:
        """In fixed point, since integers are added up as they come and floats are kept until the last part."""
        sums += np.rint(self._rows(tile)[1].sum(axis=1, dtype=float) * FIXED_POINT).astype(np.int64)

    def keeping_lone_rows(self, combine: Combine) -> Combine:
        """A row that one input alone has trained has nothing to be merged with, so it comes out as it is."""
        if len(self.plan.sources) == 1:
            return combine

        def combine_others(tile: Tile) -> np.ndarray:
            span, x = self._rows(tile)
            lone = np.flatnonzero((self.owners[span] == 1) & ~self.given[span])
            if not len(lone):
                return combine(tile)
            kept = x[self._has(span)[:, lone].argmax(axis=0), lone]
            out = combine(tile).reshape(-1, self.width)
            out[lone] = kept
            return out.ravel()

        return combine_others

    def _rows(self, tile: Tile) -> tuple[slice, np.ndarray]:
        x = tile.x.reshape(len(tile.x), -1, self.width)
        return slice(tile.start // self.width, tile.start // self.width + x.shape[1]), x

    def _has(self, span: slice) -> np.ndarray:
        every = np.ones(span.stop - span.start, bool)
        return np.array([every if source.rows is None else source.rows[span] >= 0 for source in self.plan.sources])
