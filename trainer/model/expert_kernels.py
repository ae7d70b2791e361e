"""Runs each token through its chosen experts on one device. No kernel drops a token, however uneven the routing is.

ragged: `jax.lax.ragged_dot`, for TPUs. Elsewhere XLA expands it to every expert for every token.
tiled: pads each expert's tokens to whole tiles, and loops over the tiles. It runs anywhere, and suits the CPU.
batched: for GPUs. One batched product takes a fixed number of tokens for each expert, and tiles take the overflow.
dense: every expert for every token, to check the others by.

T tokens, K choices of a token, A = T x K assignments, N experts, D hidden size, I intermediate size, R rows of a tile.
A token chooses an expert at most once.
With the experts spread over several `shards`, a choice of expert N stands for one on another device, and adds nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from graft.trainer.model.matmul import input_grad, matmul, weight_grad

Glu = Callable[[Array, Array], Array]  # the activation, of the gate and up projections
Projected = tuple[Array, Array]  # the gate and up projections
Biases = tuple[Array | None, Array | None]  # theirs

CPU_TILE_ROWS = (192, 48)  # a large tile reads its weights less often, and a small one wastes less on padding


class ExpertWeights(NamedTuple):
    gate_NID: Array
    up_NID: Array
    down_NDI: Array
    gate_bias_NI: Array | None = None
    up_bias_NI: Array | None = None
    down_bias_ND: Array | None = None  # `moe.experts` adds this one, so that `tensor` shards do not each add it


def _dense(
    glu: Glu, weights: ExpertWeights, x_TD: Array, experts_TK: Array, scales_TK: Array, shards: int = 1
) -> Array:
    def one_expert(y_TD: Array, expert: tuple[Array, ExpertWeights]) -> tuple[Array, None]:
        number, own = expert
        scale_T = jnp.sum(jnp.where(experts_TK == number, scales_TK, 0), axis=-1)
        projected = x_TD @ own.gate_NID.T, x_TD @ own.up_NID.T
        return y_TD + _hidden(glu, projected, (own.gate_bias_NI, own.up_bias_NI), scale_T) @ own.down_NDI.T, None

    y_TD, _ = jax.lax.scan(one_expert, jnp.zeros(x_TD.shape), (jnp.arange(len(weights.gate_NID)), weights))
    return y_TD.astype(x_TD.dtype)


def _hidden(glu: Glu, projected: Projected, biases: Biases, scale_R: Array) -> Array:
    """Returns the down projection's input. With the router's scale in it, no expert's output is kept for a gradient."""
    (gate_RI, up_RI), (gate_bias, up_bias) = projected, biases
    gate32_RI, up32_RI = gate_RI.astype(jnp.float32), up_RI.astype(jnp.float32)
    if gate_bias is not None and up_bias is not None:
        gate32_RI, up32_RI = gate32_RI + gate_bias, up32_RI + up_bias
    return (glu(gate32_RI, up32_RI) * scale_R[..., None]).astype(gate_RI.dtype)


def _group_sizes(experts_TK: Array, num_experts: int) -> Array:
    return jnp.sum(experts_TK.reshape(-1, 1) == jnp.arange(num_experts), axis=0)


def _ragged(
    glu: Glu, weights: ExpertWeights, x_TD: Array, experts_TK: Array, scales_TK: Array, shards: int = 1
) -> Array:
    num_experts, top_k = len(weights.gate_NID), experts_TK.shape[1]
    order_A, sizes_N = jnp.argsort(experts_TK.ravel()), _group_sizes(experts_TK, num_experts)
    inverse_A, experts_A = jnp.argsort(order_A), experts_TK.ravel()[order_A]

    def local(rows: Array) -> Array:
        """Zeroes the rows after the last group, and their gradient, which `ragged_dot` need not write."""
        return jnp.where(experts_A[:, None] < num_experts, rows, 0)

    def project(rows: Array, weight_NOI: Array) -> Array:
        return local(jax.lax.ragged_dot(local(rows), weight_NOI.mT, sizes_N))

    x_AD = _permute(jnp.repeat(x_TD, top_k, axis=0), order_A, inverse_A)
    gate_AI, up_AI = (checkpoint_name(project(x_AD, w), "projection") for w in (weights.gate_NID, weights.up_NID))
    biases = jax.tree.map(  # as a product: a gather's gradient would be a scatter
        lambda bias_NI: jax.nn.one_hot(experts_A, num_experts, dtype=bias_NI.dtype) @ bias_NI,
        (weights.gate_bias_NI, weights.up_bias_NI),
    )
    hidden_AI = _hidden(glu, (gate_AI, up_AI), biases, _permute(scales_TK.ravel(), order_A, inverse_A))
    y_AD = _permute(project(hidden_AI, weights.down_NDI), inverse_A, order_A)
    return y_AD.reshape(len(x_TD), top_k, -1).sum(axis=1)


