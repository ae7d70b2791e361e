"""The table of a decoder's parameters. Sharding, optimizers, the memory plan, loading and export all read it.

A projection is [outputs, inputs], as in Hugging Face's files. A parameter with a `layer` axis holds the same tensor of
all the layers in a stack. Names are the same in every family, and `stored_layout.py` maps them to those in the files.
"""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from graft.models.architecture import Architecture, Attention, DeltaNet, Experts, Layer, Mlp
from graft.models.stacks import layer_stacks

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "norm.weight"
PER_LAYER_EMBEDDING = "embed_tokens_per_layer.weight"
# For each placement, the norms before and after attention, and those before and after the MLP.
LAYER_NORMS = {
    "pre": ("input", None, "post_attention", None),
    "post": (None, "post_attention", None, "post_feedforward"),
    "sandwich": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
    "parallel": ("input", None, None, None),
}


class Axis(StrEnum):
    """A logical axis: what one dimension of a parameter runs over. Sharding rules map these to the mesh."""

    LAYER = "layer"
    EXPERT = "expert"  # it counts matrices, as LAYER does. A router's outputs are OTHER
    VOCAB = "vocab"
    HIDDEN = "hidden"
    HEADS = "heads"  # the channels of all heads, of attention or of a delta net
    KV_HEADS = "kv_heads"
    HEAD_DIM = "head_dim"
    MLP = "mlp"
    OTHER = "other"


