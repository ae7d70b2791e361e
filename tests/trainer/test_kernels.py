"""Attention kernels and the fused loss, against their plain definitions."""

import re
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from graft.trainer import loss
from graft.trainer.attention import attend, cudnn, splash, xla
from graft.trainer.attention.context import ContextSplit
from graft.trainer.compute import ComputeOptions, max_packed_documents, with_tpu_flags
from graft.trainer.data import Batch
from graft.trainer.sharding import MESH_AXES
from graft.trainer.topology import CHIPS
from graft.trainer.train_step import loss_fn
from tests.support.training import decoder_logits, load_decoder, single_documents
from tests.trainer.cases import case_config
from tests.trainer.mesh_steps import step_on

RANDOM = np.random.default_rng(0)


def attention_inputs(length, size, documents=3):
    q, k, v = (RANDOM.normal(0, 0.4, (2, length, heads, size)).astype(np.float32) for heads in (4, 2, 2))
    return q, k, v, np.sort(RANDOM.integers(0, documents, (2, length), np.int32))


def plain_attention(q, k, v, segments, window, softcap, sinks):
    scores = jnp.einsum("bshe,bthe->bhst", q, k.repeat(2, axis=2))
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    seen = (distance >= 0) & (distance < (window or np.inf)) & (segments[:, :, None] == segments[:, None])
    sink = jnp.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (*scores.shape[:3], 1))
    probs = jax.nn.softmax(jnp.concatenate([jnp.where(seen[:, None], scores, -np.inf), sink], axis=-1))
    return jnp.einsum("bhst,bthe->bshe", probs[..., :-1], v.repeat(2, axis=2))


def assert_attends_plainly(options, inputs, window, softcap, sinks=None):
    *qkv, segments = inputs

    def with_gradients(kernel):
        def run(qkv, sinks):
            values, pull = jax.vjp(lambda qkv, sinks: kernel(*qkv, segments, window, softcap, sinks), qkv, sinks)
            return values, pull(jnp.cos(values))

        return jax.tree.leaves(jax.jit(run)(qkv, sinks))

    found = with_gradients(lambda *inputs: attend(options, *inputs))
    for ours, plain in zip(found, with_gradients(plain_attention), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5, rtol=1e-4)


VARIANTS = [(None, None, None), (11, 2.0, np.float32([-1, 0, 1, 3]))]  # window, softcap and sinks


@pytest.mark.parametrize("block", [16, 512])
@pytest.mark.parametrize("variant", VARIANTS)
def test_xla_attention_matches_its_definition(block, variant, monkeypatch):
    monkeypatch.setattr(xla, "QUERY_BLOCK", block)
    assert_attends_plainly(ComputeOptions(), attention_inputs(71, 6), *variant)


@pytest.mark.parametrize(
    ("length", "block", "variant"),
    [(384, 512, VARIANTS[1]), (1024, 1024, VARIANTS[0])],  # the second is fused
)
def test_splash_in_interpret_mode_matches_the_definition(length, block, variant):
    assert_attends_plainly(
        ComputeOptions(attention="splash", splash_block=block), attention_inputs(length, 20), *variant
    )


@pytest.mark.parametrize("shards", [2, 3, 16])
def test_each_device_of_the_context_axis_has_the_same_causal_work(shards):
    order = ContextSplit(96, shards).order()
    assert sorted(order) == list(range(96)) and len(set(order.reshape(shards, -1).sum(axis=1))) == 1


def test_xla_attention_at_128k_tokens_is_a_small_program_with_no_large_scores():
    def compiled(length):
        q, kv = (jax.ShapeDtypeStruct((1, length, heads, 128), jnp.float32) for heads in (4, 1))
        total = jax.grad(lambda *inputs: attend(ComputeOptions(), *inputs, None, None).sum(), (0, 1, 2))
        return jax.jit(total).lower(q, kv, kv, jax.ShapeDtypeStruct((1, length), jnp.int32)).compile()

    short, long = compiled(2**12), compiled(2**17)
    assert len(long.as_text()) < 1.5 * len(short.as_text())
    assert long.memory_analysis().temp_size_in_bytes < 6 * (2**17 * 4 * 128 * 4)  # a few copies of the queries


def test_tpu_settings_follow_the_generation_and_the_users_flags_win():
    blocks = {name: ComputeOptions(attention="splash").tuned_for(CHIPS[name]).splash_block for name in ("v4", "v6e")}
    assert blocks == {"v4": 512, "v6e": 2048}
    assert splash.block_sizes(ContextSplit(4096), None, 2048)["use_fused_bwd_kernel"]
    assert "use_fused_bwd_kernel" not in splash.block_sizes(ContextSplit(2**17, 16), None, 2048)
    assert splash.block_sizes(ContextSplit(4096), 128, 2048)["block_kv"] == 512
    assert with_tpu_flags("", "v4") == "--xla_enable_async_all_gather=true" and with_tpu_flags("-x", "v3") == "-x"
    own = "--xla_tpu_scoped_vmem_limit_kib=1 --noxla_enable_async_all_gather"
    flags = with_tpu_flags(own, "v5e")
    assert flags.endswith(own) and flags.count("vmem") == flags.count("async_all_gather") == 1 and "fusion" in flags
    assert [name for name in CHIPS if "collective_fusion" in with_tpu_flags("", name)] == ["v5e"]  # fatal on the others


