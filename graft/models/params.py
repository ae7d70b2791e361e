"""The table of a decoder's parameters. Sharding, optimizers, the memory plan, loading and export all read it.

Shapes are Hugging Face's own: a projection is [outputs, inputs]. A parameter with a `layer` axis stacks the same tensor
of several layers, which need not be all of them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from graft.models.architecture import Architecture

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "norm.weight"
LAYER_PREFIX = "layers."


class Axis(StrEnum):
    """A logical axis: what one dimension of a parameter runs over. Sharding rules map these to the mesh."""

    LAYER = "layer"
    EXPERT = "expert"
    VOCAB = "vocab"
    HIDDEN = "hidden"
    HEADS = "heads"  # attention heads, each head_dim wide
    KV_HEADS = "kv_heads"
    HEAD_DIM = "head_dim"
    MLP = "mlp"


class Role(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    PROJECTION = "projection"
    BIAS = "bias"
    NORM = "norm"


@dataclass(frozen=True)
class Param:
    name: str  # such as layers.mlp.up_proj.weight
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    role: Role
    layers: tuple[int, ...] = ()  # the layer at each index of its layer axis

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """The shape of one stored tensor, which holds one layer."""
        return self.shape[1:] if self.layers else self.shape


@dataclass(frozen=True)
class ParamTensor:
    """One tensor of a model's files, as a part of a parameter."""

    param: Param
    index: int | None = None  # along the layer axis

    @property
    def layer(self) -> int | None:
        return None if self.index is None else self.param.layers[self.index]


@dataclass(frozen=True)
class TensorLayout:
    """How a model's files name the decoder's tensors."""

    decoder_prefix: str = "model."
    head_prefix: str = ""

    def tensor_name(self, param: str, layer: int | str | None = None) -> str:
        if param.startswith(LAYER_PREFIX):
            return f"{self.decoder_prefix}{LAYER_PREFIX}{layer}.{param.removeprefix(LAYER_PREFIX)}"
        return (self.head_prefix if param == HEAD else self.decoder_prefix) + param

    def tensors(self, architecture: Architecture) -> dict[str, ParamTensor]:
        """Returns the decoder's tensors by their stored names, in the order in which the model uses them."""
        parts = []
        for param in param_table(architecture).values():
            parts += [ParamTensor(param, index) for index in range(len(param.layers))] or [ParamTensor(param)]

        def depth(part: ParamTensor) -> float:
            if part.layer is not None:
                return part.layer
            return -1 if part.param.role is Role.EMBEDDING else math.inf

        return {self.tensor_name(part.param.name, part.layer): part for part in sorted(parts, key=depth)}


PLAIN_LAYOUT = TensorLayout()
PLAIN_LAYOUTS = (PLAIN_LAYOUT, TensorLayout(""))  # transformers also loads a decoder that was saved on its own


@lru_cache(16)
def param_table(architecture: Architecture) -> dict[str, Param]:
    """Returns the decoder's parameters by name. A tied head is not one. Do not change the result, which is shared."""
    vocab, hidden = architecture.vocab_size, architecture.hidden_size
    embedding = Param(EMBEDDING, (vocab, hidden), (Axis.VOCAB, Axis.HIDDEN), Role.EMBEDDING)
    per_layer = [_layer_params(architecture)] * architecture.num_hidden_layers
    params = [embedding, *_stacked(per_layer), Param(FINAL_NORM, (hidden,), (Axis.HIDDEN,), Role.NORM)]
    if not architecture.tie_word_embeddings:
        params.append(replace(embedding, name=HEAD, role=Role.HEAD))
    return {param.name: param for param in params}


def head_name(architecture: Architecture) -> str:
    """Returns the name of the parameter that gives the logits."""
    return EMBEDDING if architecture.tie_word_embeddings else HEAD


def parameter_count(architecture: Architecture) -> int:
    return sum(param.size for param in param_table(architecture).values())


def _stacked(per_layer: list[list[Param]]) -> list[Param]:
    """Joins the parameters that several layers have alike into one with a layer axis."""
    layers_of: dict[Param, list[int]] = defaultdict(list)
    for layer, params in enumerate(per_layer):
        for param in params:
            layers_of[param].append(layer)
    return [
        Param(LAYER_PREFIX + one.name, (len(layers), *one.shape), (Axis.LAYER, *one.axes), one.role, tuple(layers))
        for one, layers in layers_of.items()
    ]


def _layer_params(architecture: Architecture) -> list[Param]:
    sizes = {
        Axis.HIDDEN: architecture.hidden_size,
        Axis.HEADS: architecture.num_attention_heads * architecture.head_dim,
        Axis.KV_HEADS: architecture.num_key_value_heads * architecture.head_dim,
        Axis.HEAD_DIM: architecture.head_dim,
        Axis.MLP: architecture.intermediate_size,
    }

    def param(name: str, role: Role, *axes: Axis) -> Param:
        return Param(name, tuple(sizes[axis] for axis in axes), axes, role)

    projections = {
        "self_attn.q_proj": (Axis.HEADS, Axis.HIDDEN),
        "self_attn.k_proj": (Axis.KV_HEADS, Axis.HIDDEN),
        "self_attn.v_proj": (Axis.KV_HEADS, Axis.HIDDEN),
        "self_attn.o_proj": (Axis.HIDDEN, Axis.HEADS),
        "mlp.gate_proj": (Axis.MLP, Axis.HIDDEN),
        "mlp.up_proj": (Axis.MLP, Axis.HIDDEN),
        "mlp.down_proj": (Axis.HIDDEN, Axis.MLP),
    }
    norms = {"input_layernorm": Axis.HIDDEN, "post_attention_layernorm": Axis.HIDDEN}
    if architecture.post_norms:
        norms |= {"pre_feedforward_layernorm": Axis.HIDDEN, "post_feedforward_layernorm": Axis.HIDDEN}
    if architecture.qk_norm:
        norms |= {"self_attn.q_norm": Axis.HEAD_DIM, "self_attn.k_norm": Axis.HEAD_DIM}
    biased = {name: axes[0] for name, axes in projections.items() if name.endswith(architecture.biased_projections)}
    return [
        *(param(f"{name}.weight", Role.PROJECTION, *axes) for name, axes in projections.items()),
        *(param(f"{name}.bias", Role.BIAS, axis) for name, axis in biased.items()),
        *(param(f"{name}.weight", Role.NORM, axis) for name, axis in norms.items()),
    ]
