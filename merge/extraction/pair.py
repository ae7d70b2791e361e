"""A model beside its base, in the shapes of the running base, checked for what an adapter cannot express."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from graft.core.errors import InputError, Problems
from graft.models.changed_settings import changed_settings
from graft.models.folder import Model
from graft.models.health import HEAL_FIX, is_finite
from graft.models.layers import draft_tensors
from graft.models.layout import Layout, as_loaded, in_layout_of
from graft.models.modules import is_in_decoder
from graft.models.rearranged import Rearranged, View
from graft.models.tensor_names import is_recomputed, natural_order
from graft.models.tokenizer.compare import group_tokenizers
from graft.models.tying import is_tied
from graft.models.vocabulary import VocabularyLayout
from graft.weights.dtypes import Overflow
from graft.weights.reader import Checkpoint

BLOCK_VALUES = 1 << 21
LEAST_ROWS = 64  # of a block, so that products with it stay fast
_LARGEST_SQUARE = 1e30  # leaves room in float32 for the products of the SVD


class Pair:
    """The weights `old` and `new`. A tied head is in both under the name `head`, as a view of the embedding."""

    def __init__(self, model: Model, base: Model) -> None:
        self.model, self.base = model, base
        _check_configs(model, base)
        old, new = as_loaded(base.weights, base.config), as_loaded(in_layout_of(model, base), base.config)
        vocabulary = VocabularyLayout(base.config, old.tensors)
        self.embedding, self.by_token = vocabulary.embedding, set(vocabulary.tensors)
        self.head = vocabulary.head or Layout(old.tensors, base.config).head
        self.is_base_tied = bool(self.embedding) and is_tied(base.config, base.weights)
        self.is_model_tied = self.embedding in new.tensors and is_tied(model.config, model.weights)
        if self.embedding and self.embedding in new.tensors and (self.is_base_tied or self.is_model_tied):
            old, new = (_with_head(weights, self.head, self.embedding) for weights in (old, new))
            self.by_token.add(self.head)
        self.old, self.new = old, new
        drafts = draft_tensors(base.config, old.tensors) | draft_tensors(model.config, new.tensors)
        names = sorted(old.tensors | new.tensors, key=natural_order)
        # transformers loads neither draft layers nor buffers that it computes itself.
        self.names = [name for name in names if name not in drafts and not is_recomputed(name)]

    @cached_property
    def has_new_vocabulary(self) -> bool:
        """Whether some id means another token in the model than in the base, or has an embedding in only one."""
        is_resized = any(self.is_resized(name) for name in self.by_token)
        return is_resized or len({tuple(group.tokens) for group in group_tokenizers([self.model, self.base])}) > 1

    def is_resized(self, name: str) -> bool:
        return name in self.new.tensors and self.old.tensors[name].shape != self.new.tensors[name].shape

    def is_absent_module(self, name: str) -> bool:
        """Whether the tensor is in a module that only the base has, such as a vision tower."""
        return name not in self.new.tensors and not is_in_decoder(name, self.base.config)

    def differences(self, name: str, matrix: int) -> Iterator[np.ndarray]:
        """Yields new minus old for one matrix of a tensor, in blocks of rows."""
        *_, rows, columns = self.old.tensors[name].shape
        step = max(LEAST_ROWS, BLOCK_VALUES // columns)
        for first in range(0, rows, step):
            span = ((matrix * rows + row) * columns for row in (first, min(rows, first + step)))
            yield self._difference(name, *span).reshape(-1, columns)

    def squared_norm(self, name: str, difference: np.ndarray) -> float:
        """Returns the sum of squares of a block of differences, and refuses a damaged model."""
        with np.errstate(all="ignore"):
            total = float(np.einsum("ij,ij->i", difference, difference).sum(dtype=np.float64))
        if not total < _LARGEST_SQUARE:
            raise self._damaged(name)
        return total

    def has_changed(self, name: str) -> bool:
        """Compares a tensor that would be saved whole. It stops reading at the first difference."""
        if self.is_resized(name):
            return True
        pairs = zip(self.old.blocks(name), self.new.blocks(name), strict=True)
        return not all(_are_equal(old, new) for (_, old), (_, new) in pairs)

    def new_blocks(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        for start, values in self.new.blocks(name):
            if not is_finite(values, self.new.tensors[name].dtype):
                raise self._damaged(name)
            yield start, values

    def _difference(self, name: str, start: int, stop: int) -> np.ndarray:
        new, old = (weights.read_flat(name, start, stop) for weights in (self.new, self.old))
        with np.errstate(all="ignore"):
            return np.subtract(new, old, dtype=np.float32)

    def _damaged(self, name: str) -> Overflow:
        cause = f"{name} holds a NaN, an infinity or an absurd value, in {self.model.name} or {self.base.name}."
        return Overflow(cause, HEAL_FIX)


def _check_configs(model: Model, base: Model) -> None:
    with Problems() as problems:
        for each in (model, base):
            if each.is_pipeline:
                names = ", ".join(part.name for part in each.parts().values())
                raise InputError(f"{each.name} is a pipeline of several models.", f"Name one of them: {names}.")
        changed = changed_settings(model.config, base.config) if model.config and base.config else {}
        if "model_type" in changed:
            ours, theirs = changed["model_type"]
            raise InputError(
                f"{model.name} is a {ours} model, and {base.name} a {theirs}.", "Give the model's own base."
            )
        for key, values in changed.items():
            ours, theirs = (json.dumps(value, default=str)[:100] for value in values)
            problems.add(
                f"`{key}` is {ours} in {model.name}, but {theirs} in {base.name}. An adapter cannot change it.",
                "Give the model's own base. If this is it, use a copy whose config.json has the model's value.",
            )


def _with_head(weights: Checkpoint, head: str, embedding: str) -> Checkpoint:
    views = {name: View(tensor, (name,)) for name, tensor in weights.tensors.items()}
    return Rearranged(weights, {head: View(replace(weights.tensors[embedding], name=head), (embedding,))} | views)


def _are_equal(old: np.ndarray, new: np.ndarray) -> bool:
    if old.dtype == new.dtype:
        return old.tobytes() == new.tobytes()
    return np.array_equal(old.astype(np.float64), new.astype(np.float64))
