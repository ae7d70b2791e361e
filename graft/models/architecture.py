"""What a text decoder computes. `families.read_architecture` reads it from a config."""

from dataclasses import dataclass
from typing import Literal

from graft.models.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends to earlier tokens."""

    rope: Rope
    sliding_window: int | None = None


@dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and mathematics. Fields that transformers also has keep its names."""

    model_type: str  # of the text decoder
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    activation: Literal["silu", "gelu"]  # gelu is the tanh approximation
    query_scale: float
    layers: tuple[AttentionSpec, ...]
    biased_projections: tuple[str, ...] = ()  # such as q_proj
    qk_norm: bool = False  # an RMS norm over each head of the queries and of the keys
    post_norms: bool = False  # a norm after attention and after the MLP, as well as before them
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    embedding_scale: float = 1.0
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)