# Its gradient is a gather too. JAX's own would be a scatter, which is slow on TPUs.
_permute = jax.custom_vjp(lambda rows, order, inverse: rows[order])
_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, grad: (grad[inverse], None, None),
)


class _Tiles(NamedTuple):
    """Assignments in tiles of one expert each. A loop takes G tiles in each of at most Z steps."""

    experts_ZG: Array | None  # None for one tile of each expert, in order
    assignments_ZGR: Array  # A in the rows that only pad a tile
    steps: Array | int


class _Groups(NamedTuple):
    """The assignments that are not in a tile yet. An expert's are order[start : start + size]."""

    order_A: Array
    starts_N: Array
    sizes_N: Array

    @classmethod
    def of(cls, experts_TK: Array, num_experts: int) -> "_Groups":
        sizes_N = _group_sizes(experts_TK, num_experts)
        return cls(jnp.argsort(experts_TK.ravel()), jnp.cumsum(sizes_N) - sizes_N, sizes_N)

    def split(self, counts_N: Array) -> tuple["_Groups", "_Groups"]:
        return self._replace(sizes_N=counts_N), _Groups(self.order_A, self.starts_N + counts_N, self.sizes_N - counts_N)

    def assignments(self, experts_ZG: Array, ranks_ZGR: Array) -> Array:
        found_ZGR = self.order_A.at[self.starts_N[experts_ZG, None] + ranks_ZGR].get(mode="clip")
        return jnp.where(ranks_ZGR < self.sizes_N[experts_ZG, None], found_ZGR, len(self.order_A))

    def tiles(self, rows: int, at_once: int, most_tiles: int) -> _Tiles:
        tiles_N = _ceil_divide(self.sizes_N, rows)
        ends_N = jnp.cumsum(tiles_N)
        numbers_ZG = jnp.arange(_ceil_divide(most_tiles, at_once) * at_once).reshape(-1, at_once)
        experts_ZG = jnp.sum(numbers_ZG[..., None] >= ends_N[:-1], axis=-1)
        ranks_ZGR = (numbers_ZG - (ends_N - tiles_N)[experts_ZG])[..., None] * rows + jnp.arange(rows)
        return _Tiles(experts_ZG, self.assignments(experts_ZG, ranks_ZGR), _ceil_divide(ends_N[-1], at_once))


