"""Attention in plain XLA operations, which runs anywhere. The other kernels are checked against it.

B batch, S queries, T keys, H heads, K key-value heads, E head_dim, Q the queries of all the heads in a group.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from graft.trainer.attention.context import ContextSplit
from graft.trainer.compute import QUERY_BLOCK

_MASKED = -1e30
_Pair = tuple[Array, Array]


def xla_attention(
    q_BSHE: Array,
    k_BTKE: Array,
    v_BTKE: Array,
    segments_BT: Array,
    sinks_H: Array | None,
    window: int | None,
    softcap: float | None,
    split: ContextSplit,
) -> Array:
    """Attends a block of queries at a time, skipping the keys that they cannot see. Long sequences keep no scores."""
    if split.length > QUERY_BLOCK or split.shards > 1:
        return blockwise_attention(q_BSHE, k_BTKE, v_BTKE, segments_BT, sinks_H, window, softcap, split)

    def block(start: int) -> Array:
        stop = min(start + size, split.length)
        keys = slice(max(0, start - window) if window else 0, stop)
        mask = causal_mask(jnp.arange(start, stop), jnp.arange(keys.start, stop), window)
        mask &= segments_BT[:, start:stop, None] == segments_BT[:, None, keys]
        return masked_attention(q_BSHE[:, start:stop], k_BTKE[:, keys], v_BTKE[:, keys], mask, softcap, sinks_H)

    size = max(64, split.length // 4)
    return checkpoint_name(jnp.concatenate([block(i) for i in range(0, split.length, size)], axis=1), "attention")


def causal_mask(queries_S: Array, keys_T: Array, window: int | None) -> Array:
    distance_ST = queries_S[:, None] - keys_T
    return (distance_ST >= 0) & (distance_ST < window) if window else distance_ST >= 0


def document_starts(segments_BT: Array) -> Array:
    """Returns, for each token, the index at which its document starts."""
    is_first_BT = segments_BT != jnp.roll(segments_BT, 1, axis=1)
    return jax.lax.cummax(jnp.where(is_first_BT, jnp.arange(segments_BT.shape[1]), 0), axis=1)


def masked_attention(
    q_BSHE: Array, k_BTKE: Array, v_BTKE: Array, mask_BST: Array, softcap: float | None, sinks_H: Array | None = None
) -> Array:
    """Grouped-query attention. A group's heads are stacked as more queries, to get plain matrix products."""
    (batch, length, _, size), groups = q_BSHE.shape, k_BTKE.shape[2]
    scores_BKQT = _scores(q_BSHE.swapaxes(1, 2).reshape(batch, groups, -1, size), k_BTKE.swapaxes(1, 2), softcap)
    scores_BHST = scores_BKQT.reshape(batch, -1, *mask_BST.shape[1:]) + jnp.where(mask_BST, 0, _MASKED)[:, None]
    probs_BHST = _softmax(scores_BHST)
    if sinks_H is not None:
        probs_BHST *= jax.nn.sigmoid(jax.nn.logsumexp(scores_BHST, axis=-1, keepdims=True) - sinks_H[:, None, None])
    probs_BKQT = probs_BHST.reshape(scores_BKQT.shape).astype(v_BTKE.dtype)
    y_BKQE = jnp.einsum("bkqt,bkte->bkqe", probs_BKQT, v_BTKE.swapaxes(1, 2))
    return y_BKQE.reshape(batch, -1, length, v_BTKE.shape[-1]).swapaxes(1, 2)


# Its gradient needs only its result, which halves what the backward pass keeps.
_softmax = jax.custom_vjp(lambda scores: jax.nn.softmax(scores))
_softmax.defvjp(
    lambda scores: (jax.nn.softmax(scores),) * 2,
    lambda probs, grad: (probs * (grad - jnp.sum(probs * grad, axis=-1, keepdims=True)),),
)

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


def _scores(q_BKQE: Array, k_BKTE: Array, softcap: float | None) -> Array:
    scores_BKQT = _product("bkqe,bkte->bkqt", q_BKQE, k_BKTE)
    return softcap * jnp.tanh(scores_BKQT / softcap) if softcap else scores_BKQT


