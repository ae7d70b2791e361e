"""The chunked delta net against its definition, a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from graft.trainer.model.delta_net import CHUNK, DeltaNetWeights, gated_delta_net

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 8, 6
CHANNELS = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE


def random_inputs(length, batch=2):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    # From a head that forgets at once, where exp overflows unless it is masked, to one that never forgets.
    a_log = np.log(np.float32([50, 1, 0.01, 1e-5]))
    weights = DeltaNetWeights(normal(CHANNELS, 4), a_log, normal(HEADS), normal(VALUE_SIZE))
    return weights, *(normal(batch, length, size) for size in (CHANNELS, HEADS * VALUE_SIZE, HEADS, HEADS))


def chunked(weights, qkv, z, a, b, segments):
    return gated_delta_net(weights, qkv, z, a, b, segments, KEY_HEADS, 1e-3)


def recurrent(weights, qkv, z, a, b, segments):
    def unit_heads(x):
        x = jnp.repeat(x.reshape(KEY_HEADS, KEY_SIZE), HEADS // KEY_HEADS, axis=0)
        return x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    def one_token(carry, token):
        qkv, z, a, b, is_first = token
        state, recent = (jnp.where(is_first, 0, part) for part in carry)
        recent = jnp.concatenate([recent[:, 1:], qkv[:, None]], axis=1)
        mixed = jax.nn.silu((recent * weights.conv_CW).sum(-1))
        q, k, v = jnp.split(mixed, [KEY_HEADS * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE])
        q, k, v = unit_heads(q) / KEY_SIZE**0.5, unit_heads(k), v.reshape(HEADS, VALUE_SIZE)
        state *= jnp.exp(-jnp.exp(weights.a_log_H) * jax.nn.softplus(a + weights.dt_bias_H))[:, None, None]
        state += jnp.einsum("h,hk,hv->hkv", jax.nn.sigmoid(b), k, v - jnp.einsum("hkv,hk->hv", state, k))
        y = jnp.einsum("hkv,hk->hv", state, q)
        y = weights.norm_V * y / jnp.sqrt((y * y).mean(-1, keepdims=True) + 1e-3)
        return (state, recent), y.ravel() * jax.nn.silu(z)

    empty = jnp.zeros((HEADS, KEY_SIZE, VALUE_SIZE)), jnp.zeros((CHANNELS, 4))
    firsts = segments != jnp.roll(segments, 1, axis=1)
    return jax.vmap(lambda *tokens: jax.lax.scan(one_token, empty, tokens)[1])(qkv, z, a, b, firsts)


def output_and_grads(function, inputs, segments):
    y, backward = jax.vjp(lambda *inputs: function(*inputs, segments), *inputs)
    return jax.tree.leaves((y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))))


def test_chunks_match_the_recurrence_and_reset_at_each_document():
    length = 3 * CHUNK + 9
    weights, qkv, z, a, b = random_inputs(length, batch=3)
    qkv[2], b[2] = qkv[2, 0], 8  # one token over and over, written in full: the worst case of the triangular system
    starts = [[1, 3, 20, CHUNK, 3 * CHUNK - 1], [CHUNK + 1], []]
    segments = np.stack([np.searchsorted(row, np.arange(length), side="right") for row in starts])
    segments[0, 3 * CHUNK - 1 :] = 0  # a number may come again
    found, expected = (
        jax.jit(output_and_grads, static_argnums=0)(function, (weights, qkv, z, a, b), segments)
        for function in (chunked, recurrent)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max(), equal_nan=False)


def test_a_sequence_may_be_shorter_than_the_convolution():
    inputs, segments = random_inputs(2), np.zeros((2, 2), np.int32)
    assert jax.eval_shape(chunked, *inputs, segments).shape == (2, 2, HEADS * VALUE_SIZE)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        step = jax.jit(output_and_grads, static_argnums=0)
        lowered = step.lower(chunked, random_inputs(length), np.zeros((2, length), np.int32))
        return lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes

    assert temporary_bytes(64 * CHUNK) < 8.5 * temporary_bytes(8 * CHUNK)
