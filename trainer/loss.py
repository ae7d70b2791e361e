"""Next-token loss that never holds all the logits, and never computes any twice.

Tokens go a chunk at a time. While a chunk's logits exist, its share of the gradient is taken too,
so the backward pass only has to scale the result. C tokens in a chunk, D hidden size, V vocabulary.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from graft.models.params import Axis
from graft.trainer.compute import LOSS_CHUNK
from graft.trainer.model.fsdp import plan_gather
from graft.trainer.model.matmul import input_grad, matmul, weight_grad
from graft.trainer.sharding import compute_spec, is_sharded, mesh_axes, shard_map


def logits(x_CD: Array, head_VD: Array, softcap: float | None) -> Array:
    """Returns the logits, vocabulary first: on the CPU, the three products of the loss are faster that way."""
    logits_VC = matmul(head_VD.astype(x_CD.dtype), x_CD, jnp.float32)
    return softcap * jnp.tanh(logits_VC / softcap) if softcap else logits_VC


def summed_loss(x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float = 0) -> Array:
    """Returns [objective, cross-entropy] in nats, summed over the targets that are not -1. Differentiate the first.

    The objective adds z_loss * (log Z)^2, which keeps logits near zero (PaLM, arXiv 2204.02311).
    """
    head_VD = head_VD.astype(x_BSD.dtype)
    if not is_sharded():
        return _summed(x_BSD, head_VD, targets_BS, softcap, z_loss)

    tokens = compute_spec("batch", "loss_sequence")
    gather = plan_gather(head_VD.shape, (Axis.VOCAB, Axis.HIDDEN), in_use=P())

    def on_each_device(x_BSD: Array, head_VD: Array, targets_BS: Array) -> Array:
        return _summed(x_BSD, gather(head_VD), targets_BS, softcap, z_loss)[None]

    sums_by_device = shard_map(on_each_device, (tokens, gather.in_spec, tokens), P(mesh_axes()))
    return sums_by_device(x_BSD, head_VD, targets_BS).sum(axis=0)


def _forward(
    x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float
) -> tuple[Array, tuple[Array, Array]]:
    def one_chunk(head_grad_VD: Array, chunk: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        x_CD, targets_C = chunk
        logits_VC, counted_C = logits(x_CD, head_VD, softcap), targets_C >= 0
        log_z_C = jax.nn.logsumexp(logits_VC, axis=0)
        nats_C = log_z_C - jnp.take_along_axis(logits_VC, targets_C[None], axis=0)[0]
        sums = jnp.where(counted_C, jnp.stack([nats_C + z_loss * log_z_C**2, nats_C]), 0).sum(axis=-1)

        grad_VC = jnp.exp(logits_VC - log_z_C) * jnp.where(counted_C, 1 + 2 * z_loss * log_z_C, 0)
        grad_VC -= jnp.arange(len(head_VD))[:, None] == targets_C
        grad_VC = (grad_VC * (1 - (logits_VC / softcap) ** 2) if softcap else grad_VC).astype(x_CD.dtype)
        head_grad_VD += input_grad(grad_VC, x_CD, jnp.float32)
        return head_grad_VD, (sums, weight_grad(grad_VC, head_VD, x_CD.dtype))

    count, hidden_size = targets_BS.size, x_BSD.shape[-1]
    chunks = -(-count // LOSS_CHUNK)
    padding = -count % chunks
    x_NCD = jnp.pad(x_BSD.reshape(count, hidden_size), ((0, padding), (0, 0))).reshape(chunks, -1, hidden_size)
    targets_NC = jnp.pad(targets_BS.ravel(), (0, padding), constant_values=-1).reshape(chunks, -1)
    head_grad_VD, by_chunk = jax.lax.scan(one_chunk, jnp.zeros(head_VD.shape), (x_NCD, targets_NC))
    sums, x_grad_NCD = by_chunk
    x_grad_BSD = x_grad_NCD.reshape(-1, hidden_size)[:count].reshape(x_BSD.shape)
    return sums.sum(axis=0), (x_grad_BSD, head_grad_VD.astype(head_VD.dtype))


def _backward(
    softcap: float | None, z_loss: float, grads: tuple[Array, Array], weight: Array
) -> tuple[Array, Array, None]:
    x_grad, head_grad = ((grad * weight[0]).astype(grad.dtype) for grad in grads)
    return x_grad, head_grad, None


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _summed(x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float) -> Array:
    return _forward(x_BSD, head_VD, targets_BS, softcap, z_loss)[0]  # the compiler drops the unused grads


_summed.defvjp(_forward, _backward)
