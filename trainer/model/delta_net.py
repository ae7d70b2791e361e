"""The gated delta net (arXiv:2412.06464): linear attention with a state matrix for each head.

For each token:  S <- exp(g) S;  S <- S + beta k (v - S^T k)^T;  y = S^T q.
A chunk of tokens is solved at once with matrix products (arXiv:2406.06484), so only one state a chunk is kept.
The state and the convolution start from zero at each document of a packed sequence.

B batch, S sequence, H heads, K key size, V value size, O = H x V, C channels, W convolution width,
N chunks, L and M tokens of a chunk.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from graft.models.params import Axis
from graft.trainer.model.matmul import matmul
from graft.trainer.sharding import compute_spec, is_sharded, shard_map

CHUNK = 64  # a power of two


class DeltaNetWeights(NamedTuple):
    conv_CW: Array  # of the queries', keys' and values' channels
    a_log_H: Array
    dt_bias_H: Array
    norm_V: Array


def gated_delta_net(
    weights: DeltaNetWeights,
    qkv_BSC: Array,
    z_BSO: Array,
    a_BSH: Array,
    b_BSH: Array,
    segments_BS: Array,
    key_heads: int,
    eps: float,
) -> Array:
    """Returns the input of a layer's output projection, from the outputs of its four input projections."""
    mix_tokens = partial(_on_mesh if is_sharded() else _mix_tokens, segments_BS=segments_BS)
    return _gated(mix_tokens, weights, qkv_BSC, z_BSO, a_BSH, b_BSH, key_heads, eps)


def cached_delta_net(
    weights: DeltaNetWeights,
    qkv_BSC: Array,
    *others: Array,
    cache: tuple[Array, Array],
    counts_B: Array,
    key_heads: int,
    eps: float,
) -> tuple[Array, tuple[Array, Array]]:
    """Goes on with one document in each sequence, by its first `counts_B` tokens.

    The cache is the convolution's latest inputs, [B, W - 1, C], and the state, [B, H, K, V].
    """
    latest_BWC, state_BHKV = cache
    kept, whole_BSC = latest_BWC.shape[1], jnp.concatenate([latest_BWC, qkv_BSC], axis=1)
    is_real_BS1 = (jnp.arange(qkv_BSC.shape[1]) < counts_B[:, None])[..., None]

    def mix_tokens(inputs: list[Array], filters: list[Array], *gates: Array) -> Array:
        nonlocal state_BHKV
        documents_BS = jnp.zeros(whole_BSC.shape[:2], jnp.int32)
        by_token = [x[:, kept:] for x in _queries_keys_values(inputs, filters, documents_BS)]
        by_token += [jnp.where(is_real_BS1, gate_BSH, 0) for gate_BSH in gates]  # so that padding changes no state
        if qkv_BSC.shape[1] == 1:
            y_BSHV, state_BHKV = _one_token(state_BHKV, *(x[:, 0] for x in by_token))
        else:
            y_BSHV, state_BHKV = _in_chunks(state_BHKV, documents_BS[:, kept:], *by_token)
        return y_BSHV

    z_BSO, a_BSH, b_BSH = others
    y_BSO = _gated(mix_tokens, weights, whole_BSC, z_BSO, a_BSH, b_BSH, key_heads, eps)
    return y_BSO, (jnp.take_along_axis(whole_BSC, (counts_B[:, None] + jnp.arange(kept))[..., None], 1), state_BHKV)


def _gated(
    mix_tokens: Callable[..., Array],
    weights: DeltaNetWeights,
    qkv_BSC: Array,
    z_BSO: Array,
    a_BSH: Array,
    b_BSH: Array,
    key_heads: int,
    eps: float,
) -> Array:
    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    (batch, length, channels), value_heads = qkv_BSC.shape, a_BSH.shape[-1]
    key_channels = (channels - z_BSO.shape[-1]) // 2
    boundaries, heads = (key_channels, 2 * key_channels), (key_heads, key_heads, value_heads)
    inputs = [x.reshape(batch, length, n, -1) for x, n in zip(jnp.split(qkv_BSC, boundaries, -1), heads, strict=True)]
    conv_WC = weights.conv_CW.reshape(channels, -1).T
    filters = [w.reshape(len(w), n, -1) for w, n in zip(jnp.split(conv_WC, boundaries, -1), heads, strict=True)]
    log_decay_BSH = -jnp.exp(weights.a_log_H) * jax.nn.softplus(a_BSH.astype(jnp.float32) + weights.dt_bias_H)
    beta_BSH = jax.nn.sigmoid(b_BSH.astype(jnp.float32))

    y_BSHV = mix_tokens(inputs, filters, log_decay_BSH, beta_BSH)
    y_BSHV = y_BSHV * jax.lax.rsqrt(jnp.mean(y_BSHV**2, axis=-1, keepdims=True) + eps) * weights.norm_V
    return (y_BSHV.reshape(z_BSO.shape) * jax.nn.silu(z_BSO.astype(jnp.float32))).astype(z_BSO.dtype)


