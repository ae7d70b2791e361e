"""Each expert kernel against every expert on every token, and the products that XLA compiles for the CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graft.trainer.loss import summed_loss
from graft.trainer.model.expert_kernels import KERNELS, ExpertWeights
from graft.trainer.model.matmul import matmul
from graft.trainer.model.moe import clamped_swiglu

RANDOM = np.random.default_rng(0)
TOKENS, EXPERTS, HIDDEN, INTERMEDIATE = 333, 9, 16, 24
GLU = partial(clamped_swiglu, alpha=1.702, limit=2.0)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def expert_inputs(experts=EXPERTS, dtype=np.float32):
    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    matrices = [(normal(experts, *shape) / 4).astype(dtype) for shape in shapes]
    weights = ExpertWeights(*matrices, normal(experts, INTERMEDIATE), normal(experts, INTERMEDIATE))
    return weights, normal(TOKENS, HIDDEN, dtype=dtype), normal(TOKENS, 2)


def choices(preferences):
    """Draws two experts for each token. The last preference is for the experts of other devices."""
    return np.argsort(-RANDOM.gumbel(size=(TOKENS, EXPERTS + 1)) - preferences)[:, :2].astype(np.int32)


ROUTINGS = {
    "even": choices([0] * EXPERTS + [-99]),
    "uneven, with unused experts": choices([-99, 4, 2, -99, 1, 0, 0, -2, -99, 1]),
    "all to the last two": choices([-99] * 7 + [0, 0, -99]),
    "all to other devices": np.full((TOKENS, 2), EXPERTS, np.int32),
}


def with_grads(function, *inputs):
    y, backward = jax.vjp(function, *inputs)
    return jax.tree.leaves((y, backward(jnp.cos(y + 1))))


@partial(jax.jit, static_argnums=0)
def run_kernel(kernel, inputs, experts_TK):
    return with_grads(lambda weights, x, scales: KERNELS[kernel](GLU, weights, x, experts_TK, scales), *inputs)


@pytest.mark.parametrize("kernel", ["ragged", "tiled", "batched"])
def test_kernels_drop_no_token_whatever_the_routing(kernel):
    inputs = expert_inputs()
    for name, routing in ROUTINGS.items():
        for ours, theirs in zip(run_kernel(kernel, inputs, routing), run_kernel("dense", inputs, routing), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), equal_nan=False, err_msg=name)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_keep_the_types_of_a_bfloat16_step(kernel):
    inputs = expert_inputs(dtype=jnp.bfloat16)
    found = jax.eval_shape(partial(run_kernel, kernel), inputs, ROUTINGS["even"])
    assert [array.dtype for array in found] == [jnp.bfloat16, *(array.dtype for array in jax.tree.leaves(inputs))]


@pytest.mark.parametrize("kernel", ["tiled", "batched"])
def test_cost_follows_the_active_experts(kernel, monkeypatch):
    """Counts the rows that the loops run, which are the same forward and backward."""

    def count_rows(glu, weights, x, scales, loops):
        return sum(tiles.steps * tiles.assignments_ZGR[0].size for tiles in loops)

    monkeypatch.setattr("graft.trainer.model.expert_kernels._run_tiles", count_rows)
    routing = np.argsort(-RANDOM.gumbel(size=(8192, 64)) - normal(64) / 2)[:, :4]
    rows = jax.jit(KERNELS[kernel], static_argnums=0)(GLU, expert_inputs(64)[0], np.zeros((8192, 1)), routing, None)
    assert routing.size <= rows < 2 * routing.size  # every expert for every token would be 16 times


@pytest.mark.parametrize(("tokens", "weight"), [((7,), (5, 6)), ((2, 3), (5, 6)), ((2, 4), (2, 5, 6))])
def test_matmul_matches_autodiff(tokens, weight):
    inputs = normal(*tokens, 6), normal(*weight)
    found, expected = (jax.jit(partial(with_grads, f))(*inputs) for f in (matmul, lambda x, w: x @ w.mT))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def product_types(program):
    """Returns the input types of each product of a compiled program. XLA widens those that its fast kernels refuse."""
    types = dict(re.findall(r"%(\S+) = (\w+)\[", program))
    operands = re.findall(r" dot\(%(\S+), %(\S+)\)", program)
    return [(types[left], types[right]) for left, right in operands]


def test_every_bfloat16_product_reaches_the_fast_cpu_kernels():
    half = partial(normal, dtype=jnp.bfloat16)
    targets, routing = np.zeros((2, 32), np.int32), ROUTINGS["even"]
    for function, inputs, count in [
        (matmul, (half(1, 63, 32), half(48, 32)), 3),
        (matmul, (half(2, 64, 32), half(48, 32)), 3),
        (lambda x, head: summed_loss(x, head, targets, None), (half(2, 32, 32), half(301, 32)), 3),
        (lambda w, x, scales: KERNELS["tiled"](GLU, w, x, routing, scales), expert_inputs(dtype=jnp.bfloat16), 18),
    ]:
        program = jax.jit(partial(with_grads, function)).lower(*inputs).compile().as_text()
        assert product_types(program) == [("bf16", "bf16")] * count


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_plain_products(platform):
    inputs = normal(2, 64, 32, dtype=jnp.bfloat16), normal(48, 32, dtype=jnp.bfloat16)
    program = jax.jit(partial(with_grads, matmul)).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
    assert program.count("dot_general") == 3
    assert not re.search("f32|transpose|reshape", program)
