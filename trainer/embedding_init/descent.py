"""The optimizer that tunes new embeddings. Most tokens are seen a few times or never, so they learn mostly together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.trainer.embedding_init.head import PrincipalAxes

OWN_RATE, SHARED_RATE = 0.03, 0.012  # as shares of an embedding's typical value
FULL_RATE_STEPS = 24  # longer runs take shorter steps, so that their noise adds up to no more
MOMENTUM, BETA2 = 0.5, 0.99
CONSTANT_FEATURE = 2  # what all tokens share is learned fastest


class Descent(NamedTuple):
    """One matrix's new embeddings. A step moves them by (own + features @ shared) @ steps."""

    embeddings_KD: Array
    features_KF: Array
    steps_DD: Array
    momentum_KD: Array
    second_moment_K: Array  # the running mean square of each embedding's gradient

    @staticmethod
    def begin(embeddings_KD: np.ndarray, features_KF: np.ndarray, axes: PrincipalAxes, is_head: bool) -> "Descent":
        # Along the states' strong axes, a small step in an output embedding is a large one in its logit.
        damping_D = np.sqrt(axes.floor / (axes.power_D + axes.floor)) if is_head else 1
        steps_DD = (axes.rotation_DD * damping_D).T * np.sqrt(np.mean(embeddings_KD**2))
        features_KF = np.c_[np.full(len(embeddings_KD), CONSTANT_FEATURE), features_KF]
        parts = embeddings_KD, features_KF, steps_DD, np.zeros_like(embeddings_KD), np.zeros(len(embeddings_KD))
        return Descent(*map(jnp.asarray, parts))


@jax.jit
def descend(state: Descent, grad_KD: Array, step: int, steps: int) -> Descent:
    grad_KD = grad_KD @ state.steps_DD.T
    momentum_KD = MOMENTUM * state.momentum_KD + (1 - MOMENTUM) * grad_KD
    second_moment_K = BETA2 * state.second_moment_K + (1 - BETA2) * (grad_KD**2).mean(axis=1)
    # Adam would move an embedding that was barely touched as far as any other. The mean under the root holds it back.
    usual_K = jnp.sqrt((second_moment_K + second_moment_K.mean()) / (1 - BETA2 ** (step + 1)))
    own_KD = momentum_KD / (1 - MOMENTUM ** (step + 1)) / (usual_K[:, None] + 1e-12)
    shared_KD = state.features_KF @ _orthogonalized(state.features_KF.T @ momentum_KD)
    lr_scale = jnp.minimum(1, 2 - 2 * step / steps) * jnp.minimum(1, jnp.sqrt(FULL_RATE_STEPS / steps))
    move_KD = lr_scale * (OWN_RATE * own_KD + SHARED_RATE * shared_KD) @ state.steps_DD
    return state._replace(
        embeddings_KD=state.embeddings_KD - move_KD, momentum_KD=momentum_KD, second_moment_K=second_moment_K
    )


def _orthogonalized(grad_FD: Array) -> Array:
    """Makes the singular values equal, as Muon does. Otherwise the steepest directions overshoot."""
    left, values, right = jnp.linalg.svd(grad_FD, full_matrices=False)
    return left * (values > 1e-5 * values[0]) @ right * np.sqrt(max(grad_FD.shape))
