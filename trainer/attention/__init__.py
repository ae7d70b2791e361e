"""Causal attention within each document of a packed sequence: splash on TPU, cuDNN on GPU, and XLA anywhere.

B batch, S queries, T keys, H heads, K key-value heads, E head_dim.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.params import Axis
from graft.trainer.attention.context import ContextSplit
from graft.trainer.attention.cudnn import cudnn_attention
from graft.trainer.attention.splash import splash_attention
from graft.trainer.attention.tree import tree_attention
from graft.trainer.attention.xla import causal_mask, masked_attention, xla_attention
from graft.trainer.compute import ComputeOptions
from graft.trainer.sharding import axis_size, compute_spec, is_sharded, shard_map

__all__ = ["attend", "causal_mask", "masked_attention", "tree_attention"]


def attend(
    options: ComputeOptions,
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BS: Array,
    window: int | None,
    softcap: float | None,
    sinks_H: Array | None = None,
) -> Array:
    """Attends with scaled queries. Each sees the `window` latest tokens, and `softcap` bounds scores by a tanh.

    A head's sink is one more score in each softmax, which has no value (gpt-oss).
    """
    split = ContextSplit(q_BSHE.shape[1], axis_size("context"))
    kernels: dict[str, Callable[..., Array]] = {
        "xla": xla_attention,
        "splash": partial(splash_attention, block=options.splash_block),
        "cudnn": partial(cudnn_attention, packed=options.packed_layout),
    }
    run: Callable[..., Array] = partial(kernels[options.attention], window=window, softcap=softcap, split=split)
    if split.shards > 1:
        # The backward pass gathers the keys and values again, so that only one layer at a time holds them whole.
        policy = jax.checkpoint_policies.save_only_these_names("attention")
        run = jax.checkpoint(partial(_across_context, run, split), policy=policy)
    if is_sharded():
        heads = compute_spec("batch", "sequence", Axis.HEADS)
        run = shard_map(run, (heads, heads, heads, compute_spec("batch"), compute_spec(Axis.HEADS)), heads)
    return run(q_BSHE, k_BSKE, v_BSKE, segments_BS, None if sinks_H is None else sinks_H.astype(jnp.float32))


def _across_context(
    kernel: Callable[..., Array],
    split: ContextSplit,
    q_BSHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BT: Array,
    sinks_H: Array | None,
) -> Array:
    """Attends with this device's share of the queries to the whole sequence's keys, which are few with GQA."""
    k_BTKE, v_BTKE = jax.lax.all_gather((k_BSKE, v_BSKE), "context", axis=1, tiled=True)
    return split.restore(kernel(split.balance(q_BSHE), k_BTKE, v_BTKE, segments_BT, sinks_H))
