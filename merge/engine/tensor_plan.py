"""The engine's instructions for one output tensor: its inputs and its method."""

from dataclasses import dataclass, field
from functools import cached_property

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
    sources: tuple[InputTensor, ...]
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
        return bool(self.overrides) or any(source.token_ids is not None for source in self.sources)

    @cached_property
    def input_bytes(self) -> int:
        return sum(source.tensor.nbytes for source in self.sources)

    def missing_tokens(self) -> np.ndarray:
        """The output token ids for which no source has an embedding."""
        maps = [source.token_ids for source in self.sources if source.token_ids is not None]
        if len(maps) < len(self.sources):
            return np.empty(0, int)
        return np.flatnonzero(np.all(np.less(maps, 0), axis=0))