def _ceil_divide(count: Any, divisor: int) -> Any:
    return -(-count // divisor)


def _tiled(
    glu: Glu, weights: ExpertWeights, x_TD: Array, experts_TK: Array, scales_TK: Array, shards: int = 1
) -> Array:
    num_experts, (large, small), loops = len(weights.gate_NID), CPU_TILE_ROWS, []
    groups = _Groups.of(experts_TK, num_experts)
    if len(x_TD) >= large:
        whole, groups = groups.split(groups.sizes_N // large * large)
        loops.append(whole.tiles(large, 1, experts_TK.size // large))
    loops.append(groups.tiles(small, 1, num_experts * _ceil_divide(min(len(x_TD), large), small)))
    return _run_tiles(glu, weights, x_TD, scales_TK, loops)


def _batched(
    glu: Glu, weights: ExpertWeights, x_TD: Array, experts_TK: Array, scales_TK: Array, shards: int = 1
) -> Array:
    """A tile of the overflow needs a copy of its expert's weights, so most tokens should fit in the first product."""
    num_experts = len(weights.gate_NID)
    even_share = experts_TK.size / (num_experts * shards)
    capacity = 16 * math.ceil(1.25 * even_share / 16)
    groups = _Groups.of(experts_TK, num_experts)
    first, overflow = groups.split(jnp.minimum(groups.sizes_N, capacity))
    loops = [
        _Tiles(None, first.assignments(jnp.arange(num_experts)[None], jnp.arange(capacity)), steps=1),
        overflow.tiles(capacity, _ceil_divide(num_experts, 8), _ceil_divide(experts_TK.size, capacity)),
    ]
    return _run_tiles(glu, weights, x_TD, scales_TK, loops)


def _take(rows: Array, indices: Array) -> Array:
    return rows.at[indices].get(mode="fill", fill_value=0)


def _tile_weights(weights: ExpertWeights, tiles: _Tiles, step: Array) -> ExpertWeights:
    if tiles.experts_ZG is None:
        return weights
    experts_G = tiles.experts_ZG[step]
    return jax.tree.map(lambda weight: weight.at[experts_G].get(mode="promise_in_bounds"), weights)


def _add_tile_grads(totals: ExpertWeights, grads: ExpertWeights, tiles: _Tiles, step: Array) -> ExpertWeights:
    if tiles.experts_ZG is None:
        return jax.tree.map(jnp.add, totals, grads)
    experts_G = tiles.experts_ZG[step]
    return jax.tree.map(lambda total, grad: total.at[experts_G].add(grad), totals, grads)


def _tile_hidden(glu: Glu, projected: Projected, own: ExpertWeights, scale_GR: Array) -> Array:
    biases = jax.tree.map(lambda bias_GI: bias_GI[:, None], (own.gate_bias_NI, own.up_bias_NI))
    return _hidden(glu, projected, biases, scale_GR)


def _tiles_forward(glu: Glu, weights: ExpertWeights, x_TD: Array, scales_TK: Array, loops: list[_Tiles]) -> tuple:
    def one_step(tiles: _Tiles, step: Array, carry: tuple[Array, Projected]) -> tuple[Array, Projected]:
        y_TD, kept = carry
        own, assignments_GR = _tile_weights(weights, tiles, step), tiles.assignments_ZGR[step]
        tokens_GR = assignments_GR // scales_TK.shape[1]
        x_GRD = _take(x_TD, tokens_GR)
        projected = matmul(x_GRD, own.gate_NID), matmul(x_GRD, own.up_NID)
        hidden_GRI = _tile_hidden(glu, projected, own, _take(scales_TK.ravel(), assignments_GR))
        y_TD = y_TD.at[tokens_GR].add(matmul(hidden_GRI, own.down_NDI, jnp.float32), mode="drop")
        return y_TD, jax.tree.map(lambda every, one: every.at[step].set(one), kept, projected)

    y_TD, kept_by_loop = jnp.zeros(x_TD.shape), []
    for tiles in loops:
        empty_ZGRI = jnp.zeros((*tiles.assignments_ZGR.shape, weights.gate_NID.shape[1]), x_TD.dtype)
        y_TD, kept = jax.lax.fori_loop(0, tiles.steps, partial(one_step, tiles), (y_TD, (empty_ZGRI, empty_ZGRI)))
        kept_by_loop.append(jax.tree.map(lambda array: checkpoint_name(array, "projection"), kept))
    return y_TD.astype(x_TD.dtype), (weights, x_TD, scales_TK, loops, kept_by_loop)


def _tiles_backward(glu: Glu, saved: tuple, y_grad_TD: Array) -> tuple:
    weights, x_TD, scales_TK, loops, kept_by_loop = saved

    def one_step(tiles: _Tiles, kept: Projected, step: Array, grads: tuple) -> tuple:
        weight_grads, x_grad_TD, scale_grad_A = grads
        own, assignments_GR = _tile_weights(weights, tiles, step), tiles.assignments_ZGR[step]
        tokens_GR = assignments_GR // scales_TK.shape[1]
        x_GRD, y_grad_GRD = _take(x_TD, tokens_GR), _take(y_grad_TD, tokens_GR)
        projected, scale_GR = (kept[0][step], kept[1][step]), _take(scales_TK.ravel(), assignments_GR)
        hidden_GRI, hidden_vjp = jax.vjp(partial(_tile_hidden, glu), projected, own, scale_GR)
        (gate_grad, up_grad), own_grads, scale_grad_GR = hidden_vjp(input_grad(y_grad_GRD, own.down_NDI, x_TD.dtype))
        own_grads = own_grads._replace(
            gate_NID=weight_grad(gate_grad, x_GRD, jnp.float32, batch_axes=1),
            up_NID=weight_grad(up_grad, x_GRD, jnp.float32, batch_axes=1),
            down_NDI=weight_grad(y_grad_GRD, hidden_GRI, jnp.float32, batch_axes=1),
        )
        x_grad_GRD = input_grad(gate_grad, own.gate_NID, jnp.float32) + input_grad(up_grad, own.up_NID, jnp.float32)
        return (
            _add_tile_grads(weight_grads, own_grads, tiles, step),
            x_grad_TD.at[tokens_GR].add(x_grad_GRD, mode="drop"),
            scale_grad_A.at[assignments_GR].add(scale_grad_GR, mode="drop"),
        )

    grads = jax.tree.map(lambda array: jnp.zeros(array.shape), (weights, x_TD, scales_TK.ravel()))
    for tiles, kept in zip(loops, kept_by_loop, strict=True):
        grads = jax.lax.fori_loop(0, tiles.steps, partial(one_step, tiles, kept), grads)
    inputs = (weights, x_TD, scales_TK)
    return *jax.tree.map(lambda grad, array: grad.reshape(array.shape).astype(array.dtype), grads, inputs), None


# The number of steps depends on the routing, and JAX cannot differentiate such a loop.
_run_tiles = jax.custom_vjp(lambda *inputs: _tiles_forward(*inputs)[0], nondiff_argnums=(0,))
_run_tiles.defvjp(_tiles_forward, _tiles_backward)

KERNELS: dict[str, Callable[..., Array]] = {"ragged": _ragged, "tiled": _tiled, "batched": _batched, "dense": _dense}