def blockwise_attention(
    q_BSHE: Array,
    k_BTKE: Array,
    v_BTKE: Array,
    segments_BT: Array,
    sinks_H: Array | None,
    window: int | None,
    softcap: float | None,
    split: ContextSplit,
) -> Array:
    """FlashAttention (arXiv:2307.08691) as two loops, so neither the program nor the scores grow with the length.

    N counts blocks of queries, and M blocks of keys.
    """
    (batch, length, heads, _), groups = q_BSHE.shape, k_BTKE.shape[2]
    last_S = split.own(split.order())  # each query sees the keys from its first to its last
    first_BS = document_starts(segments_BT)[:, last_S]
    if window:
        first_BS = jnp.maximum(first_BS, last_S - window + 1)

    def queries(x_BSH: Array) -> Array:
        x_NBSH = _blocks(x_BSH, least=2)  # the early and the late chunk do not share a block
        return x_NBSH.swapaxes(2, 3).reshape(len(x_NBSH), batch, groups, -1, *x_BSH.shape[3:])

    def for_each_head(x: Array) -> Array:
        return queries(jnp.broadcast_to(x, (batch, length, heads)))

    y_NBKQE = _flash(
        queries(q_BSHE),
        _blocks(k_BTKE).swapaxes(2, 3),
        _blocks(v_BTKE).swapaxes(2, 3),
        for_each_head(jnp.float32(_MASKED) if sinks_H is None else sinks_H),
        for_each_head(first_BS[..., None])[:, :, :1],
        for_each_head(last_S[:, None])[:, :1, :1],
        softcap,
    )
    y_NBHSE = y_NBKQE.reshape(len(y_NBKQE), batch, heads, -1, v_BTKE.shape[-1])
    return y_NBHSE.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v_BTKE.shape[-1])[:, :length]


