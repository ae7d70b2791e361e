"""Runs a layer on the newest tokens of one text, with what it has kept of the earlier ones.

B batch (1), S new tokens, T all positions, D hidden size, H heads, K key-value heads, E head_dim.
"""

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.architecture import Architecture, Layer
from graft.trainer.attention import causal_mask, masked_attention
from graft.trainer.compute import ComputeOptions
from graft.trainer.model.delta_net import DeltaNetWeights
from graft.trainer.model.layer import LayerOutput, Mixing, SharedKV, decoder_layer, packed_mixing
from graft.trainer.model.rotary import rotary
from graft.trainer.model.weights import Params

Cache = list[Array]  # each [B, T, ...]: attention's keys and values, or a delta net's four projections


def empty_cache(layer: Layer, length: int, precision: str) -> Cache:
    if layer.attention:
        return [jnp.zeros((1, length, layer.attention.num_kv_heads, layer.attention.head_dim), precision)] * 2
    net = layer.delta_net
    assert net
    values = net.num_value_heads * net.value_head_dim
    sizes = (2 * net.num_key_heads * net.key_head_dim + values, values, net.num_value_heads, net.num_value_heads)
    return [jnp.zeros((1, length, size), precision) for size in sizes]


def needs_fresh_cache(arch: Architecture, length: int) -> bool:
    """Whether one more token would give the whole text longrope's other frequencies."""
    ropes = (attention.rope for attention in arch.attentions if attention.rope)
    return any(rope.rope_type == "longrope" and rope.original_max_position_embeddings == length for rope in ropes)


def run_cached_layer(
    arch: Architecture,
    layer: Layer,
    params: Params,
    cache: Cache,
    position: int,
    x_BSD: Array,
    per_layer_BSP: Array | None,
    shared_kv: SharedKV,
) -> tuple[LayerOutput, Cache]:
    """Runs tokens that start at `position`. A delta net goes over the whole text again, which suits short samples."""
    attention, count = layer.attention, x_BSD.shape[1]
    positions_S, all_positions_T = position + jnp.arange(count), jnp.arange(cache[0].shape[1])

    def remember(*new: Array) -> Cache:
        nonlocal cache
        cache = [jax.lax.dynamic_update_slice_in_dim(*pair, position, axis=1) for pair in zip(cache, new, strict=True)]
        return cache

    def attend(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array, sinks_H: Array | None) -> Array:
        assert attention
        k_BTKE, v_BTKE = remember(k_BSKE, v_BSKE)
        mask_ST = causal_mask(positions_S, all_positions_T, attention.sliding_window)
        return masked_attention(q_BSHE, k_BTKE, v_BTKE, mask_ST[None], attention.softcap, sinks_H)

    def delta_net(weights: DeltaNetWeights, *projections: Array) -> Array:
        positions_BT = all_positions_T[None]
        whole = packed_mixing(arch, layer, ComputeOptions(), jnp.zeros_like(positions_BT), positions_BT)
        return jax.lax.dynamic_slice_in_dim(whole.mix(weights, *remember(*projections)), position, count, axis=1)

    mixing = Mixing(delta_net)
    if attention:
        mixing = Mixing(attend, rotary(attention, positions_S[None], jnp.full((1, count), position + count)))
    output = decoder_layer(arch, layer, ComputeOptions(), mixing, params, x_BSD, per_layer_BSP, shared_kv)
    return output, cache
