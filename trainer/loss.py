"""Next-token loss that never holds all the logits, and never computes any twice.

Tokens go a chunk at a time. While a chunk's logits exist, its share of the gradient is taken too,
so the backward pass only has to scale the result. C tokens in a chunk, D hidden size, V vocabulary.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal
from jax.sharding import PartitionSpec as P

from graft.models.params import Axis
from graft.trainer.compute import LOSS_CHUNK, VOCABULARY_BLOCK
from graft.trainer.model.fsdp import plan_gather
from graft.trainer.model.matmul import input_grad, matmul, weight_grad
from graft.trainer.sharding import compute_spec, is_sharded, mesh_axes, shard_map

_Losses = tuple[Array, Array]  # the sums of the objective and of the cross-entropy, and each token's cross-entropy


def logits(x_CD: Array, head_VD: Array, softcap: float | None) -> Array:
    """Returns the logits, vocabulary first: on the CPU, the three products of the loss are faster that way."""
    return _capped(matmul(head_VD.astype(x_CD.dtype), x_CD, jnp.float32), softcap)


def summed_loss(x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float = 0) -> Array:
    """Returns [objective, cross-entropy] in nats, summed over the targets that are not -1. Differentiate the first.

    The objective adds z_loss * (log Z)^2, which keeps logits near zero (PaLM, arXiv 2204.02311).
    """
    return losses(x_BSD, head_VD, targets_BS, softcap, z_loss)[0]


def losses(x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float = 0) -> _Losses:
    """Returns `summed_loss`, and each token's cross-entropy, which has no gradient."""
    head_VD = head_VD.astype(x_BSD.dtype)
    if not is_sharded():
        return _summed(x_BSD, head_VD, targets_BS, softcap, z_loss)

    tokens = compute_spec("batch", "loss_sequence")
    gather = plan_gather(head_VD.shape, (Axis.VOCAB, Axis.HIDDEN), in_use=P())

    def on_each_device(x_BSD: Array, head_VD: Array, targets_BS: Array) -> _Losses:
        sums, nats_BS = _summed(x_BSD, gather(head_VD), targets_BS, softcap, z_loss)
        return sums[None], nats_BS

    on_mesh = shard_map(on_each_device, (tokens, gather.in_spec, tokens), (P(mesh_axes()), tokens))
    sums_by_device, nats_BS = on_mesh(x_BSD, head_VD, targets_BS)
    return sums_by_device.sum(axis=0), nats_BS


