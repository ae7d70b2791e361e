"""What the engine is told: for each output tensor, its inputs and its method."""

from dataclasses import dataclass, field

import numpy as np

from graft.merge.methods import Method
from graft.weights.header import Tensor


@dataclass(frozen=True, slots=True)
class InputTensor:
    donor: int  # the index of its checkpoint
    tensor: Tensor
    position: int  # among the tensor's inputs; it keys random draws, so a model can be listed twice
    is_base: bool = False
    rows: np.ndarray | None = None  # its row for each output row, or -1; None if they are the same


@dataclass(frozen=True)
class EmbeddingOverride:
    """A token's configured source. With no donor it is zeros."""

    donor: int | None
    tensor: str = ""
    row: int = 0
    force: bool = False


@dataclass(frozen=True)
class TensorPlan:
    output: Tensor
    sources: tuple[InputTensor, ...]
    method: Method
    has_base: bool  # whether the method takes sources[0] as its base
    load_dtype: str | None = None
    has_token_rows: bool = False
    is_copied: bool = False  # a buffer, which is equal in all sources
    given: dict[int, EmbeddingOverride] = field(default_factory=dict)
    padding: int = 0  # rows at the end that hold each input's mean row

    @property
    def rearranged(self) -> bool:
        return bool(self.given) or any(source.rows is not None for source in self.sources)

    @property
    def input_bytes(self) -> int:
        return sum(source.tensor.nbytes for source in self.sources)
