"""How `distill` moves the new rows: most tokens are seen a few times or never, so they learn mostly together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.trainer.embedding_init.head import Axes

OWN_RATE, SHARED_RATE = 0.03, 0.012  # as shares of a row's typical value
FULL_RATE_STEPS = 24  # longer runs take shorter steps, so that their noise adds up to no more
MOMENTUM, SPREAD_DECAY = 0.5, 0.99
CONSTANT_FEATURE = 2  # what all tokens share is learned fastest


class Descent(NamedTuple):
    """One table's new rows. A step moves them by (own + features @ shared) @ steps."""

    rows_KD: Array
    features_KF: Array
    steps_DD: Array
    momentum_KD: Array
    spread_K: Array  # the running mean square of each row's slope

    @staticmethod
    def begin(rows_KD: np.ndarray, features_KF: np.ndarray, axes: Axes, is_head: bool) -> "Descent":
        # Along the states' strong axes, a small step in a head row is a large one in its logit.
        damping_D = np.sqrt(axes.floor / (axes.power_D + axes.floor)) if is_head else 1
        steps_DD = (axes.turn_DD * damping_D).T * np.sqrt(np.mean(rows_KD**2))
        features_KF = np.c_[np.full(len(rows_KD), CONSTANT_FEATURE), features_KF]
        parts = rows_KD, features_KF, steps_DD, np.zeros_like(rows_KD), np.zeros(len(rows_KD))
        return Descent(*map(jnp.asarray, parts))


@jax.jit
def descend(state: Descent, slope_KD: Array, step: int, steps: int) -> Descent:
    slope_KD = slope_KD @ state.steps_DD.T
    momentum_KD = MOMENTUM * state.momentum_KD + (1 - MOMENTUM) * slope_KD
    spread_K = SPREAD_DECAY * state.spread_K + (1 - SPREAD_DECAY) * (slope_KD**2).mean(axis=1)
    # Adam would move a row that was barely touched as far as any other. The mean under the root holds it back.
    usual_K = jnp.sqrt((spread_K + spread_K.mean()) / (1 - SPREAD_DECAY ** (step + 1)))
    own_KD = momentum_KD / (1 - MOMENTUM ** (step + 1)) / (usual_K[:, None] + 1e-12)
    shared_KD = state.features_KF @ _evened(state.features_KF.T @ momentum_KD)
    pace = jnp.minimum(1, 2 - 2 * step / steps) * jnp.minimum(1, jnp.sqrt(FULL_RATE_STEPS / steps))
    move_KD = pace * (OWN_RATE * own_KD + SHARED_RATE * shared_KD) @ state.steps_DD
    return state._replace(rows_KD=state.rows_KD - move_KD, momentum_KD=momentum_KD, spread_K=spread_K)


def _evened(slope_FD: Array) -> Array:
    """Equal singular values, as in Muon. Else the few steepest directions overshoot before the others have moved."""
    left, values, right = jnp.linalg.svd(slope_FD, full_matrices=False)
    return left * (values > 1e-5 * values[0]) @ right * np.sqrt(max(slope_FD.shape))
