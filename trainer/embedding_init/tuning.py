"""Trains the new embeddings through the frozen model, on next-token loss with the corpus's counts as dense targets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.progress import progress
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.trainer.embedding_init.descent import Descent, descend
from graft.trainer.embedding_init.frozen import FrozenModel
from graft.trainer.embedding_init.head import HiddenStates, PrincipalAxes, next_token_loss
from graft.trainer.embedding_init.sample import BATCH, CalibrationText, Snippets

TEACHER_WEIGHT = 0.05
ENGLISH_STATES, ENGLISH_WEIGHT = 1024, 0.25  # in each step
ENGLISH_MARGIN = 5  # nats. The English sample is small, and other English comes closer to the new tokens.

Teacher = Callable[[np.ndarray], Array]  # from ids [B, S] to the hidden states [N, D] that they should give


def tune(
    matrices: EmbeddingMatrices,
    frozen: FrozenModel,
    sample: CalibrationText,
    start: NewEmbeddings,
    states: HiddenStates,
    english: HiddenStates,
    snippets: Snippets,
    teacher: Teacher | None = None,
) -> NewEmbeddings:
    """Takes a step for each batch of snippets. `states` and `english` were recorded with the embeddings in `start`."""
    axes = PrincipalAxes.of(np.r_[states.hidden_ND, np.resize(english.hidden_ND, states.hidden_ND.shape)])
    features_KF = np.c_[sample.features(as_input=True)[:, 1:], sample.features(as_input=False)[:, 1:]]
    trained = dict.fromkeys([matrices.embedding, matrices.head])  # per-layer embeddings stay as they are
    descents = {name: Descent.begin(start[name], features_KF, axes, name == matrices.head) for name in trained}

    steps, random = len(snippets) // BATCH, np.random.default_rng(sample.seed)
    with progress("Training the new embeddings", len(snippets) * snippets.length, "tokens") as bar:
        for step in range(steps):
            embeddings: dict[str, Any] = start | {name: descent.embeddings_KD for name, descent in descents.items()}
            grads = _grads(frozen, sample, matrices, embeddings, snippets[step * BATCH : (step + 1) * BATCH], teacher)
            if not sample.is_english:
                drawn = np.resize(random.permutation(len(english.hidden_ND)), ENGLISH_STATES)
                grads[matrices.head] += _english_grad(
                    embeddings[matrices.head], english.hidden_ND[drawn], english.old_log_z_N[drawn], frozen.softcap
                )
            descents = {name: descend(descent, grads[name], step, steps) for name, descent in descents.items()}
            bar.advance(BATCH * snippets.length)
    return start | {name: np.asarray(descent.embeddings_KD) for name, descent in descents.items()}


def english_states(frozen: FrozenModel, snippets: Snippets, embeddings: NewEmbeddings) -> HiddenStates:
    """Records where an old token comes next. New embeddings hardly change these states, so once is enough."""
    with progress("Reading English", len(snippets) * snippets.length, "tokens") as bar:
        states = frozen.record(snippets, embeddings, bar.advance)
    return HiddenStates(*(part[frozen.new_places[snippets.ids[:, 1:].ravel()] < 0] for part in states))


@partial(jax.jit, static_argnums=3)
@jax.grad
def _english_grad(head_KD: Array, hidden_ND: Array, old_log_z_N: Array, softcap: float | None) -> Array:
    no_targets_NK = jnp.zeros((len(hidden_ND), len(head_KD)))
    return ENGLISH_WEIGHT * next_token_loss(head_KD, hidden_ND, old_log_z_N - ENGLISH_MARGIN, no_targets_NK, softcap)


def _grads(
    frozen: FrozenModel,
    sample: CalibrationText,
    matrices: EmbeddingMatrices,
    embeddings: dict[str, Array],
    snippets: Snippets,
    teacher: Teacher | None,
) -> dict[str, Array]:
    ids_BS, targets_N = snippets.ids[:, :-1], snippets.ids[:, 1:].ravel()
    x, through_embedding = jax.vjp(
        lambda input_KD: frozen.embed(ids_BS, embeddings | {matrices.embedding: input_KD}),
        embeddings[matrices.embedding],
    )
    hidden_ND, through_layers = frozen.hidden_states_vjp(x)
    old_2N, through_old_head = jax.vjp(lambda hidden: frozen.old_logits([hidden], targets_N[None]), hidden_ND)
    paired_N = (frozen.new_places[ids_BS] >= 0).cumsum(axis=1).ravel() > 0  # from the first new token on
    given = teacher(ids_BS) if teacher else None, paired_N, sample.targets(snippets).toarray(), frozen.softcap
    head_KD, grad_ND, grad_2N = _loss_grads(embeddings[matrices.head], hidden_ND, old_2N, *given)
    [input_KD] = through_embedding(through_layers(grad_ND + through_old_head(grad_2N)[0]))
    frozen.base.require_finite(input_KD, "its gradient")
    return {matrices.embedding: input_KD} | {matrices.head: head_KD + input_KD if matrices.tied else head_KD}


@partial(jax.jit, static_argnums=6)
@partial(jax.grad, argnums=(0, 1, 2))
def _loss_grads(
    head_KD: Array,
    hidden_ND: Array,
    old_2N: Array,
    teacher_ND: Array | None,
    paired_N: Array,
    targets_NK: Array,
    softcap: float | None,
) -> Array:
    """Next-token loss, plus any teacher's squared error of the states, scaled to be a fixed share of it."""
    nats = next_token_loss(head_KD, hidden_ND, old_2N[0], targets_NK, softcap) - old_2N[1].mean()
    if teacher_ND is None:
        return nats
    error = jnp.where(paired_N[:, None], hidden_ND - teacher_ND, 0) ** 2
    return nats + error.mean() * jax.lax.stop_gradient(TEACHER_WEIGHT * nats / (error.mean() + 1e-12))
