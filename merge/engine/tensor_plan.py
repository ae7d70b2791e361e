"""The engine's instructions for one output tensor: its inputs and its method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from graft.merge.methods import Method
from graft.weights.header import Tensor


@dataclass(frozen=True, slots=True)
class InputTensor:
    """One input model's version of the tensor."""

    model: int  # the index of its checkpoint
    tensor: Tensor
    position: int  # among the tensor's inputs; it keys random draws, so a model can be listed twice
    is_base: bool = False
    token_ids: np.ndarray | None = None  # its id for each output token, or -1; None if the ids are the same


Roles = tuple[tuple[int, int, int, bool], ...]  # of each source: model, which tensor, position, is_base


class PackedSources(Sequence[InputTensor]):
    """A tensor's sources in a size that does not grow with their number: the models' roles are the same for many."""

    __slots__ = ("roles", "tensors")

    def __init__(self, sources: Sequence[InputTensor], known_roles: dict[Roles, Roles]) -> None:
        numbers: dict[Tensor, int] = {}
        roles = tuple((s.model, numbers.setdefault(s.tensor, len(numbers)), s.position, s.is_base) for s in sources)
        self.roles, self.tensors = known_roles.setdefault(roles, roles), tuple(numbers)

    def __len__(self) -> int:
        return len(self.roles)

    def __getitem__(self, index: Any) -> Any:
        model, which, position, is_base = self.roles[index]
        return InputTensor(model, self.tensors[which], position, is_base)

    def __iter__(self) -> Iterator[InputTensor]:
        for model, which, position, is_base in self.roles:
            yield InputTensor(model, self.tensors[which], position, is_base)


@dataclass(frozen=True)
class EmbeddingOverride:
    """Where one token's embedding comes from, as `tokenizer.tokens` sets it. With no model it is zeros."""

    model: int | None
    tensor: str = ""
    token_id: int = 0
    force: bool = False  # also for the inputs that have the token


@dataclass(frozen=True)
class TensorPlan:
    """How one output tensor is made."""

    output: Tensor
    sources: Sequence[InputTensor]
    method: Method
    has_base: bool  # whether the method takes sources[0] as its base
    load_dtype: str | None = None
    indexed_by_token: bool = False  # as an embedding or a head is
    is_copied: bool = False  # a buffer, which must be equal in all sources
    keep_if_equal: bool = False  # skips the method if all sources hold the same bits
    overrides: dict[int, EmbeddingOverride] = field(default_factory=dict)  # by output token id
    padding: int = 0  # embeddings at the end that hold each input's mean embedding
    new_tokens: tuple[int, ...] = ()  # the ids of tokens that no input has, which get the mean embedding too

    @property
    def needs_mean_embedding(self) -> bool:
        return bool(self.padding or self.new_tokens)

    @property
    def remaps_tokens(self) -> bool:
        if not self.indexed_by_token:
            return False
        return bool(self.overrides) or any(source.token_ids is not None for source in self.sources)

    @cached_property
    def input_bytes(self) -> int:
        if isinstance(self.sources, PackedSources) and len(self.sources.tensors) == 1:
            return len(self.sources) * self.sources.tensors[0].nbytes
        return sum(source.tensor.nbytes for source in self.sources)

    def unpacked(self) -> "TensorPlan":
        """Returns the plan in the form that is quicker to use, for as long as the tensor is being merged."""
        return replace(self, sources=tuple(self.sources))

    def missing_tokens(self) -> np.ndarray:
        """The output token ids for which no source has an embedding."""
        maps = [source.token_ids for source in self.sources if source.token_ids is not None]
        if len(maps) < len(self.sources):
            return np.empty(0, int)
        return np.flatnonzero(np.all(np.less(maps, 0), axis=0))