def _on_mesh(
    inputs: list[Array], filters: list[Array], log_decay_BSH: Array, beta_BSH: Array, segments_BS: Array
) -> Array:
    """A head needs its whole sequence, so devices along `context` trade their tokens for a share of the heads."""

    def on_each_device(by_token: tuple[list[Array], Array, Array], filters: list[Array], segments_BS: Array) -> Array:
        inputs, log_decay_BSH, beta_BSH = jax.lax.all_to_all(by_token, "context", 2, 1, tiled=True)
        y_BSHV = _mix_tokens(inputs, filters, log_decay_BSH, beta_BSH, segments_BS)
        return jax.lax.all_to_all(y_BSHV, "context", 1, 2, tiled=True)

    rows, tokens = compute_spec("batch"), compute_spec("batch", "sequence", Axis.HEADS)
    run = shard_map(on_each_device, (tokens, P(None, ("tensor", "context")), rows), tokens)
    return run((inputs, log_decay_BSH, beta_BSH), filters, segments_BS)


def _mix_tokens(
    inputs: list[Array], filters: list[Array], log_decay_BSH: Array, beta_BSH: Array, segments_BS: Array
) -> Array:
    starts_BS = jnp.diff(segments_BS, axis=1, prepend=segments_BS[:, :1]) != 0
    documents_BS = jnp.cumsum(starts_BS, axis=1)  # padding may repeat a document's segment number
    return delta_rule(*_queries_keys_values(inputs, filters, documents_BS), log_decay_BSH, beta_BSH, documents_BS)


