"""Applies rotary position embeddings. `graft.models.rope` has their frequencies.

B batch, S sequence, H heads, E head_dim, R pairs of channels that are turned.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.architecture import Attention


class Rotary(NamedTuple):
    cos_BSR: Array
    sin_BSR: Array
    query_scale_BS: Array | None = None  # in a model that scales its queries by position


def rotary(attention: Attention, positions_BS: Array, lengths_BS: Array) -> Rotary:
    """Returns the rotation of each position. longrope picks its frequencies by the length of the token's document."""
    rope, head_dim = attention.rope, attention.head_dim
    if not rope:
        shape = (*positions_BS.shape, head_dim // 2)
        return Rotary(jnp.ones(shape), jnp.zeros(shape))
    frequencies = jnp.array(rope.frequencies(head_dim), jnp.float32)
    original_length = rope.original_max_position_embeddings or 0
    if rope.rope_type == "longrope":
        long_frequencies = jnp.array(rope.frequencies(head_dim, long=True), jnp.float32)
        frequencies = jnp.where(lengths_BS[..., None] > original_length, long_frequencies, frequencies)
    angles_BSR = positions_BS[..., None] * frequencies
    turned = Rotary(rope.amplitude * jnp.cos(angles_BSR), rope.amplitude * jnp.sin(angles_BSR))
    if not rope.llama_4_scaling_beta:
        return turned
    return turned._replace(query_scale_BS=1 + rope.llama_4_scaling_beta * jnp.log1p(positions_BS // original_length))


def document_lengths(segments_BS: Array, positions_BS: Array) -> Array:
    """Returns, for each token, one more than the last position of its document."""
    length = segments_BS.shape[1]
    is_last_BS = segments_BS != jnp.roll(segments_BS, -1, axis=1)
    last_BS = jax.lax.cummin(jnp.where(is_last_BS, jnp.arange(length), length - 1), axis=1, reverse=True)
    return positions_BS + last_BS - jnp.arange(length) + 1


def apply_rope(x_BSHE: Array, turn: Rotary, interleaved: bool, scale: Array | float = 1.0) -> Array:
    """Turns channel i of each head with channel i + R, leaves those from 2R on alone, and multiplies by `scale`.

    Interleaved pairs come out in two halves too. That is so for both queries and keys, so their products are the same.
    """
    cos, sin, pairs = scale * turn.cos_BSR[:, :, None], scale * turn.sin_BSR[:, :, None], turn.cos_BSR.shape[-1]
    if interleaved:
        first, second = jnp.unstack(x_BSHE.reshape(*x_BSHE.shape[:-1], pairs, 2), axis=-1)
        rest = []
    else:
        is_partial = 2 * pairs < x_BSHE.shape[-1]
        first, second, *rest = jnp.split(x_BSHE, [pairs, 2 * pairs] if is_partial else 2, axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, *(scale * part for part in rest)]
    return jnp.concatenate(parts, axis=-1).astype(x_BSHE.dtype)