@pytest.mark.parametrize("trained", [(0, 1), (0,)], ids=["head", "frozen_head"])
@pytest.mark.parametrize(("softcap", "z_loss"), [(None, 0), (3.0, 0.01)])
def test_fused_loss_matches_autodiff(softcap, z_loss, trained, monkeypatch):
    monkeypatch.setattr(loss, "VOCABULARY_BLOCK", 16)  # four blocks of 13, of which the last overlaps
    monkeypatch.setattr(loss, "LOSS_CHUNK", 8)
    x, head = RANDOM.normal(size=(3, 7, 16)).astype(np.float32), RANDOM.normal(size=(50, 16)).astype(np.float32)
    targets = np.where(RANDOM.random((3, 7)) < 0.3, -1, RANDOM.integers(0, 50, (3, 7)))

    def plain(x, head):
        logits = softcap * jnp.tanh(x @ head.T / softcap) if softcap else x @ head.T
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return 0.5 * jnp.sum((nats + z_loss * jax.nn.logsumexp(logits, axis=-1) ** 2) * (targets >= 0))

    def fused(x, head):
        return 0.5 * loss.summed_loss(x, head, targets, softcap, z_loss)[0]

    ours, theirs = (jax.tree.leaves(jax.jit(jax.value_and_grad(f, trained))(x, head)) for f in (fused, plain))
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


def lowered_step(config, options, platform, sizes, length):
    """Lowers a whole step. With `data` above 1, its kernels lie inside two `shard_map`s."""
    step = step_on(jax.sharding.AbstractMesh(sizes, MESH_AXES), config | {"num_hidden_layers": 1}, options)
    tokens = jax.ShapeDtypeStruct((1, 4, length), jnp.int32)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), step.abstract_state())  # on no device
    with jax.sharding.use_abstract_mesh(step.mesh):
        traced = jax.jit(step.train_step).trace(state, Batch(*[tokens] * 4), np.float32(0))
        return traced.lower(lowering_platforms=(platform,)).as_text()


def cudnn_backward_call(chip, head_dim):
    """JAX's checks of shapes and types run. Only its questions to the absent GPU are answered here."""
    options, capability = ComputeOptions("bfloat16", "cudnn").tuned_for(CHIPS[chip]), CHIPS[chip].compute_capability
    config = case_config("mistral") | {"head_dim": head_dim, "sliding_window": 50}
    with patch.multiple(
        cudnn.cudnn,
        check_cudnn_version=lambda: 91100,
        check_compute_capability=lambda least: capability >= float(least),
        is_cuda_compute_capability_equal=lambda other: capability == float(other),
    ):
        program = lowered_step(config, options, "cuda", (2, 2, 1, 1, 2), 128)
    return re.search(r".*__cudnn\$fmha\w*Backward.*", program)[0].replace("\\22", "")


def test_cudnn_on_hopper_has_the_packed_layout_a_real_window_and_heads_of_256():
    call = cudnn_backward_call("h100", 256)
    assert "fmhaSoftmaxBackward" in call and "sliding_window_length: 50" in call and "max_seg_per_batch: 16" in call


def test_cudnn_on_ampere_has_a_mask_with_no_gradient_and_any_head_size():
    call = cudnn_backward_call("a100", 60)
    operands, results = call.split("->")
    assert "fmhaScaleBiasSoftmaxBackward" in call and "x128x128xbf16" in operands and "x128x128xbf16" not in results


@pytest.mark.parametrize("documents", [3, max_packed_documents(64) + 9])
def test_the_packed_layout_describes_the_documents_or_xla_takes_over(documents, monkeypatch):
    def as_jax_documents_it(q, k, v, q_seqlen, kv_seqlen, q_offsets, kv_offsets, mask_type, sliding_window_length):
        assert k.shape == q.shape and q_offsets.shape == (2, q_seqlen.shape[1] + 1)
        tokens, starts = np.arange(q.shape[1]), q_offsets[:, :-1, None]
        inside = (tokens >= starts) & (tokens < starts + q_seqlen[..., None])
        mask = jnp.any(inside[..., None] & inside[:, :, None], axis=1)
        return xla.masked_attention(q, k, v, mask & xla.causal_mask(tokens, tokens, sliding_window_length), None)

    monkeypatch.setattr(cudnn.cudnn, "dot_product_attention", as_jax_documents_it)
    options = ComputeOptions(attention="cudnn", packed_layout=True)
    assert_attends_plainly(options, attention_inputs(64, 6, documents), 11, None)


def test_a_step_lowers_for_a_tpu_with_sinks_experts_and_a_context_axis(monkeypatch):
    monkeypatch.setattr(splash, "is_interpreted", lambda: False)
    options = ComputeOptions("bfloat16", "splash", "light", "ragged").tuned_for(CHIPS["v6e"])
    config = case_config("gpt_oss") | {"head_dim": 64, "sliding_window": 128}
    program = lowered_step(config, options, "tpu", (2, 1, 2, 4, 2), 2**14)
    assert program.count("tpu_custom_call") == 3  # the forward kernel runs only once
    assert program.count('"chlo.ragged_dot"') == 9  # three products, each with two gradients, and none is expanded
