"""A matrix product with a single token on a CPU, which is most of the work of generating one text.

Its time is that of reading the weights. XLA's fast CPU kernels take no product with one row, so it is given another.

I inputs, O outputs, G groups of outputs.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from graft.trainer.model.matmul import matmul
from graft.trainer.sharding import is_sharded

GROUPS = 8


def is_one_token_on_cpu(x_I: Array) -> bool:
    return x_I.size == x_I.shape[-1] and jax.default_backend() == "cpu" and not is_sharded()


def one_token_matmul(x_I: Array, weight_OI: Array) -> Array:
    """Returns x @ weight.T in float32, for weights in bfloat16 or float32. `x_I` may have further axes of size 1."""
    x_1I = x_I.reshape(1, -1).astype(jnp.float32)
    if weight_OI.dtype == jnp.bfloat16:
        # Two rows: the token in bfloat16, and what that rounding lost. So the weights are never widened in memory.
        rounded_1I = jax.lax.reduce_precision(x_1I, exponent_bits=8, mantissa_bits=7)  # XLA may drop a pair of casts
        y = matmul(jnp.concatenate([rounded_1I, x_1I - rounded_1I]).astype(jnp.bfloat16), weight_OI, jnp.float32).sum(0)
    else:
        weight_GOI = weight_OI.reshape(math.gcd(len(weight_OI), GROUPS), -1, weight_OI.shape[1])
        y = jnp.einsum("goi,gi->go", weight_GOI, x_1I.repeat(len(weight_GOI), axis=0))
    return y.reshape(*x_I.shape[:-1], -1)
