"""Attention kernels and the fused loss, against their plain definitions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from graft.trainer import attention, loss
from graft.trainer.compute import ComputeOptions
from graft.trainer.data import Batch
from graft.trainer.sharding import MESH_AXES
from graft.trainer.train_step import loss_fn
from tests.support.training import decoder_logits, load_decoder, single_documents

RANDOM = np.random.default_rng(0)


def attention_inputs(length, size):
    q, k, v = (RANDOM.normal(0, 0.4, (2, length, heads, size)).astype(np.float32) for heads in (4, 2, 2))
    return q, k, v, np.sort(RANDOM.integers(0, 3, (2, length), np.int32))


def with_gradients(kernel, q, k, v, segments, **options):
    def run(q, k, v):
        values, pull = jax.vjp(lambda *qkv: kernel(*qkv, segments, **options), q, k, v)
        return values, pull(jnp.cos(values))

    return jax.tree.leaves(jax.jit(run)(q, k, v))


@pytest.mark.parametrize("window", [None, 11])
def test_blocked_attention_matches_jax(window, monkeypatch):
    def plain(q, k, v, segments):
        mask = (segments[:, :, None] == segments[:, None, :])[:, None]
        near = (window - 1, 0) if window else None
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1, is_causal=True, local_window_size=near)

    monkeypatch.setattr(attention, "QUERY_BLOCK", 16)
    inputs = attention_inputs(40, 8)
    found = with_gradients(attention.KERNELS["xla"], *inputs, window=window, softcap=None)
    for ours, theirs in zip(found, with_gradients(plain, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("options", [{"window": None, "softcap": None}, {"window": 50, "softcap": 2.0}])
def test_splash_in_interpret_mode_matches_xla(options):
    inputs = attention_inputs(384, 64)
    found = with_gradients(partial(attention.KERNELS["splash"], interpret=True), *inputs, **options)
    for splash, xla in zip(found, with_gradients(attention.KERNELS["xla"], *inputs, **options), strict=True):
        np.testing.assert_allclose(splash, xla, atol=1e-4)


@pytest.mark.parametrize(("softcap", "z_loss"), [(None, 0), (3.0, 0.01)])
def test_fused_loss_matches_autodiff(softcap, z_loss, monkeypatch):
    monkeypatch.setattr(loss, "LOSS_CHUNK", 8)
    x, head = RANDOM.normal(size=(3, 7, 16)).astype(np.float32), RANDOM.normal(size=(50, 16)).astype(np.float32)
    targets = np.where(RANDOM.random((3, 7)) < 0.3, -1, RANDOM.integers(0, 50, (3, 7)))

    def plain(x, head):
        logits = softcap * jnp.tanh(x @ head.T / softcap) if softcap else x @ head.T
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return 0.5 * jnp.sum((nats + z_loss * jax.nn.logsumexp(logits, axis=-1) ** 2) * (targets >= 0))

    def fused(x, head):
        return 0.5 * loss.summed_loss(x, head, targets, softcap, z_loss)[0]

    ours, theirs = (jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(x, head)) for f in (fused, plain))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_packed_documents_do_not_see_each_other(tiny):
    decoder, params = load_decoder(tiny)
    apart = single_documents(RANDOM.integers(0, 300, (2, 8)))
    packed = Batch(*(part.reshape(1, 16) for part in apart))._replace(segments=np.repeat([[0, 1]], 8, axis=1))
    expected = decoder_logits(decoder.architecture, params, apart).reshape(1, 16, -1)
    np.testing.assert_allclose(decoder_logits(decoder.architecture, params, packed), expected, atol=1e-5)


def test_remat_and_precision_leave_the_gradient_alone(tiny):
    decoder, params = load_decoder(tiny)
    batch = single_documents(RANDOM.integers(0, 300, (2, 16)))

    def gradient(compute):
        gradients = jax.jit(jax.grad(lambda w: loss_fn(decoder.architecture, compute, w, batch)[0]))(params)
        assert {str(g.dtype) for g in gradients.values()} == {"float32"}
        return np.concatenate([np.ravel(g) for g in gradients.values()])

    expected = gradient(ComputeOptions())
    np.testing.assert_allclose(gradient(ComputeOptions(remat="light")), expected, atol=1e-4)
    error = np.linalg.norm(gradient(ComputeOptions("bfloat16", remat="full")) - expected) / np.linalg.norm(expected)
    assert 1e-4 < error < 0.05


def test_cudnn_attention_lowers_for_a_sharded_gpu_step(monkeypatch):
    """JAX's checks of shapes and types run; only its questions to the absent GPU are answered here."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: capability == "9.0")
    q, k, v, segments = attention_inputs(128, 64)

    def total(*qkv):
        return attention.attend("cudnn", *(x.astype(jnp.bfloat16) for x in qkv), segments, 50, None).sum()

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1, 2, 2), MESH_AXES)):
        program = jax.jit(jax.grad(total, (0, 1, 2))).trace(q, k, v).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in program
