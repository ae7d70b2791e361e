"""Fits the new tokens' output embeddings to recorded hidden states: a convex problem, without the model."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse

from graft.trainer.loss import logits

BATCH = 256
EPOCHS = 2
AXES = 256  # the strongest axes of the states, along which a token's features may move its embedding
LEARNING_RATES = {"features": 0.003, "gates": 0.03}
BIAS_STATES = 2048
BIAS_ROUNDS = 3
MIN_GAIN = 0.25


class HiddenStates(NamedTuple):
    hidden_ND: np.ndarray
    old_log_z_N: np.ndarray
    from_corpus_N: np.ndarray

    @staticmethod
    def join(parts: list["HiddenStates"]) -> "HiddenStates":
        return HiddenStates(*map(np.concatenate, zip(*parts, strict=True)))


class PrincipalAxes(NamedTuple):
    """The principal axes of the hidden states, strongest first. The first is close to their mean."""

    rotation_DD: np.ndarray
    power_D: np.ndarray  # the states' mean square along each
    floor: float  # the mean of that, without the first

    @staticmethod
    def of(hidden_ND: np.ndarray) -> "PrincipalAxes":
        power_D, rotation_DD = np.linalg.eigh(hidden_ND.T @ hidden_ND / len(hidden_ND))
        power_D = np.maximum(power_D[::-1], 0)
        return PrincipalAxes(rotation_DD[:, ::-1].copy(), power_D, max(float(power_D[1:].mean()), 1e-12))


class _Basis(NamedTuple):
    """Output embeddings = start + features @ weights + gates * guesses, all along the axes."""

    start_KD: Array
    features_KF: Array
    scale_A: Array
    guesses_GKD: Array
    octave_D: Array  # axes 1, 2 to 3, 4 to 7 and so on share a gate

    def embeddings(self, learned: dict[str, Array]) -> Array:
        guessed_KD = (self.guesses_GKD * learned["gates"][:, None, self.octave_D]).sum(axis=0)
        moved_KA = self.features_KF @ (learned["features"] * self.scale_A)
        return (self.start_KD + guessed_KD).at[:, : len(self.scale_A)].add(moved_KA)


def next_token_loss(
    head_KD: Array, hidden_ND: Array, old_log_z_N: Array, targets_NK: Array, softcap: float | None
) -> Array:
    """Mean cross-entropy, without the logits of old targets, which no new embedding changes."""
    logits_KN = logits(hidden_ND, head_KD, softcap)
    chosen_N = (targets_NK.T * logits_KN).sum(axis=0)
    return (jnp.logaddexp(old_log_z_N, jax.nn.logsumexp(logits_KN, axis=0)) - chosen_N).mean()


def fit_head(
    start_KD: np.ndarray,
    guesses_GKD: np.ndarray,
    features_KF: np.ndarray,
    frequency_K: np.ndarray,
    states: HiddenStates,
    targets_NK: sparse.csr_array,
    softcap: float | None,
) -> np.ndarray:
    """Fits output embeddings. It learns only what tokens share, since most of them never occur in `states`.

    They move little along weak axes. That costs the head almost nothing, and keeps a tied one useful as an input.
    """
    axes = PrincipalAxes.of(states.hidden_ND)
    strength_D = axes.power_D / (axes.power_D + axes.floor)
    guesses_GKD = guesses_GKD - (frequency_K / frequency_K.sum() @ guesses_GKD)[:, None]
    basis = _Basis(
        start_KD=jnp.asarray(match_frequencies(start_KD, frequency_K, states, axes, softcap) @ axes.rotation_DD),
        features_KF=jnp.asarray(features_KF),
        scale_A=jnp.asarray(np.sqrt(strength_D / (axes.power_D + axes.floor))[:AXES]),
        guesses_GKD=jnp.asarray(guesses_GKD @ axes.rotation_DD * strength_D),
        octave_D=jnp.asarray(np.log2(np.arange(1, len(strength_D) + 1)).astype(int)),
    )
    learned = {
        "features": jnp.zeros((features_KF.shape[1], len(basis.scale_A))),
        "gates": jnp.zeros((len(guesses_GKD), len(strength_D).bit_length())),
    }
    opt_state, hidden_ND = optax.scale_by_adam().init(learned), states.hidden_ND @ axes.rotation_DD
    random, count = np.random.default_rng(0), len(hidden_ND)
    batches = np.concatenate([random.permutation(count) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    for step, batch in enumerate(batches):
        data = hidden_ND[batch], states.old_log_z_N[batch], targets_NK[batch].toarray()
        learned, opt_state = _step(learned, opt_state, basis, data, 1 - step / len(batches), softcap)
    return match_frequencies(
        np.asarray(basis.embeddings(learned)) @ axes.rotation_DD.T, frequency_K, states, axes, softcap
    )


def match_frequencies(
    head_KD: np.ndarray, frequency_K: np.ndarray, states: HiddenStates, axes: PrincipalAxes, softcap: float | None
) -> np.ndarray:
    """Moves each embedding until its token is predicted as often as the corpus uses it.

    The model has no bias, so the move is along a direction u with h·u near 1 for every state h: a ridge regression.
    """
    u_D = axes.rotation_DD @ (states.hidden_ND.mean(axis=0) @ axes.rotation_DD / (axes.power_D + axes.floor / 10))
    latest = np.flatnonzero(states.from_corpus_N)[-BIAS_STATES:]
    batches = np.resize(latest, (-(-len(latest) // BATCH), BATCH))
    for _ in range(BIAS_ROUNDS):
        sums = [
            _predicted(head_KD, states.hidden_ND[batch], states.old_log_z_N[batch], u_D, softcap) for batch in batches
        ]
        predicted_K, along_u_K = np.sum(sums, axis=0) + 1e-30
        gain_K = along_u_K / predicted_K  # h·u where the token is predicted. If it is small, u is no bias there.
        move_K = np.log(frequency_K * batches.size / predicted_K) / np.maximum(gain_K, 1) * (gain_K > MIN_GAIN)
        head_KD = head_KD + np.outer(move_K, u_D).astype(np.float32)
    return head_KD


@partial(jax.jit, static_argnames="softcap")
def _predicted(head_KD: Array, hidden_ND: Array, old_log_z_N: Array, u_D: Array, softcap: float | None) -> Array:
    """Each token's probability summed over the states: as it is, and weighted by h·u."""
    logits_KN = logits(hidden_ND, head_KD, softcap)
    probs_KN = jnp.exp(logits_KN - jnp.logaddexp(old_log_z_N, jax.nn.logsumexp(logits_KN, axis=0)))
    return jnp.stack([probs_KN.sum(axis=1), probs_KN @ (hidden_ND @ u_D)])


@partial(jax.jit, static_argnames="softcap")
def _step(
    learned: dict[str, Array],
    opt_state: optax.OptState,
    basis: _Basis,
    data: tuple,
    lr_scale: float,
    softcap: float | None,
) -> tuple[dict[str, Array], optax.OptState]:
    grads = jax.grad(lambda learned: next_token_loss(basis.embeddings(learned), *data, softcap=softcap))(learned)  # type: ignore[misc]
    moves, opt_state = optax.scale_by_adam().update(grads, opt_state)
    return {name: value - lr_scale * LEARNING_RATES[name] * moves[name] for name, value in learned.items()}, opt_state