def _by_token_chunks(
    x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float
) -> tuple[_Losses, tuple[Array, Array]]:
    """Returns the losses, and the gradients of the hidden states and of the head."""

    def one_chunk(head_grad_VD: Array, chunk: tuple[Array, Array]) -> tuple[Array, tuple[_Losses, Array]]:
        x_CD, targets_C = chunk
        logits_VC = logits(x_CD, head_VD, softcap)
        log_z_C = jax.nn.logsumexp(logits_VC, axis=0)
        found = _losses_from(log_z_C, jnp.take_along_axis(logits_VC, targets_C[None], axis=0)[0], targets_C, z_loss)

        grad_VC = jnp.exp(logits_VC - log_z_C) * jnp.where(targets_C >= 0, 1 + 2 * z_loss * log_z_C, 0)
        grad_VC -= jnp.arange(len(head_VD))[:, None] == targets_C
        grad_VC = _through_cap(grad_VC, logits_VC, softcap).astype(x_CD.dtype)
        head_grad_VD += input_grad(grad_VC, x_CD, jnp.float32)
        return head_grad_VD, (found, weight_grad(grad_VC, head_VD, x_CD.dtype))

    count, hidden_size = targets_BS.size, x_BSD.shape[-1]
    chunks = -(-count // LOSS_CHUNK)
    padding = -count % chunks
    x_NCD = jnp.pad(x_BSD.reshape(count, hidden_size), ((0, padding), (0, 0))).reshape(chunks, -1, hidden_size)
    targets_NC = jnp.pad(targets_BS.ravel(), (0, padding), constant_values=-1).reshape(chunks, -1)
    head_grad_VD, by_chunk = jax.lax.scan(one_chunk, jnp.zeros(head_VD.shape), (x_NCD, targets_NC))
    (sums, nats_NC), x_grad_NCD = by_chunk
    nats_BS = nats_NC.ravel()[:count].reshape(targets_BS.shape)
    x_grad_BSD = x_grad_NCD.reshape(-1, hidden_size)[:count].reshape(x_BSD.shape)
    return (sums.sum(axis=0), nats_BS), (x_grad_BSD, head_grad_VD.astype(head_VD.dtype))


def _by_vocabulary_blocks(
    x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float
) -> tuple[_Losses, Array]:
    """Returns the losses, and the gradient of the hidden states alone. Each block of logits stays in a CPU's cache.

    That gradient is the softmax's mean of the head's rows, less the target's row. The mean is a running one, as in
    FlashAttention (arXiv:2205.14135). T tokens, W tokens of the vocabulary in a block.
    """
    x_TD, targets_T = x_BSD.reshape(-1, x_BSD.shape[-1]), targets_BS.ravel()
    blocks = -(-len(head_VD) // VOCABULARY_BLOCK)
    size = -(-len(head_VD) // blocks)

    def one_block(block: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        max_T, sum_T, rows_TD = running
        first = jnp.minimum(block * size, len(head_VD) - size)  # the last block may overlap the one before
        head_WD = jax.lax.dynamic_slice_in_dim(head_VD, first, size)
        logits_TW = _capped(matmul(x_TD, head_WD, jnp.float32), softcap)
        new_max_T = jnp.maximum(max_T, logits_TW.max(axis=1))
        weights_TW, decay_T = jnp.exp(logits_TW - new_max_T[:, None]), jnp.exp(max_T - new_max_T)
        if len(head_VD) % size:
            weights_TW *= first + jnp.arange(size) >= block * size
        added_TD = input_grad(_through_cap(weights_TW, logits_TW, softcap).astype(x_TD.dtype), head_WD, jnp.float32)
        return new_max_T, decay_T * sum_T + weights_TW.sum(axis=1), decay_T[:, None] * rows_TD + added_TD

    start = jnp.full(len(x_TD), -jnp.inf, jnp.float32), jnp.zeros(len(x_TD)), jnp.zeros(x_TD.shape)
    max_T, sum_T, rows_TD = jax.lax.fori_loop(0, blocks, one_block, start)
    log_z_T, target_TD = max_T + jnp.log(sum_T), head_VD[targets_T].astype(jnp.float32)
    target_logits_T = _capped(jnp.sum(target_TD * x_TD, axis=1), softcap)
    sums, nats_T = _losses_from(log_z_T, target_logits_T, targets_T, z_loss)
    grad_TD = rows_TD * ((1 + 2 * z_loss * log_z_T) / sum_T)[:, None]
    grad_TD -= _through_cap(target_TD, target_logits_T[:, None], softcap)
    grad_TD = jnp.where(targets_T[:, None] >= 0, grad_TD, 0)
    return (sums, nats_T.reshape(targets_BS.shape)), grad_TD.reshape(x_BSD.shape).astype(x_BSD.dtype)


def _losses_from(log_z_C: Array, target_logits_C: Array, targets_C: Array, z_loss: float) -> _Losses:
    nats_C = log_z_C - target_logits_C
    both_2C = jnp.where(targets_C >= 0, jnp.stack([nats_C + z_loss * log_z_C**2, nats_C]), 0)
    return both_2C.sum(axis=-1), both_2C[1]


def _capped(logits: Array, softcap: float | None) -> Array:
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def _through_cap(grad: Array, capped_logits: Array, softcap: float | None) -> Array:
    return grad * (1 - (capped_logits / softcap) ** 2) if softcap else grad


def _forward(
    x_BSD: CustomVJPPrimal, head_VD: CustomVJPPrimal, targets_BS: CustomVJPPrimal, softcap: float | None, z_loss: float
) -> tuple[_Losses, tuple[Array, Array | None]]:
    inputs = x_BSD.value, head_VD.value, targets_BS.value
    if head_VD.perturbed:
        return _by_token_chunks(*inputs, softcap, z_loss)

    def by_token_chunks(x_BSD: Array, head_VD: Array, targets_BS: Array) -> tuple[_Losses, Array]:
        found, (x_grad_BSD, _) = _by_token_chunks(x_BSD, head_VD, targets_BS, softcap, z_loss)
        return found, x_grad_BSD

    on_cpu = partial(_by_vocabulary_blocks, softcap=softcap, z_loss=z_loss)
    found, x_grad_BSD = jax.lax.platform_dependent(*inputs, cpu=on_cpu, default=by_token_chunks)
    return found, (x_grad_BSD, None)


def _backward(
    softcap: float | None, z_loss: float, grads: tuple[Array, Array | None], weights: _Losses
) -> tuple[Array, Array | None, None]:
    x_grad, head_grad = jax.tree.map(lambda grad: (grad * weights[0][0]).astype(grad.dtype), grads)
    return x_grad, head_grad, None


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _summed(x_BSD: Array, head_VD: Array, targets_BS: Array, softcap: float | None, z_loss: float) -> _Losses:
    return _by_token_chunks(x_BSD, head_VD, targets_BS, softcap, z_loss)[0]  # the compiler drops the unused grads


_summed.defvjp(_forward, _backward, symbolic_zeros=True)  # which tells `_forward` whether the head is frozen
