"""One decoder layer. Training, evaluation and sampling all run it, and differ only in their `Mixing`.

B batch, S sequence, D hidden size, H heads, K key-value heads, E head_dim, P size of a per-layer input.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.architecture import Architecture, Attention, Layer
from graft.models.params import LAYER_NORMS, layer_params
from graft.trainer.attention import attend, tree_attention
from graft.trainer.compute import ComputeOptions
from graft.trainer.model.delta_net import DeltaNetWeights, gated_delta_net
from graft.trainer.model.feed_forward import activate, feed_forward
from graft.trainer.model.moe import Routing
from graft.trainer.model.rotary import Rotary, apply_rope, document_lengths, rotary
from graft.trainer.model.weights import Params, Weights, normalize

SharedKV = dict[str, tuple[Array, Array]]  # keys and values, each [B, S, K, E], by `Attention.shared_kv`


class Mixing(NamedTuple):
    """How a layer's tokens see earlier ones."""

    # Attention's takes queries, keys, values and sinks. A delta net's takes its weights and its four projections.
    mix: Callable[..., Array]
    rotary: Rotary | None = None


class LayerOutput(NamedTuple):
    x_BSD: Array
    shared_kv: SharedKV  # what this layer leaves for later ones
    routing: Routing | None
    mlp_input_BSD: Array  # what the MLP, or the router, was given


def packed_mixing(
    arch: Architecture, layer: Layer, options: ComputeOptions, segments_BS: Array, positions_BS: Array
) -> Mixing:
    """Returns the mixing of packed sequences, in which a token sees only its own document."""
    if layer.delta_net:
        key_heads = layer.delta_net.num_key_heads
        return Mixing(partial(gated_delta_net, segments_BS=segments_BS, key_heads=key_heads, eps=arch.norm_eps))
    attention = layer.attention
    assert attention

    def mix(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array, sinks_H: Array | None) -> Array:
        window, softcap = attention.sliding_window, attention.softcap
        if options.attention == "tree":
            return tree_attention(q_BSHE, k_BSKE, v_BSKE, segments_BS, positions_BS, window, softcap, sinks_H)
        return attend(options, q_BSHE, k_BSKE, v_BSKE, segments_BS, window, softcap, sinks_H)

    return Mixing(mix, rotary(attention, positions_BS, document_lengths(segments_BS, positions_BS)))


def decoder_layer(
    arch: Architecture,
    layer: Layer,
    options: ComputeOptions,
    mixing: Mixing,
    params: Params,
    x_BSD: Array,
    per_layer_BSP: Array | None,
    shared_kv: SharedKV,
) -> LayerOutput:
    weights = Weights(arch, layer_params(arch, layer), params)
    before_mixer, after_mixer, before_mlp, after_mlp = LAYER_NORMS[arch.norm_placement]

    def norm(name: str | None, x_BSD: Array) -> Array:
        return weights.norm(f"{name}_layernorm", x_BSD) if name else x_BSD

    def add(x_BSD: Array, y_BSD: Array) -> Array:
        return x_BSD + (y_BSD if arch.residual_scale == 1 else arch.residual_scale * y_BSD)

    normed_BSD = norm(before_mixer, x_BSD)
    if layer.attention:
        y_BSD, shared_kv = _self_attention(layer.attention, weights, mixing, normed_BSD, shared_kv)
    else:
        y_BSD, shared_kv = _delta_net(weights, mixing, normed_BSD), {}
    x_BSD = add(x_BSD, norm(after_mixer, y_BSD))

    if arch.norm_placement != "parallel":
        normed_BSD = norm(before_mlp, x_BSD)
    y_BSD, routing = feed_forward(layer, weights, options.experts, normed_BSD, x_BSD)
    x_BSD = add(x_BSD, norm(after_mlp, y_BSD))

    if per_layer_BSP is not None and layer.mlp:
        gate_BSP = activate(layer.mlp.activation, weights.linear("per_layer_input_gate", x_BSD))
        y_BSD = weights.linear("per_layer_projection", gate_BSP * per_layer_BSP)
        x_BSD += weights.norm("post_per_layer_input_norm", y_BSD)
    if arch.layer_scalars:
        x_BSD *= params["layer_scalar"].astype(x_BSD.dtype)
    return LayerOutput(x_BSD, shared_kv, routing, normed_BSD)


def _self_attention(
    attention: Attention, weights: Weights, mixing: Mixing, x_BSD: Array, shared_kv: SharedKV
) -> tuple[Array, SharedKV]:
    turn = mixing.rotary
    assert turn
    rope = partial(apply_rope, turn=turn, interleaved=attention.interleaved_rope)

    def by_head(y_BSO: Array) -> Array:
        return y_BSO.reshape(*y_BSO.shape[:2], -1, attention.head_dim)

    def normed_heads(name: str, y_BSO: Array) -> Array:
        if attention.qk_norm == "all_heads":
            return by_head(weights.norm(name, y_BSO))
        return weights.norm(name, by_head(y_BSO)) if attention.qk_norm else by_head(y_BSO)

    own = [name for name in "qkv" if f"self_attn.{name}_proj.weight" in weights.table]
    projected = dict(zip(own, weights.linears([f"self_attn.{name}_proj" for name in own], x_BSD), strict=True))
    q_BSO, gate_BSHE = projected["q"], None
    if attention.output_gate:
        q_BSO, gate_BSHE = jnp.split(q_BSO.reshape(*x_BSD.shape[:2], attention.num_heads, -1), 2, axis=-1)
    scale = attention.query_scale * (1 if turn.query_scale_BS is None else turn.query_scale_BS[..., None, None])
    q_BSHE = rope(normed_heads("self_attn.q_norm", q_BSO), scale=scale)

    if attention.reuses_kv and attention.shared_kv:
        (k_BSKE, v_BSKE), left = shared_kv[attention.shared_kv], {}
    else:
        k_BSKE = rope(normed_heads("self_attn.k_norm", projected["k"]))
        v_BSKE = by_head(projected["k" if attention.values_from_keys else "v"])
        if attention.value_norm:
            v_BSKE = normalize(weights.arch, v_BSKE)
        left = {attention.shared_kv: (k_BSKE, v_BSKE)} if attention.shared_kv else {}

    y_BSHE = mixing.mix(q_BSHE, k_BSKE, v_BSKE, weights.params.get("self_attn.sinks"))
    if gate_BSHE is not None:
        y_BSHE *= jax.nn.sigmoid(gate_BSHE)
    return weights.linear("self_attn.o_proj", y_BSHE.reshape(*x_BSD.shape[:2], -1)), left


def _delta_net(weights: Weights, mixing: Mixing, x_BSD: Array) -> Array:
    names = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
    own = DeltaNetWeights(*(weights.params[f"linear_attn.{name}"] for name in names))
    projections = weights.linears([f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "a", "b")], x_BSD)
    return weights.linear("linear_attn.out_proj", mixing.mix(own, *projections))