def _queries_keys_values(inputs: list[Array], filters: list[Array], documents_BS: Array) -> tuple[Array, Array, Array]:
    q, k, v_BSHV = map(partial(_convolve, documents_BS), inputs, filters)
    q_BSHK, k_BSHK = (jnp.repeat(_l2_normalize(x), v_BSHV.shape[2] // x.shape[2], axis=2) for x in (q, k))
    return q_BSHK * q.shape[-1] ** -0.5, k_BSHK, v_BSHV


@partial(jax.checkpoint, prevent_cse=False)  # or else each shifted copy of the input would be kept
def _convolve(documents_BS: Array, x_BSHK: Array, filter_WHK: Array) -> Array:
    """Returns SiLU of the causal convolution of each channel, within each document."""
    y_BSHK = x_BSHK * filter_WHK[-1]
    for distance in range(1, len(filter_WHK)):
        same_BS = _shift(documents_BS, distance) == documents_BS
        y_BSHK += jnp.where(same_BS[..., None, None], _shift(x_BSHK, distance), 0) * filter_WHK[-1 - distance]
    return jax.nn.silu(y_BSHK)


def _shift(x: Array, distance: int) -> Array:
    """Moves each token later in its sequence, and puts zeros first."""
    padding = [(distance, -distance, 0) if axis == 1 else (0, 0, 0) for axis in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


def _l2_normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def delta_rule(
    q_BSHK: Array, k_BSHK: Array, v_BSHV: Array, log_decay_BSH: Array, beta_BSH: Array, documents_BS: Array
) -> Array:
    """Runs the gated delta rule in float32. Each sequence numbers its documents in rising order."""
    batch, _, heads, key_size = k_BSHK.shape
    state_BHKV = jnp.zeros((batch, heads, key_size, v_BSHV.shape[-1]))
    return _in_chunks(state_BHKV, documents_BS, q_BSHK, k_BSHK, v_BSHV, log_decay_BSH, beta_BSH)[0]


def _one_token(state_BHKV: Array, *by_token: Array) -> tuple[Array, Array]:
    q_BHK, k_BHK, v_BHV, log_decay_BH, beta_BH = by_token
    state_BHKV *= jnp.exp(log_decay_BH)[..., None, None]
    update_BHV = beta_BH[..., None] * (v_BHV - jnp.einsum("bhk,bhkv->bhv", k_BHK, state_BHKV))
    state_BHKV += k_BHK[..., None] * update_BHV[..., None, :]
    return jnp.einsum("bhk,bhkv->bhv", q_BHK, state_BHKV)[:, None], state_BHKV


def _in_chunks(state_BHKV: Array, documents_BS: Array, *by_token: Array) -> tuple[Array, Array]:
    """Returns the outputs and the last state. A state goes in and comes out only if the sequence is one document."""
    q_BSHK, k_BSHK, v_BSHV, log_decay_BSH, beta_BSH = by_token
    batch, length = documents_BS.shape

    def chunked(x: Array) -> Array:
        """Turns [B, S, H, ...] into [N, B, H, L, ...]. Padding comes last, so no token sees it."""
        x = jnp.pad(x, [(0, -length % CHUNK) if axis == 1 else (0, 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(batch, -1, CHUNK, *x.shape[2:]), (1, 2), (0, 3))

    q_NBHLK, k_NBHLK, v_NBHLV, beta_NBHL = map(chunked, (q_BSHK, k_BSHK, v_BSHV, beta_BSH))
    decay_NBHLM, state_decay_NBHL = _decays(chunked(log_decay_BSH), chunked(documents_BS[..., None]))
    attention_NBHLM = matmul(q_NBHLK, k_NBHLK) * decay_NBHLM
    # Each token's update depends on the earlier ones of its chunk. That is a triangular system, solved here.
    system_NBHLM = matmul(k_NBHLK, k_NBHLK) * decay_NBHLM * beta_NBHL[..., None]
    solver_NBHLM = _unit_lower_inverse(system_NBHLM) * beta_NBHL[..., None, :]

    def one_chunk(state_KV: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q_LK, k_LK, v_LV, attention_LM, solver_LM, state_decay_L, end_decay_L = chunk
        updates_LV = solver_LM @ (v_LV - state_decay_L[..., None] * (k_LK @ state_KV))
        y_LV = state_decay_L[..., None] * (q_LK @ state_KV) + attention_LM @ updates_LV
        return state_decay_L[..., -1:, None] * state_KV + (end_decay_L[..., None] * k_LK).mT @ updates_LV, y_LV

    chunks = (q_NBHLK, k_NBHLK, v_NBHLV, attention_NBHLM, solver_NBHLM, state_decay_NBHL, decay_NBHLM[..., -1, :])
    state_BHKV, y_NBHLV = jax.lax.scan(one_chunk, state_BHKV, chunks)
    return jnp.moveaxis(y_NBHLV, (0, 3), (1, 2)).reshape(batch, -1, *v_BSHV.shape[2:])[:, :length], state_BHKV


def _decays(log_decay_NBHL: Array, documents_NBHL: Array) -> tuple[Array, Array]:
    """Returns how much is left at each token: of each earlier token of its chunk, and of the state before the chunk."""
    total_NBHL = jnp.cumsum(log_decay_NBHL, axis=-1)
    sees_NBHLM = jnp.tril(documents_NBHL[..., None] == documents_NBHL[..., None, :])
    # The mask comes before exp, which would overflow for later tokens and make the gradient NaN.
    decay_NBHLM = jnp.exp(jnp.where(sees_NBHLM, total_NBHL[..., None] - total_NBHL[..., None, :], -jnp.inf))
    continues_NBHL = documents_NBHL == jnp.roll(
        documents_NBHL[..., -1:], 1, axis=0
    )  # with several, the first state is 0
    return decay_NBHLM, jnp.where(continues_NBHL, jnp.exp(total_NBHL), 0)


@jax.custom_vjp
def _unit_lower_inverse(x_LM: Array) -> Array:
    """Inverts I + the part of x below its diagonal, by joining inverted blocks on the diagonal in pairs.

    A power series would be inexact where keys repeat. `triangular_solve` can deadlock on several CPU devices.
    """
    row, column = np.indices(x_LM.shape[-2:])
    sizes = 2 ** np.arange(int(math.log2(CHUNK)))
    corners = jnp.array([(row // size % 2 == 1) & (row // size - 1 == column // size) for size in sizes])
    product = partial(jnp.matmul, precision="highest")

    def join_pairs(inverse_LM: Array, corner_LM: Array) -> tuple[Array, None]:
        return inverse_LM - product(inverse_LM, product(jnp.where(corner_LM, x_LM, 0), inverse_LM)), None

    return jax.lax.scan(join_pairs, jnp.eye(CHUNK) - jnp.where(corners[0], x_LM, 0), corners[1:])[0]


_unit_lower_inverse.defvjp(
    lambda x_LM: (_unit_lower_inverse(x_LM),) * 2,
    lambda inverse, grad: (-jnp.tril(inverse.mT @ (grad @ inverse.mT), -1),),
)
