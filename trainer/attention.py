"""Causal attention within each document of a packed sequence: splash on TPU, cuDNN on GPU, and XLA anywhere.

B batch, S queries, T keys, H heads, K key-value heads, G heads to a group, E head_dim.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from graft.models.params import Axis
from graft.trainer.compute import QUERY_BLOCK
from graft.trainer.sharding import compute_spec, is_sharded


def attend(
    kernel: str,
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BS: Array,
    window: int | None,
    softcap: float | None,
) -> Array:
    """Attends with scaled queries. Each sees the `window` latest tokens, and `softcap` bounds scores by a tanh."""
    run = partial(KERNELS[kernel], window=window, softcap=softcap)
    if is_sharded():
        heads, segments = compute_spec("batch", None, Axis.HEADS), compute_spec("batch")  # each needs whole sequences
        run = jax.shard_map(run, in_specs=(heads, heads, heads, segments), out_specs=heads, check_vma=False)
    return run(q_BSHE, k_BSKE, v_BSKE, segments_BS)


def causal_mask(queries_S: Array, keys_T: Array, window: int | None) -> Array:
    distance_ST = queries_S[:, None] - keys_T
    return (distance_ST >= 0) & (distance_ST < window) if window else distance_ST >= 0


def masked_attention(q_BSHE: Array, k_BTKE: Array, v_BTKE: Array, mask_BST: Array, softcap: float | None) -> Array:
    """Grouped-query attention. A group's heads are stacked as Q = G x S queries, to get plain matrix products."""
    (batch, length, _, size), groups = q_BSHE.shape, k_BTKE.shape[2]
    q_BKQE = q_BSHE.swapaxes(1, 2).reshape(batch, groups, -1, size)
    scores_BKQT = jnp.einsum("bkqe,bkte->bkqt", q_BKQE, k_BTKE.swapaxes(1, 2), preferred_element_type=jnp.float32)
    if softcap:
        scores_BKQT = softcap * jnp.tanh(scores_BKQT / softcap)
    scores_BHST = scores_BKQT.reshape(batch, -1, *mask_BST.shape[1:]) + jnp.where(mask_BST, 0, -1e30)[:, None]
    probs_BKQT = _softmax(scores_BHST).reshape(scores_BKQT.shape).astype(v_BTKE.dtype)
    y_BKQE = jnp.einsum("bkqt,bkte->bkqe", probs_BKQT, v_BTKE.swapaxes(1, 2))
    return y_BKQE.reshape(batch, -1, length, size).swapaxes(1, 2)


# Its gradient needs only its result, which halves what the backward pass keeps.
_softmax = jax.custom_vjp(lambda scores: jax.nn.softmax(scores))
_softmax.defvjp(
    lambda scores: (jax.nn.softmax(scores),) * 2,
    lambda probs, grad: (probs * (grad - jnp.sum(probs * grad, axis=-1, keepdims=True)),),
)


def _xla(q: Array, k: Array, v: Array, segments: Array, window: int | None, softcap: float | None) -> Array:
    """Attends a block of queries at a time, skipping the keys that they cannot see. Long sequences keep no scores."""

    def block(start: int, q: Array, k: Array, v: Array) -> Array:
        stop = min(start + size, length)
        keys = slice(max(0, start - window) if window else 0, stop)
        mask = causal_mask(jnp.arange(start, stop), jnp.arange(keys.start, stop), window)
        mask &= segments[:, start:stop, None] == segments[:, None, keys]
        return masked_attention(q[:, start:stop], k[:, keys], v[:, keys], mask, softcap)

    length = q.shape[1]
    size = min(QUERY_BLOCK, max(64, length // 4))
    run = jax.checkpoint(block, static_argnums=0) if length > QUERY_BLOCK else block
    return checkpoint_name(jnp.concatenate([run(i, q, k, v) for i in range(0, length, size)], axis=1), "attention")


def _splash(
    q: Array, k: Array, v: Array, segments: Array, window: int | None, softcap: float | None, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    mask = splash.LocalMask((length, length), (window - 1, 0), 0) if window else splash.CausalMask((length, length))
    size = math.gcd(length, 512)
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(size, size, size, size, size, size, size, size),
        head_shards=1,
        q_seq_shards=1,
        attn_logits_soft_cap=softcap,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    heads_first = (array.swapaxes(1, 2) for array in (q, k, v))
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments, segments)).swapaxes(1, 2)


def _cudnn(q: Array, k: Array, v: Array, segments: Array, window: int | None, softcap: float | None) -> Array:
    # cuDNN has no segment ids, so a dense mask keeps documents apart. It has no softcap either: see `choose_attention`.
    positions = jnp.arange(q.shape[1])
    mask = causal_mask(positions, positions, window) & (segments[:, :, None] == segments[:, None, :])
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None], scale=1.0, is_causal=True, implementation="cudnn")


KERNELS: dict[str, Callable[..., Array]] = {"xla": _xla, "splash": _splash, "cudnn": _cudnn}
