"""JAX's splash attention, a Pallas kernel for TPUs that skips the blocks which the mask hides."""

import math
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import Array

from graft.trainer.attention.context import ContextSplit
from graft.trainer.compute import PLAIN_SPLASH_BLOCK

MAX_FUSED_BLOCKS = 4  # the fused backward kernel holds a copy of the queries' gradient for each block of keys


def splash_attention(
    q_BSHE: Array,
    k_BTKE: Array,
    v_BTKE: Array,
    segments_BT: Array,
    sinks_H: Array | None,
    window: int | None,
    softcap: float | None,
    split: ContextSplit,
    block: int,
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([_mask_class()(split, window)] * q_BSHE.shape[2]),
        block_sizes=splash.BlockSizes(**block_sizes(split, window, block)),
        head_shards=1,
        q_seq_shards=split.shards,
        attn_logits_soft_cap=softcap,
        residual_checkpoint_name="attention",
        interpret=is_interpreted(),
    )
    # The kernel's tables are by query, [queries], or by block, [1, query blocks, key blocks].
    kernel = jax.tree.map(lambda table: split.own(table, axis=0 if table.ndim == 1 else 1), kernel)
    segments = splash.SegmentIds(split.own(segments_BT[:, split.order()], axis=1), segments_BT)
    heads_first = (array.swapaxes(1, 2) for array in (q_BSHE, k_BTKE, v_BTKE))
    return jax.vmap(kernel, in_axes=(0, 0, 0, 0, None))(*heads_first, segments, sinks_H).swapaxes(1, 2)


def is_interpreted() -> bool:
    """Whether Pallas interprets the kernel, as it must for CPU devices. Only tests do that, since it is slow."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def block_sizes(split: ContextSplit, window: int | None, largest: int) -> dict[str, Any]:
    """Chooses blocks that divide each chunk of queries, and are not much wider than the window."""
    while window and largest > max(window, PLAIN_SPLASH_BLOCK):
        largest //= 2
    size = math.gcd(largest, split.length if split.shards == 1 else split.length // (2 * split.shards))
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), size)
    if size > PLAIN_SPLASH_BLOCK and split.length <= MAX_FUSED_BLOCKS * size:
        return sizes | {"use_fused_bwd_kernel": True}
    return sizes | {"block_q_dq": size, "block_kv_dq": size}


@cache
def _mask_class() -> type:
    """Defines the mask on first use, since Pallas is slow to import."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    class BalancedMask(splash.LocalMask):
        """A causal mask, with an optional window, whose queries are in the order of a ContextSplit."""

        def __init__(self, split: ContextSplit, window: int | None) -> None:
            super().__init__((split.length, split.length), (window - 1 if window else None, 0), offset=0)
            self.q_sequence, self.window = split.order(), window or split.length

        def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
            # splash reads every block while tracing. Computing them all would take minutes at 128k tokens.
            queries, keys = self.q_sequence[index[0]], range(self.shape[1])[index[1]]
            nearest, farthest = queries.min() - keys[-1], queries.max() - keys[0]
            is_full = nearest >= 0 and farthest < self.window
            if is_full or farthest < 0 or nearest >= self.window:
                return _uniform_block(len(queries), len(keys), bool(is_full))
            return super().__getitem__(index)

    return BalancedMask


@cache
def _uniform_block(queries: int, keys: int, value: bool) -> np.ndarray:
    return np.full((queries, keys), value)
