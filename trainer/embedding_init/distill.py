"""`distill`: trains new embeddings until the model reads a new token as it read the pieces (arXiv 2505.20133)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.progress import progress
from graft.models.decoder import StoredDecoder
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.tokenizer.mapping import NEW, VocabMapping
from graft.trainer.embedding_init.calibrated import TOKENS, calibrate, record, with_mean_for_special_tokens
from graft.trainer.embedding_init.descent import Descent, descend
from graft.trainer.embedding_init.frozen import FrozenModel, frozen_model
from graft.trainer.embedding_init.head import HiddenStates, PrincipalAxes, next_token_loss
from graft.trainer.embedding_init.sample import BATCH, CalibrationText, Snippets

LENGTH = 128  # of a snippet
SNIPPETS_PER_TOKEN = 25
TEACHER_WEIGHT = 0.05
TEACHER_PADDING = 128  # so that few shapes are compiled
ENGLISH_STATES, ENGLISH_WEIGHT = 1024, 0.25  # in each step
ENGLISH_MARGIN = 5  # nats. The English sample is small, and other English comes closer to the new tokens.


def distill(
    matrices: EmbeddingMatrices, mapping: VocabMapping, decoder: StoredDecoder, tokens: int | None, seed: int
) -> NewEmbeddings:
    with frozen_model(decoder, mapping) as frozen:
        embeddings = _train_embeddings(matrices, mapping, frozen, tokens, seed)
    return with_mean_for_special_tokens(embeddings, matrices, mapping)


def _train_embeddings(
    matrices: EmbeddingMatrices, mapping: VocabMapping, frozen: FrozenModel, tokens: int | None, seed: int
) -> NewEmbeddings:
    sample, random = CalibrationText(mapping, seed), np.random.default_rng(seed)
    start, states = calibrate(matrices, mapping, frozen, sample, min(tokens or TOKENS, TOKENS))
    english = _english_states(frozen, sample, start, tokens)
    axes = PrincipalAxes.of(np.r_[states.hidden_ND, np.resize(english.hidden_ND, states.hidden_ND.shape)])
    features_KF = np.c_[sample.features(as_input=True)[:, 1:], sample.features(as_input=False)[:, 1:]]
    trained = dict.fromkeys([matrices.embedding, matrices.head])  # per-layer embeddings stay as they were calibrated
    descents = {name: Descent.begin(start[name], features_KF, axes, name == matrices.head) for name in trained}

    snippets = sample.with_english(covering(sample.corpus(LENGTH)[::-1], mapping.new_places), tokens)
    steps, softcap = len(snippets) // BATCH, frozen.softcap
    with progress("Distilling the new embeddings", len(snippets) * LENGTH, "tokens") as bar:
        for step in range(steps):
            embeddings: dict[str, Any] = start | {name: descent.embeddings_KD for name, descent in descents.items()}
            grads = _grads(frozen, sample, matrices, embeddings, snippets[step * BATCH : (step + 1) * BATCH])
            drawn = np.resize(random.permutation(len(english.hidden_ND)), ENGLISH_STATES)
            grads[matrices.head] += _english_grad(
                embeddings[matrices.head], english.hidden_ND[drawn], english.old_log_z_N[drawn], softcap
            )
            descents = {name: descend(descent, grads[name], step, steps) for name, descent in descents.items()}
            bar.advance(BATCH * LENGTH)
    return start | {name: np.asarray(descent.embeddings_KD) for name, descent in descents.items()}


def covering(snippets: np.ndarray, new_places: np.ndarray) -> np.ndarray:
    """Returns the snippets that show a new token which fewer than SNIPPETS_PER_TOKEN earlier ones do."""
    shown, kept = np.zeros(new_places.max() + 1, int), []
    for index, places in enumerate(new_places[snippets]):
        places = places[places >= 0]
        if (shown[places] < SNIPPETS_PER_TOKEN).any():
            shown[places] += 1
            kept.append(index)
    return snippets[kept or [0]]


def teacher_states(frozen: FrozenModel, mapping: VocabMapping, ids_BS: np.ndarray) -> Array:
    """Returns [N, D]: for each token, the base's state at the same byte, when it reads the text in old tokens."""
    places, kept = frozen.new_places[ids_BS.ravel()].tolist(), mapping.source[ids_BS.ravel()].tolist()
    pieces_by_token = [
        mapping.sub_tokens[place] if old == NEW else [old] for place, old in zip(places, kept, strict=True)
    ]
    ends = np.cumsum([len(pieces) for pieces in pieces_by_token])
    old_ids = [old for pieces in pieces_by_token for old in pieces]
    x = frozen.base.embed(np.pad(old_ids, (0, -len(old_ids) % TEACHER_PADDING))[None])
    starts = [0, *ends.reshape(ids_BS.shape)[:, -1]]
    return frozen.hidden_states([x], lambda _: None, starts)[ends - 1]


def _english_states(
    frozen: FrozenModel, sample: CalibrationText, embeddings: NewEmbeddings, tokens: int | None
) -> HiddenStates:
    """Records where an old token comes next. New embeddings hardly change these states, so once is enough."""
    snippets = sample.english(LENGTH, tokens)
    with progress("Reading English", len(snippets) * LENGTH, "tokens") as bar:
        states = record(frozen, snippets, embeddings, bar.advance)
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
) -> dict[str, Array]:
    ids_BS, targets_N = snippets.ids[:, :-1], snippets.ids[:, 1:].ravel()
    x, through_embedding = jax.vjp(
        lambda input_KD: frozen.embed(ids_BS, embeddings | {matrices.embedding: input_KD}),
        embeddings[matrices.embedding],
    )
    hidden_ND, through_layers = frozen.hidden_states_vjp(x)
    old_2N, through_old_head = jax.vjp(lambda hidden: frozen.old_logits([hidden], targets_N[None]), hidden_ND)
    paired_N = (frozen.new_places[ids_BS] >= 0).cumsum(axis=1).ravel() > 0  # from the first new token on
    given = (
        teacher_states(frozen, sample.mapping, ids_BS),
        paired_N,
        sample.targets(snippets).toarray(),
        frozen.softcap,
    )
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
    teacher_ND: Array,
    paired_N: Array,
    targets_NK: Array,
    softcap: float | None,
) -> Array:
    """Next-token loss, plus the squared error of the states, scaled to be a fixed share of it."""
    nats = next_token_loss(head_KD, hidden_ND, old_2N[0], targets_NK, softcap) - old_2N[1].mean()
    error = jnp.where(paired_N[:, None], hidden_ND - teacher_ND, 0) ** 2
    return nats + error.mean() * jax.lax.stop_gradient(TEACHER_WEIGHT * nats / (error.mean() + 1e-12))
