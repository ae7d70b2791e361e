"""cuDNN's fused attention, for NVIDIA GPUs. JAX has no public way to its packed layout.

B batch, S sequence, H heads, K key-value heads, E head_dim, M the most documents in a sequence.
"""

from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from graft.trainer.attention.context import ContextSplit
from graft.trainer.attention.xla import blockwise_attention, causal_mask, document_starts
from graft.trainer.compute import max_packed_documents


def cudnn_attention(
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BS: Array,
    sinks_H: Array | None,
    window: int | None,
    softcap: float | None,
    split: ContextSplit,
    packed: bool,
) -> Array:
    if softcap or sinks_H is not None or split.shards > 1:
        raise ValueError("cuDNN attention has no softcap, no sinks and no context axis")
    size = q_BSHE.shape[-1]
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -size % 8))) for x in (q_BSHE, k_BSKE, v_BSKE))
    if not packed:
        return _masked(q, k, v, segments_BS, window)[..., :size]

    # More documents than the layout takes are short ones, for which XLA's loops skip almost every block of keys.
    # The checkpoint keeps that rare branch from adding to what every layer saves.
    rarely = jax.checkpoint(partial(blockwise_attention, sinks_H=None, window=window, softcap=None, split=split))
    documents_B = jnp.sum(document_starts(segments_BS) == jnp.arange(split.length), axis=1)
    fits = documents_B.max() <= max_packed_documents(split.length)
    return jax.lax.cond(fits, partial(_packed, window=window), rarely, q, k, v, segments_BS)[..., :size]


def packed_layout(segments_BS: Array) -> tuple[Array, Array]:
    """Returns the documents' lengths, [B, M], and offsets, [B, M + 1]. Unused places hold -1."""
    length = segments_BS.shape[1]
    find = partial(jnp.flatnonzero, size=max_packed_documents(length) + 1, fill_value=length)
    offsets = jax.vmap(find)(document_starts(segments_BS) == jnp.arange(length)).astype(jnp.int32)
    is_used = offsets < length
    return jnp.where(is_used[:, :-1], jnp.diff(offsets), -1), jnp.where(is_used, offsets, -1)


def _packed(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BS: Array, window: int | None) -> Array:
    """Gives cuDNN each document as a sequence of its own, so it skips the other documents and all beyond the window."""
    lengths, offsets = packed_layout(segments_BS)
    # JAX 0.10 scales the keys' offsets by the number of query heads, so the keys must have as many.
    k_BSHE, v_BSHE = (jnp.repeat(x, q_BSHE.shape[2] // x.shape[2], axis=2) for x in (k_BSKE, v_BSKE))
    return cudnn.dot_product_attention(
        q_BSHE,
        k_BSHE,
        v_BSHE,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window if window and window < segments_BS.shape[1] else None,
    )


def _masked(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BS: Array, window: int | None) -> Array:
    """Keeps documents apart with a dense mask. cuDNN takes no window beside a mask, so the mask holds that too."""
    positions = jnp.arange(q_BSHE.shape[1])
    mask_BSS = causal_mask(positions, positions, window) & (segments_BS[:, :, None] == segments_BS[:, None, :])
    # Before 0.12.1, JAX asks cuDNN for the mask's gradient too.
    with patch.object(cudnn, "should_export_dbias", lambda *_: False, create=True):
        return cudnn.dot_product_attention(
            q_BSHE, k_BSKE, v_BSKE, mask=mask_BSS[:, None], mask_type=cudnn.MaskType.CAUSAL
        )
