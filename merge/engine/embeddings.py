"""Fills in the embeddings of tokens that some inputs lack. The rows of a head are treated the same way."""

from collections.abc import Sequence

import numpy as np

from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.methods import Combine, Tile
from graft.weights.reader import Checkpoint

FIXED_POINT = 2.0**32


class EmbeddingFiller:
    """Takes a missing embedding from its token's override, else the base, else the mean of the inputs that have it."""

    def __init__(self, plan: TensorPlan, checkpoints: Sequence[Checkpoint]) -> None:
        self.plan, self.checkpoints, self.hidden_size = plan, checkpoints, plan.output.row_size
        self.base = next((i for i, source in enumerate(plan.sources) if source.is_base), None)
        self.sums: np.ndarray | None = None  # of each input's embeddings, once a pass has found them
        self.is_new = np.zeros(plan.output.shape[0], bool)
        self.is_new[list(plan.new_tokens)] = True
        self.num_owners = np.zeros(plan.output.shape[0], np.int32)  # how many inputs have each token
        for source in plan.sources:
            self.num_owners += 1 if source.token_ids is None else source.token_ids >= 0
        self.overridden = np.zeros(len(self.num_owners), bool)
        self.overridden[list(plan.overrides)] = True
        self.needs_filling = self.overridden | (self.num_owners < len(plan.sources))

    def fill(self, tile: Tile) -> None:
        """Writes the missing embeddings into the tile."""
        span, x = self._embeddings(tile)
        if not self.needs_filling[span].any():
            return
        has = self._has_tokens(span)
        filling = x.sum(axis=0) / np.maximum(self.num_owners[span], 1).astype(np.float32)[:, None]
        if self.base is not None:
            filling[has[self.base]] = x[self.base, has[self.base]]
        for i in np.flatnonzero(self.overridden[span]):
            override = self.plan.overrides[span.start + i]
            filling[i] = 0
            if override.model is not None:
                token = slice(override.token_id, override.token_id + 1)
                filling[i] = self.checkpoints[override.model].read(override.tensor, token)[0]
            if override.force:
                has[:, i] = False
        np.copyto(x, filling, where=~has[..., None])
        if self.sums is not None:
            unpadded = len(self.num_owners) - self.plan.padding
            x[:, max(0, unpadded - span.start) :] = (self.sums / unpadded)[:, None]
            x[:, self.is_new[span]] = (self.sums / max(1, unpadded - len(self.plan.new_tokens)))[:, None]

    def use_sums(self, sums: np.ndarray) -> None:
        """Takes the totals of `add_embeddings`. From then on, padding and new tokens get each input's mean."""
        self.sums = sums / FIXED_POINT

    def add_embeddings(self, tile: Tile, sums: np.ndarray) -> None:
        """Sums each input's embeddings in fixed point, because float sums would be held until the last part."""
        sums += np.rint(self._embeddings(tile)[1].sum(axis=1, dtype=float) * FIXED_POINT).astype(np.int64)

    def keeping_unique_tokens(self, combine: Combine) -> Combine:
        """Wraps `combine` so that an embedding that only one input has comes out unchanged."""
        if len(self.plan.sources) == 1:
            return combine

        def combine_others(tile: Tile) -> np.ndarray:
            span, x = self._embeddings(tile)
            unique = np.flatnonzero((self.num_owners[span] == 1) & ~self.overridden[span])
            if not len(unique):
                return combine(tile)
            kept = x[self._has_tokens(span)[:, unique].argmax(axis=0), unique]
            out = combine(tile).reshape(-1, self.hidden_size)
            out[unique] = kept
            return out.ravel()

        return combine_others

    def _embeddings(self, tile: Tile) -> tuple[slice, np.ndarray]:
        """The tile's range of token ids, and its values as [inputs, tokens, hidden_size]."""
        x = tile.x.reshape(len(tile.x), -1, self.hidden_size)
        first = tile.start // self.hidden_size
        return slice(first, first + x.shape[1]), x

    def _has_tokens(self, span: slice) -> np.ndarray:
        every = np.ones(span.stop - span.start, bool)
        maps = [source.token_ids for source in self.plan.sources]
        return np.array([every if token_ids is None else token_ids[span] >= 0 for token_ids in maps])