def _blocks(x_BS: Array, least: int = 1) -> Array:
    """Cuts the sequence into equal blocks, along a new first axis. Copies of the last token fill the last block."""
    batch, length, *rest = x_BS.shape
    count = max(least, -(-length // QUERY_BLOCK))
    x_BS = jnp.concatenate([x_BS, jnp.repeat(x_BS[:, -1:], -length % count, axis=1)], axis=1)
    return x_BS.reshape(batch, count, -1, *rest).swapaxes(0, 1)


def _visible(block: Array, size: int, first_B1Q: Array, last_11Q: Array) -> Array:
    keys_T = block * size + jnp.arange(size)
    return (keys_T >= first_B1Q[..., None]) & (keys_T <= last_11Q[..., None])


def attend_to_blocks(
    q_BKQE: Array,
    k_MBKTE: Array,
    v_MBKTE: Array,
    sinks_BKQ: Array | None,
    blocks: _Pair,
    visible: Callable[[Array], Array],
    softcap: float | None,
) -> _Pair:
    """Attends to a range of key blocks, with a running softmax. Returns the result and the log of the softmax's sum."""

    def key_block(block: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        max_BKQ, sum_BKQ, y_BKQE = running
        scores_BKQT = jnp.where(visible(block), _scores(q_BKQE, k_MBKTE[block], softcap), -jnp.inf)
        new_max_BKQ = jnp.maximum(max_BKQ, scores_BKQT.max(axis=-1))
        weights_BKQT, decay_BKQ = jnp.exp(scores_BKQT - new_max_BKQ[..., None]), jnp.exp(max_BKQ - new_max_BKQ)
        added_BKQE = _product("bkqt,bkte->bkqe", weights_BKQT.astype(v_MBKTE.dtype), v_MBKTE[block])
        sum_BKQ = decay_BKQ * sum_BKQ + weights_BKQT.sum(axis=-1)
        return new_max_BKQ, sum_BKQ, decay_BKQ[..., None] * y_BKQE + added_BKQE

    shape = q_BKQE.shape[:3]
    first_max_BKQ = jnp.full(shape, _MASKED, jnp.float32) if sinks_BKQ is None else sinks_BKQ
    start = first_max_BKQ, jnp.ones(shape), jnp.zeros((*shape, v_MBKTE.shape[-1]))
    max_BKQ, sum_BKQ, y_BKQE = jax.lax.fori_loop(*blocks, key_block, start)
    return (y_BKQE / sum_BKQ[..., None]).astype(v_MBKTE.dtype), max_BKQ + jnp.log(sum_BKQ)


def _flash_forward(
    q_NBKQE: Array, k_MBKTE: Array, v_MBKTE: Array, sinks: Array, first: Array, last: Array, softcap: float | None
) -> tuple[Array, tuple[Array, ...]]:
    size = k_MBKTE.shape[3]

    def query_block(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q_BKQE, sinks_BKQ, first_B1Q, last_11Q = inputs
        blocks = first_B1Q.min() // size, last_11Q.max() // size + 1
        visible = partial(_visible, size=size, first_B1Q=first_B1Q, last_11Q=last_11Q)
        return attend_to_blocks(q_BKQE, k_MBKTE, v_MBKTE, sinks_BKQ, blocks, visible, softcap)

    y, log_sums = (checkpoint_name(x, "attention") for x in jax.lax.map(query_block, (q_NBKQE, sinks, first, last)))
    return y, (k_MBKTE, v_MBKTE, q_NBKQE, sinks, first, last, y, log_sums)


def _flash_backward(softcap: float | None, saved: tuple[Array, ...], y_grad: Array) -> tuple[Array | None, ...]:
    k_MBKTE, v_MBKTE, *by_query = saved
    size, dtype = k_MBKTE.shape[3], k_MBKTE.dtype

    def query_block(kv_grads: _Pair, inputs: tuple[Array, ...]) -> tuple[_Pair, _Pair]:
        q_BKQE, sinks_BKQ, first_B1Q, last_11Q, y_BKQE, log_sum_BKQ, y_grad_BKQE = inputs
        mean_grad_BKQ = jnp.sum(y_BKQE.astype(jnp.float32) * y_grad_BKQE, axis=-1)

        def key_block(block: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            q_grad_BKQE, k_grad_MBKTE, v_grad_MBKTE = grads
            scores_BKQT, visible = _scores(q_BKQE, k_MBKTE[block], softcap), _visible(block, size, first_B1Q, last_11Q)
            probs_BKQT = jnp.where(visible, jnp.exp(scores_BKQT - log_sum_BKQ[..., None]), 0)
            probs_grad_BKQT = _product("bkqe,bkte->bkqt", y_grad_BKQE, v_MBKTE[block])
            grad_BKQT = probs_BKQT * (probs_grad_BKQT - mean_grad_BKQ[..., None])
            grad_BKQT = (grad_BKQT * (1 - (scores_BKQT / softcap) ** 2) if softcap else grad_BKQT).astype(dtype)
            return (
                q_grad_BKQE + _product("bkqt,bkte->bkqe", grad_BKQT, k_MBKTE[block]),
                _add_at(k_grad_MBKTE, block, _product("bkqt,bkqe->bkte", grad_BKQT, q_BKQE)),
                _add_at(v_grad_MBKTE, block, _product("bkqt,bkqe->bkte", probs_BKQT.astype(dtype), y_grad_BKQE)),
            )

        blocks = first_B1Q.min() // size, last_11Q.max() // size + 1
        q_grad_BKQE, k_grad, v_grad = jax.lax.fori_loop(*blocks, key_block, (jnp.zeros(q_BKQE.shape), *kv_grads))
        return (k_grad, v_grad), (q_grad_BKQE.astype(dtype), -jnp.exp(sinks_BKQ - log_sum_BKQ) * mean_grad_BKQ)

    zeros = jnp.zeros(k_MBKTE.shape), jnp.zeros(v_MBKTE.shape)
    (k_grad, v_grad), (q_grad, sinks_grad) = jax.lax.scan(query_block, zeros, (*by_query, y_grad))
    return q_grad, k_grad.astype(dtype), v_grad.astype(dtype), sinks_grad, None, None


def _add_at(total: Array, index: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(total, total[index] + part, index, 0)  # in place, unlike a scatter


@partial(jax.custom_vjp, nondiff_argnums=(6,))
def _flash(q: Array, k: Array, v: Array, sinks: Array, first: Array, last: Array, softcap: float | None) -> Array:
    return _flash_forward(q, k, v, sinks, first, last, softcap)[0]


_flash.defvjp(_flash_forward, _flash_backward)
