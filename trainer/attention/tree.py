"""Attention in packed trees of tokens, so that several continuations share one context. It has no gradient.

A tree is laid out depth first. A token's position is its depth, and its segment is the index at which its subtree
ends. So token i sees token j if j <= i < segments[j]. A tree with no branches is an ordinary packed document.

B batch, S queries, T keys, H heads, K key-value heads, E head_dim, Q the queries of a group's heads, M blocks.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.params import Axis
from graft.trainer.attention.xla import attend_to_blocks
from graft.trainer.compute import QUERY_BLOCK
from graft.trainer.sharding import compute_spec, is_sharded, shard_map

SMALL_BLOCK = 128  # most trees are short, and a query meets every key of each block that its tree reaches into


def tree_attention(
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BS: Array,
    positions_BS: Array,
    window: int | None,
    softcap: float | None,
    sinks_H: Array | None,
) -> Array:
    run = partial(_on_one_device, window, softcap)
    inputs = q_BSHE, k_BSKE, v_BSKE, segments_BS, positions_BS, None if sinks_H is None else sinks_H.astype(jnp.float32)
    if not is_sharded():
        return run(*inputs)
    heads, rows = compute_spec("batch", None, Axis.HEADS), compute_spec("batch")
    return shard_map(run, (heads, heads, heads, rows, rows, compute_spec(Axis.HEADS)), heads)(*inputs)


def _on_one_device(
    window: int | None,
    softcap: float | None,
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BS: Array,
    positions_BS: Array,
    sinks_H: Array | None,
) -> Array:
    (batch, length, heads, _), groups = q_BSHE.shape, k_BSKE.shape[2]
    size = math.gcd(length, SMALL_BLOCK if length <= 4 * QUERY_BLOCK else QUERY_BLOCK)

    def blocks(x_BS: Array) -> Array:
        return x_BS.reshape(batch, -1, size, *x_BS.shape[2:]).swapaxes(0, 1)

    q_MBHSE, k_MBKTE, v_MBKTE = (blocks(x).swapaxes(2, 3) for x in (q_BSHE, k_BSKE, v_BSKE))
    ends_MBT, positions_MBT = blocks(segments_BS), blocks(positions_BS)
    sinks_BKQ = None if sinks_H is None else jnp.tile(sinks_H.repeat(size).reshape(groups, -1), (batch, 1, 1))

    def query_block(own: Array) -> Array:
        queries_S1 = own * size + jnp.arange(size)[:, None]

        def visible(block: Array) -> Array:
            mask_BST = (block * size + jnp.arange(size) <= queries_S1) & (queries_S1 < ends_MBT[block][:, None])
            if window:
                mask_BST &= positions_MBT[own][..., None] - positions_MBT[block][:, None] < window
            return jnp.tile(mask_BST[:, None], (1, 1, heads // groups, 1))

        first = jnp.argmax(ends_MBT.max(axis=(1, 2)) > own * size)
        q_BKQE = q_MBHSE[own].reshape(batch, groups, -1, q_BSHE.shape[-1])
        return attend_to_blocks(q_BKQE, k_MBKTE, v_MBKTE, sinks_BKQ, (first, own + 1), visible, softcap)[0]

    y_MBHSE = jax.lax.map(query_block, jnp.arange(length // size)).reshape(-1, batch, heads, size, v_BSKE.shape[-1])
    return y_MBHSE.transpose(1, 0, 3, 2, 4).reshape(batch, length, heads, -1)
