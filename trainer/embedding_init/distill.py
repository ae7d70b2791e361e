"""`distill`: trains new rows until the model reads a new token as it read the pieces (arXiv 2505.20133)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.progress import progress
from graft.tokenizer.change import NEW, Change
from graft.tokenizer.tables import NewRows, Tables
from graft.trainer.embedding_init.calibrated import TOKENS, calibrate, record, sparing_special_tokens
from graft.trainer.embedding_init.descent import Descent, descend
from graft.trainer.embedding_init.frozen import FrozenModel
from graft.trainer.embedding_init.head import Axes, States, next_token_loss
from graft.trainer.embedding_init.sample import BATCH, Sample, Snippets
from graft.trainer.model.stored import StoredDecoder

LENGTH = 128  # of a snippet
SNIPPETS_PER_TOKEN = 25
TEACHER_WEIGHT = 0.05
TEACHER_PADDING = 128  # so that few shapes are compiled
ENGLISH_STATES, ENGLISH_WEIGHT = 1024, 0.25  # in each step
ENGLISH_MARGIN = 5  # nats. The English sample is small, and other English comes closer to the new tokens.


def distill(tables: Tables, change: Change, stored: StoredDecoder, tokens: int | None, seed: int) -> NewRows:
    frozen, sample, random = FrozenModel(stored, change), Sample(change, seed), np.random.default_rng(seed)
    start, states = calibrate(tables, change, frozen, sample, min(tokens or TOKENS, TOKENS))
    english = _english_states(frozen, sample, start[tables.embedding], tokens)
    axes = Axes.of(np.r_[states.hidden_ND, np.resize(english.hidden_ND, states.hidden_ND.shape)])
    features_KF = np.c_[sample.features(as_input=True)[:, 1:], sample.features(as_input=False)[:, 1:]]
    descents = {name: Descent.begin(rows, features_KF, axes, name == tables.head) for name, rows in start.items()}

    snippets = sample.with_english(covering(sample.corpus(LENGTH)[::-1], change.new_places), tokens)
    steps, cap = len(snippets) // BATCH, frozen.model.logit_cap
    with progress("Distilling the new rows", len(snippets) * LENGTH, "tokens") as bar:
        for step in range(steps):
            rows = {name: descent.rows_KD for name, descent in descents.items()}
            slopes = _slopes(frozen, sample, tables, rows, snippets[step * BATCH : (step + 1) * BATCH])
            drawn = np.resize(random.permutation(len(english.hidden_ND)), ENGLISH_STATES)
            slopes[tables.head] += _english_slope(
                rows[tables.head], english.hidden_ND[drawn], english.old_log_z_N[drawn], cap
            )
            descents = {name: descend(descent, slopes[name], step, steps) for name, descent in descents.items()}
            bar.advance(BATCH * LENGTH)
    return sparing_special_tokens({name: np.asarray(each.rows_KD) for name, each in descents.items()}, tables, change)


def covering(snippets: np.ndarray, new_places: np.ndarray) -> np.ndarray:
    """Those snippets that show a new token which fewer than SNIPPETS_PER_TOKEN earlier ones do."""
    shown, kept = np.zeros(new_places.max() + 1, int), []
    for index, places in enumerate(new_places[snippets]):
        places = places[places >= 0]
        if (shown[places] < SNIPPETS_PER_TOKEN).any():
            shown[places] += 1
            kept.append(index)
    return snippets[kept or [0]]


def teacher_states(frozen: FrozenModel, change: Change, ids_BS: np.ndarray) -> Array:
    """[N, D]: for each token, the base's state at the same byte, when it reads the text in old tokens."""
    places, kept = frozen.new_places[ids_BS.ravel()].tolist(), change.source[ids_BS.ravel()].tolist()
    spelled = [change.sub_tokens[place] if old == NEW else [old] for place, old in zip(places, kept, strict=True)]
    ends, old_ids = np.cumsum([len(pieces) for pieces in spelled]), [old for pieces in spelled for old in pieces]
    x_BSD = frozen.decoder.embed(np.pad(old_ids, (0, -len(old_ids) % TEACHER_PADDING))[None])
    starts = [0, *ends.reshape(ids_BS.shape)[:, -1]]
    return frozen.read([x_BSD], lambda _: None, starts)[ends - 1]


def _english_states(frozen: FrozenModel, sample: Sample, rows_KD: np.ndarray, tokens: int | None) -> States:
    """Where an old token comes next. New rows hardly change these states, so they are read once."""
    snippets = sample.english(LENGTH, tokens)
    with progress("Reading English", len(snippets) * LENGTH, "tokens") as bar:
        states = record(frozen, snippets, rows_KD, bar.advance)
    return States(*(part[frozen.new_places[snippets.ids[:, 1:].ravel()] < 0] for part in states))


@partial(jax.jit, static_argnums=3)
@jax.grad
def _english_slope(head_KD: Array, hidden_ND: Array, old_log_z_N: Array, cap: float | None) -> Array:
    no_targets_NK = jnp.zeros((len(hidden_ND), len(head_KD)))
    return ENGLISH_WEIGHT * next_token_loss(head_KD, hidden_ND, old_log_z_N - ENGLISH_MARGIN, no_targets_NK, cap)


def _slopes(
    frozen: FrozenModel, sample: Sample, tables: Tables, rows: dict[str, Array], snippets: Snippets
) -> dict[str, Array]:
    ids_BS, targets_N = snippets.ids[:, :-1], snippets.ids[:, 1:].ravel()
    x_BSD, through_embedding = jax.vjp(partial(frozen.embed, ids_BS), rows[tables.embedding])
    hidden_ND, through_layers = frozen.read_with_pullback(x_BSD)
    old_2N, through_old_head = jax.vjp(lambda hidden: frozen.old_logits([hidden], targets_N[None]), hidden_ND)
    paired_N = (frozen.new_places[ids_BS] >= 0).cumsum(axis=1).ravel() > 0  # from the first new token on
    given = (
        teacher_states(frozen, sample.change, ids_BS),
        paired_N,
        sample.targets(snippets).toarray(),
        frozen.model.logit_cap,
    )
    head_KD, slope_ND, slope_2N = _loss_slopes(rows[tables.head], hidden_ND, old_2N, *given)
    [input_KD] = through_embedding(through_layers(slope_ND + through_old_head(slope_2N)[0]))
    frozen.decoder.require_finite(input_KD, "its gradient")
    return {tables.embedding: input_KD} | {tables.head: head_KD + input_KD if tables.tied else head_KD}


@partial(jax.jit, static_argnums=6)
@partial(jax.grad, argnums=(0, 1, 2))
def _loss_slopes(
    head_KD: Array,
    hidden_ND: Array,
    old_2N: Array,
    teacher_ND: Array,
    paired_N: Array,
    targets_NK: Array,
    cap: float | None,
) -> Array:
    """Next-token loss, plus the squared error of the states, scaled to be a fixed share of it."""
    nats = next_token_loss(head_KD, hidden_ND, old_2N[0], targets_NK, cap) - old_2N[1].mean()
    error = jnp.where(paired_N[:, None], hidden_ND - teacher_ND, 0) ** 2
    return nats + error.mean() * jax.lax.stop_gradient(TEACHER_WEIGHT * nats / (error.mean() + 1e-12))
