"""Log-probabilities of given tokens from hidden states, with neither all the logits nor all the head at hand.

B batch, S sequence, N scored hidden states, C a chunk of them, E targets, D hidden size, V a block of the vocabulary.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.models.params import Axis
from graft.trainer.compute import LOSS_CHUNK
from graft.trainer.loss import logits
from graft.trainer.sharding import constrain


class Targets(NamedTuple):
    """The tokens to score. Several may follow one hidden state."""

    sources_BE: np.ndarray  # the index of that state
    tokens_BE: np.ndarray  # -1 for none


class HeadSums(NamedTuple):
    """What some of the vocabulary contributes."""

    log_z_BN: Array
    best_logit_BN: Array
    target_logits_BE: Array  # 0 for a target from elsewhere in the vocabulary

    def log_probs(self, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
        """Returns each target's log-probability, and whether it is the likeliest token."""
        log_z_BN, best_BN, target_logits_BE = (np.asarray(x, np.float64) for x in self)
        log_z_BE, best_BE = (np.take_along_axis(x_BN, targets.sources_BE, 1) for x_BN in (log_z_BN, best_BN))
        return target_logits_BE - log_z_BE, target_logits_BE >= best_BE


@jax.jit
def add_sums(one: HeadSums, other: HeadSums) -> HeadSums:
    log_z_BN, best_BN = jnp.logaddexp(one.log_z_BN, other.log_z_BN), jnp.maximum(one.best_logit_BN, other.best_logit_BN)
    return HeadSums(log_z_BN, best_BN, one.target_logits_BE + other.target_logits_BE)


@jax.jit
def take_states(x_BSD: Array, places_BN: Array) -> Array:
    return constrain(jnp.take_along_axis(x_BSD, places_BN[..., None], axis=1), "batch", None, None)


@partial(jax.jit, static_argnums=(0, 1))
def head_sums(
    precision: str,
    softcap: float | None,
    head_VD: Array,
    x_BND: Array,
    targets: Targets,
    allowed_V: Array | None = None,
) -> HeadSums:
    """Applies a block of the head, whose first token is number 0. `allowed_V` marks the tokens that count towards Z.

    Every host gets the whole result.
    """
    batch, count, hidden_size = x_BND.shape
    chunks = -(-count // LOSS_CHUNK)
    size = -(-count // chunks)
    head_VD = constrain(head_VD.astype(precision), Axis.VOCAB, None)
    x_BND = jnp.pad(x_BND.astype(precision), ((0, 0), (0, chunks * size - count), (0, 0)))
    is_here_BE = (targets.tokens_BE >= 0) & (targets.tokens_BE < len(head_VD))

    def one_chunk(number: Array) -> tuple[Array, Array, Array]:
        x_CD = jax.lax.dynamic_slice_in_dim(x_BND, number * size, size, axis=1).reshape(-1, hidden_size)
        logits_VBC = constrain(logits(x_CD, head_VD, softcap).reshape(-1, batch, size), Axis.VOCAB, "batch", None)
        found_BE = jax.vmap(lambda logits_VC, *index: logits_VC.at[index].get(mode="clip"), (1, 0, 0))(
            logits_VBC, targets.tokens_BE, targets.sources_BE % size
        )
        if allowed_V is not None:
            logits_VBC = jnp.where(allowed_V[:, None, None], logits_VBC, -jnp.inf)
        best_BC = jax.lax.stop_gradient(logits_VBC).max(axis=0)
        log_z_BC = best_BC + jnp.log(jnp.exp(logits_VBC - best_BC).sum(axis=0))
        return log_z_BC, best_BC, jnp.where(is_here_BE & (targets.sources_BE // size == number), found_BE, 0)

    *by_state, by_target = jax.lax.map(one_chunk, jnp.arange(chunks))
    sums = [*(x.swapaxes(0, 1).reshape(batch, -1)[:, :count] for x in by_state), by_target.sum(axis=0)]
    return HeadSums._make(constrain(x, None, None) for x in sums)
