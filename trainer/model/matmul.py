"""The matrix product of every projection, the loss and the experts.

XLA's fast CPU kernels take a product only if it sums over the left matrix's last axis and has a float32 result. Any
other is widened to float32 and goes to a slower library, so a CPU's bfloat16 instructions would stay unused.

T tokens, on one axis or several, I inputs, O outputs. A stack of weights is a batch of products.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def matmul(x_TI: Array, weight_OI: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns x @ weight.T, in `dtype` or else in the type that both have."""
    return _matmul(x_TI, weight_OI, dtype or x_TI.dtype)


def input_grad(grad_TO: Array, weight_OI: Array, dtype: DTypeLike) -> Array:
    """Returns grad @ weight."""
    return _dot(grad_TO, weight_OI, [grad_TO.ndim - 1], [weight_OI.ndim - 2], weight_OI.ndim - 2, dtype)


def weight_grad(grad_TO: Array, x_TI: Array, dtype: DTypeLike, batch_axes: int = 0) -> Array:
    """Returns grad.T @ x."""

    def sum_over_tokens(grad: Array, x: Array) -> Array:
        tokens = list(range(batch_axes, x.ndim - 1))
        return _dot(grad, x, tokens, tokens, batch_axes, dtype)

    def on_cpu(grad: Array, x: Array) -> Array:
        # XLA makes a transposed copy only for a sum over several axes. Its bfloat16 kernels need one; float32's do not.
        grad, x = (each.reshape(*each.shape[:batch_axes], -1, each.shape[-1]) for each in (grad, x))
        return sum_over_tokens(grad, x) if x.dtype == jnp.float32 else sum_over_tokens(_in_pairs(grad), _in_pairs(x))

    return jax.lax.platform_dependent(grad_TO, x_TI, cpu=on_cpu, default=sum_over_tokens)


def _in_pairs(x_TI: Array) -> Array:
    """Splits the last axis of tokens in two."""
    *others, tokens, size = x_TI.shape
    return jnp.pad(x_TI, [*[(0, 0)] * len(others), (0, tokens % 2), (0, 0)]).reshape(*others, -1, 2, size)


def _dot(
    left: Array, right: Array, left_axes: list[int], right_axes: list[int], batch_axes: int, dtype: DTypeLike
) -> Array:
    batch = list(range(batch_axes))
    dot = partial(jax.lax.dot_general, dimension_numbers=((left_axes, right_axes), (batch, batch)))
    if dtype == jnp.float32:
        return dot(left, right, preferred_element_type=dtype)
    return jax.lax.platform_dependent(
        left,
        right,
        cpu=lambda *both: dot(*both, preferred_element_type=jnp.float32).astype(dtype),
        default=partial(dot, preferred_element_type=dtype),
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x_TI: Array, weight_OI: Array, dtype: DTypeLike) -> Array:
    return _dot(x_TI, weight_OI, [x_TI.ndim - 1], [weight_OI.ndim - 1], weight_OI.ndim - 2, dtype)


def _forward(x_TI: Array, weight_OI: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    return _matmul.fun(x_TI, weight_OI, dtype), (x_TI, weight_OI)


def _backward(dtype: DTypeLike, inputs: tuple[Array, Array], grad_TO: Array) -> tuple[Array, Array]:
    x_TI, weight_OI = inputs
    grad_TO = grad_TO.astype(x_TI.dtype)
    return input_grad(grad_TO, weight_OI, x_TI.dtype), weight_grad(grad_TO, x_TI, weight_OI.dtype, weight_OI.ndim - 2)


_matmul.defvjp(_forward, _backward)


@jax.custom_vjp
def matmul_transposed(x_TI: Array, weight_IO: Array) -> Array:
    """Returns x @ weight. With very few inputs, a CPU finds its gradient several times as fast as `matmul`'s."""
    return input_grad(x_TI, weight_IO, x_TI.dtype)


def _backward_transposed(inputs: tuple[Array, Array], grad_TO: Array) -> tuple[Array, Array]:
    x_TI, weight_IO = inputs
    return matmul(grad_TO, weight_IO), weight_grad(x_TI, grad_TO, weight_IO.dtype)


matmul_transposed.defvjp(lambda *inputs: (matmul_transposed.fun(*inputs), inputs), _backward_transposed)