class Role(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    PROJECTION = "projection"
    ROUTER = "router"
    BIAS = "bias"
    NORM = "norm"
    OTHER = "other"  # small and trained: attention sinks, a delta net's convolution and decay, xIELU's slopes
    BUFFER = "buffer"  # stored with the weights, and never trained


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
        """The shape for one layer."""
        return self.shape[1:] if self.layers else self.shape

    @property
    def local_name(self) -> str:
        """Its name within a layer, such as mlp.up_proj.weight."""
        return self.name.partition(".")[2] if self.layers else self.name


@lru_cache(16)
def param_table(architecture: Architecture) -> dict[str, Param]:
    """Returns the decoder's parameters by name. A tied head is not one. Do not change the result, which is shared."""
    vocab, hidden = (Axis.VOCAB, architecture.vocab_size), (Axis.HIDDEN, architecture.hidden_size)
    embedding = _param(EMBEDDING, Role.EMBEDDING, vocab, hidden)
    params = [embedding]
    if per_layer := architecture.per_layer_embeddings:
        all_layers = (Axis.OTHER, architecture.num_hidden_layers * per_layer.size)
        params += [
            _param(PER_LAYER_EMBEDDING, Role.EMBEDDING, (Axis.VOCAB, per_layer.vocab_size), all_layers),
            *_linear("per_layer_model_projection", all_layers, hidden),
            _norm("per_layer_projection_norm", (Axis.OTHER, per_layer.size)),
        ]
    for stack in layer_stacks(architecture):
        for one in layer_params(architecture, architecture.layers[stack.layers[0]]).values():
            shape, axes = (len(stack.layers), *one.shape), (Axis.LAYER, *one.axes)
            params.append(Param(stack.prefix + one.name, shape, axes, one.role, stack.layers))
    params.append(_param(FINAL_NORM, Role.NORM, hidden))
    if not architecture.tie_word_embeddings:
        params.append(replace(embedding, name=HEAD, role=Role.HEAD))
    return {param.name: param for param in params}


def layer_params(architecture: Architecture, layer: Layer) -> dict[str, Param]:
    """Returns one layer's parameters by their names within it. They have no layer axis."""
    hidden = (Axis.HIDDEN, architecture.hidden_size)
    params = [_norm(f"{name}_layernorm", hidden) for name in LAYER_NORMS[architecture.norm_placement] if name]
    if layer.attention:
        params += _attention(layer.attention, hidden)
    if layer.delta_net:
        params += _delta_net(layer.delta_net, hidden)
    if layer.mlp:
        params += _mlp("mlp", layer.mlp, hidden)
    if layer.experts:
        params += _experts(layer.experts, hidden)
    if layer.mlp and layer.experts:
        norms = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        params += [
            *(_norm(name, hidden) for name in norms),
            _param("router.scale", Role.NORM, hidden),
            _param("router.per_expert_scale", Role.OTHER, (Axis.OTHER, layer.experts.num_experts)),
        ]
    if architecture.per_layer_embeddings:
        size = (Axis.OTHER, architecture.per_layer_embeddings.size)
        params += [*_linear("per_layer_input_gate", size, hidden), *_linear("per_layer_projection", hidden, size)]
        params.append(_norm("post_per_layer_input_norm", hidden))
    if architecture.layer_scalars:
        params.append(_param("layer_scalar", Role.BUFFER, (Axis.OTHER, 1)))
    params.sort(key=lambda param: list(Role).index(param.role))  # the order of tensors in a written file
    return {param.name: param for param in params}


def embedding_names(architecture: Architecture) -> list[str]:
    """Returns the names of the parameters in which tokens are looked up."""
    return [name for name, param in param_table(architecture).items() if param.role is Role.EMBEDDING]


def head_name(architecture: Architecture) -> str:
    """Returns the name of the parameter that gives the logits."""
    return EMBEDDING if architecture.tie_word_embeddings else HEAD


def parameter_count(architecture: Architecture) -> int:
    return sum(param.size for param in param_table(architecture).values())


def active_size(architecture: Architecture, param: Param) -> int:
    """Returns how many of a parameter's values serve one token: of the experts', those of `top_k`, and else all."""
    if Axis.EXPERT not in param.axes:
        return param.size
    experts = architecture.layers[param.layers[0]].experts
    assert experts
    return param.size // experts.num_experts * experts.top_k


def active_parameter_count(architecture: Architecture) -> int:
    return sum(active_size(architecture, param) for param in param_table(architecture).values())


_Dim = tuple[Axis, int]


def _attention(attention: Attention, hidden: _Dim) -> list[Param]:
    heads = (Axis.HEADS, attention.num_heads * attention.head_dim)
    kv_heads = (Axis.KV_HEADS, attention.num_kv_heads * attention.head_dim)
    projections = {
        "q_proj": ((Axis.HEADS, 2 * heads[1]) if attention.output_gate else heads, hidden),
        "k_proj": (kv_heads, hidden),
        "v_proj": (kv_heads, hidden),
        "o_proj": (hidden, heads),
    }
    if attention.reuses_kv or attention.values_from_keys:
        del projections["v_proj"]
    if attention.reuses_kv:
        del projections["k_proj"]

    params = []
    for name, (outputs, inputs) in projections.items():
        params += _linear(f"self_attn.{name}", outputs, inputs, name in attention.biased_projections)
    for name, all_heads in (("q", heads), ("k", kv_heads)):
        if attention.qk_norm and f"{name}_proj" in projections:
            size = all_heads if attention.qk_norm == "all_heads" else (Axis.HEAD_DIM, attention.head_dim)
            params.append(_norm(f"self_attn.{name}_norm", size))
    if attention.sinks:
        params.append(_param("self_attn.sinks", Role.OTHER, (Axis.HEADS, attention.num_heads)))
    return params


def _delta_net(net: DeltaNet, hidden: _Dim) -> list[Param]:
    heads, values = (Axis.HEADS, net.num_value_heads), (Axis.HEADS, net.num_value_heads * net.value_head_dim)
    gates = (Axis.OTHER, net.num_value_heads)  # too few rows to split by head
    qkv = (Axis.HEADS, 2 * net.num_key_heads * net.key_head_dim + values[1])
    return [
        *_linear("linear_attn.in_proj_qkv", qkv, hidden),
        *_linear("linear_attn.in_proj_z", values, hidden),
        *_linear("linear_attn.in_proj_a", gates, hidden),
        *_linear("linear_attn.in_proj_b", gates, hidden),
        *_linear("linear_attn.out_proj", hidden, values),
        _param("linear_attn.conv1d.weight", Role.OTHER, qkv, (Axis.OTHER, 1), (Axis.OTHER, net.conv_size)),
        _param("linear_attn.A_log", Role.OTHER, heads),
        _param("linear_attn.dt_bias", Role.BIAS, heads),
        _norm("linear_attn.norm", (Axis.HEAD_DIM, net.value_head_dim)),
    ]


def _mlp(name: str, mlp: Mlp, hidden: _Dim, *stack: _Dim) -> list[Param]:
    inner = (Axis.MLP, mlp.intermediate_size)
    up_and_down = [
        *_linear(f"{name}.up_proj", inner, hidden, mlp.bias, *stack),
        *_linear(f"{name}.down_proj", hidden, inner, mlp.bias, *stack),
    ]
    if mlp.activation != "xielu":
        return _linear(f"{name}.gate_proj", inner, hidden, mlp.bias, *stack) + up_and_down
    slopes = [_param(f"{name}.act_fn.{slope}", Role.OTHER, (Axis.OTHER, 1)) for slope in ("alpha_p", "alpha_n")]
    return up_and_down + slopes + [_param(f"{name}.act_fn.{constant}", Role.BUFFER) for constant in ("beta", "eps")]


def _experts(experts: Experts, hidden: _Dim) -> list[Param]:
    one_expert = Mlp(experts.intermediate_size, experts.activation, experts.bias)
    params = _mlp("mlp.experts", one_expert, hidden, (Axis.EXPERT, experts.num_experts))
    params.append(_param("mlp.gate.weight", Role.ROUTER, (Axis.OTHER, experts.num_experts), hidden))
    if experts.bias:
        params.append(_param("mlp.gate.bias", Role.BIAS, (Axis.OTHER, experts.num_experts)))
    if experts.shared_size:
        params += _mlp("mlp.shared_expert", Mlp(experts.shared_size, experts.activation), hidden)
        params.append(_param("mlp.shared_expert_gate.weight", Role.OTHER, (Axis.OTHER, 1), hidden))
    return params


def _linear(name: str, outputs: _Dim, inputs: _Dim, bias: bool = False, *stack: _Dim) -> list[Param]:
    weight = _param(f"{name}.weight", Role.PROJECTION, *stack, outputs, inputs)
    return [weight, _param(f"{name}.bias", Role.BIAS, *stack, outputs)] if bias else [weight]


def _norm(name: str, size: _Dim) -> Param:
    return _param(f"{name}.weight", Role.NORM, size)


def _param(name: str, role: Role, *dims: _Dim) -> Param:
    return Param(name, tuple(size for _, size in dims), tuple(axis for axis, _ in dims), role)
