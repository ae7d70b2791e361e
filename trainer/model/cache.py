"""Runs a layer on the newest tokens of some texts, with what it has kept of the earlier ones.

B texts, S new tokens, T all positions, D hidden size, H heads, K key-value heads, E head_dim.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.models.architecture import Architecture, Layer
from graft.models.params import Axis
from graft.trainer.attention import causal_mask, masked_attention
from graft.trainer.compute import ComputeOptions
from graft.trainer.model.delta_net import DeltaNetWeights, cached_delta_net
from graft.trainer.model.layer import LayerOutput, Mixing, SharedKV, decoder_layer
from graft.trainer.model.rotary import rotary
from graft.trainer.model.weights import Params
from graft.trainer.sharding import constrain

Cache = tuple[Array, Array]  # attention's keys and values, each [B, K, T, E], or what `cached_delta_net` keeps


class NewTokens(NamedTuple):
    """Which tokens of each text a batch holds. Padding follows them."""

    starts_B: np.ndarray
    counts_B: np.ndarray
    lengths_B: np.ndarray  # of the whole texts, by which longrope picks its frequencies


def empty_cache(layer: Layer, texts: int, length: int, precision: str) -> tuple[np.ndarray, np.ndarray]:
    if attention := layer.attention:
        shape = (texts, attention.num_kv_heads, length, attention.head_dim)
        return np.zeros(shape, jnp.dtype(precision)), np.zeros(shape, jnp.dtype(precision))
    net = layer.delta_net
    assert net
    channels = 2 * net.num_key_heads * net.key_head_dim + net.num_value_heads * net.value_head_dim
    state_shape = (texts, net.num_value_heads, net.key_head_dim, net.value_head_dim)
    return np.zeros((texts, net.conv_size - 1, channels), jnp.dtype(precision)), np.zeros(state_shape, np.float32)


def cache_axes(layer: Layer) -> tuple[str, ...]:
    """Returns the logical axes by which a layer's cache is sharded."""
    return ("batch", Axis.KV_HEADS) if layer.attention else ("batch",)


def run_cached_layer(
    arch: Architecture,
    layer: Layer,
    params: Params,
    cache: Cache,
    new: NewTokens,
    x_BSD: Array,
    per_layer_BSP: Array | None,
    shared_kv: SharedKV,
) -> tuple[LayerOutput, Cache]:
    """Attention can go on from any position that it has kept. A delta net goes on from its last, or starts at 0."""
    attention, net = layer.attention, layer.delta_net
    positions_BS = jnp.arange(x_BSD.shape[1]) + new.starts_B[:, None]

    def attend(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array, sinks_H: Array | None) -> Array:
        nonlocal cache
        assert attention
        cache = _store(cache[0], k_BSKE, positions_BS), _store(cache[1], v_BSKE, positions_BS)
        k_BTKE, v_BTKE = (x.swapaxes(1, 2) for x in cache)  # attention swaps them back, so nothing is copied
        mask_BST = causal_mask(positions_BS.ravel(), jnp.arange(k_BTKE.shape[1]), attention.sliding_window)
        mask_BST = mask_BST.reshape(*positions_BS.shape, -1)
        return masked_attention(q_BSHE, k_BTKE, v_BTKE, mask_BST, attention.softcap, sinks_H)

    def delta_net(weights: DeltaNetWeights, *projections: Array) -> Array:
        nonlocal cache
        assert net
        kept = jax.tree.map(lambda x: jax.vmap(jnp.where, (0, 0, None))(new.starts_B > 0, x, 0), cache)
        y_BSO, cache = cached_delta_net(
            weights,
            *projections,
            cache=kept,
            counts_B=jnp.asarray(new.counts_B),
            key_heads=net.num_key_heads,
            eps=arch.norm_eps,
        )
        return y_BSO

    mixing = Mixing(delta_net)
    if attention:
        mixing = Mixing(attend, rotary(attention, positions_BS, jnp.asarray(new.lengths_B)[:, None]))
    output = decoder_layer(arch, layer, ComputeOptions(), mixing, params, x_BSD, per_layer_BSP, shared_kv)
    return output, jax.tree.map(lambda x: constrain(x, *cache_axes(layer)), cache)


def _store(cache_BKTE: Array, new_BSKE: Array, positions_BS: Array) -> Array:
    """Padding is stored too. It lies after the text, and later tokens replace it before any can see it."""

    def one_head(cache_TE: Array, new_SE: Array, positions_S: Array) -> Array:
        return cache_TE.at[positions_S].set(new_SE, mode="drop", indices_are_sorted=True, unique_indices=True)

    # With one position for all heads, XLA for the CPU would update a slice, and copy the whole cache several times.
    positions_BSK = jnp.broadcast_to(positions_BS[..., None], new_BSKE.shape[:3])
    return jax.vmap(jax.vmap(one_head, (0, 1, 1)))(cache_BKTE, new_BSKE, positions_BSK)
