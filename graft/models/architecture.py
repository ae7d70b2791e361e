"""What a text decoder computes. `families.read_architecture` reads it from a config."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from graft.models.rope import Rope

Activation = Literal["silu", "gelu", "xielu", "clamped_swiglu"]  # gelu is the tanh approximation


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float
    rope: Rope | None
    sliding_window: int | None = None
    biased_projections: tuple[str, ...] = ()  # such as q_proj
    qk_norm: Literal["each_head", "all_heads"] | None = None
    softcap: float | None = None  # bounds the scores by a tanh
    interleaved_rope: bool = False  # RoPE pairs neighbouring channels, and not the two halves of a head
    output_gate: bool = False  # q_proj also gives each head a sigmoid gate for its result
    sinks: bool = False  # each head has a learned score that takes part in the softmax, and has no value
    value_norm: bool = False  # an RMS norm with no weight
    values_from_keys: bool = False  # there is no v_proj
    shared_kv: str | None = None  # the name under which it leaves its keys and values for later layers, or finds them
    reuses_kv: bool = False  # it has no keys and values of its own


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention by the gated delta rule (Yang et al. 2024, arXiv:2412.06464)."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_size: int


@dataclass(frozen=True)
class Mlp:
    """A dense MLP. It has a gate_proj, unless its activation is xIELU."""

    intermediate_size: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs, of which a router picks `top_k` for each token."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: Activation
    normalize: bool = True  # the picked experts' weights sum to 1
    bias: bool = False  # in the router and in every expert
    shared_size: int = 0  # the intermediate size of a further expert that every token uses, through a sigmoid gate
    swiglu_alpha: float = 1.0  # of clamped_swiglu
    swiglu_limit: float = math.inf


@dataclass(frozen=True)
class Layer:
    """A layer has attention or a delta net, and then an MLP, experts, or both side by side as in Gemma 4."""

    attention: Attention | None = None
    delta_net: DeltaNet | None = None
    mlp: Mlp | None = None
    experts: Experts | None = None


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """A second table of embeddings, which gives every layer an input of its own for each token."""

    vocab_size: int
    size: int  # for one layer


@dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and mathematics. Fields that transformers also has keep its names."""

    model_type: str  # of the text decoder
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    norm_eps: float
    tie_word_embeddings: bool
    layers: tuple[Layer, ...]
    # Where a layer's norms are: on each block's input, on its output, on both, or one that feeds both blocks at once.
    norm_placement: Literal["pre", "post", "sandwich", "parallel"] = "pre"
    norm_type: Literal["rms", "layer"] = "rms"  # neither has a bias
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's output
    logit_scale: float = 1.0  # the last hidden states include it
    final_logit_softcapping: float | None = None
    layer_scalars: bool = False  # each layer's output is multiplied by a stored number
    per_layer_embeddings: PerLayerEmbeddings | None = None
    router_aux_loss_coef: float = 0.0

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[Attention]:
        """The attention of each layer that has one."""
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def delta_nets(self) -> list[DeltaNet]:
        return [layer.delta_net for layer in self.layers if layer.delta_net]

    @property
    def mlps(self) -> list[Mlp]:
        return [layer.mlp for layer in self.layers if layer.mlp]

    @property
    def expert_blocks(self) -> list[Experts]:
        return [layer.experts for layer in self.layers if layer.experts]

    def with_attention(self, **changes: Any) -> Self:
        """Returns a copy with these changes to the attention of every layer."""
        layers = (_with_attention(layer, changes) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def with_rope_only_in(self, has_rope: list[bool]) -> Self:
        """Returns a copy in which the unmarked layers have no position embedding."""
        marked = zip(self.layers, has_rope, strict=True)
        layers = (layer if keeps else _with_attention(layer, {"rope": None}) for layer, keeps in marked)
        return replace(self, layers=tuple(layers))


def _with_attention(layer: Layer, changes: dict[str, Any]) -> Layer:
    return replace(layer, attention=replace(layer.attention, **changes)) if layer.attention else layer
