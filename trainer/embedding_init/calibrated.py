"""`calibrated`: input rows from the sub-tokens, and head rows fitted to the states that those inputs cause."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from graft.core.progress import progress
from graft.tokenizer.change import Change
from graft.tokenizer.init.mean import mean
from graft.tokenizer.init.mixing import mixed, shares_of
from graft.tokenizer.tables import NewRows, Tables
from graft.trainer.embedding_init.frozen import FrozenModel
from graft.trainer.embedding_init.head import States, fit_head
from graft.trainer.embedding_init.sample import BATCH, Sample, Snippets
from graft.trainer.model.stored import StoredDecoder

TOKENS = 8192
LENGTH = 64  # of a snippet
LATER_PIECE_WEIGHT = 1.5  # what follows a token depends most on its end


def calibrated(tables: Tables, change: Change, stored: StoredDecoder, tokens: int | None, seed: int) -> NewRows:
    rows, _ = calibrate(tables, change, FrozenModel(stored, change), Sample(change, seed), tokens or TOKENS)
    return sparing_special_tokens(rows, tables, change)


def calibrate(
    tables: Tables, change: Change, frozen: FrozenModel, sample: Sample, tokens: int
) -> tuple[NewRows, States]:
    def blend(name: str, weigh: Callable[[int], np.ndarray]) -> np.ndarray:
        return mixed(tables.by_name[name], shares_of(change.sub_tokens, change.old.size, weigh))

    rows = {tables.embedding: blend(tables.embedding, lambda n: LATER_PIECE_WEIGHT ** np.arange(-n, 0.0))}
    first_KD, mean_KD = blend(tables.head, lambda n: np.eye(1, n)[0]), blend(tables.head, np.ones)
    start_KD = rows.get(tables.head, mean_KD)
    guesses_GKD, features_KF = np.stack([first_KD, mean_KD, start_KD]), sample.features(as_input=False)

    # A tied row changes the states that it was fitted to, so most of the text is read after a first fit.
    snippets, recorded = sample.with_english(sample.corpus(LENGTH), tokens), []
    early = len(snippets) // (3 * BATCH) * BATCH if tables.tied else 0
    with progress("Calibrating the new rows", len(snippets) * snippets.length, "tokens") as bar:
        for part in filter(len, (snippets[:early], snippets[early:])):
            recorded.append(record(frozen, part, rows[tables.embedding], bar.advance))
            states, cap = States.join(recorded), frozen.model.logit_cap
            targets_NK = sample.targets(snippets[: len(states.hidden_ND) // snippets.length])
            rows[tables.head] = fit_head(
                start_KD, guesses_GKD, features_KF, sample.frequency_K, states, targets_NK, cap
            )
    return rows, states


def sparing_special_tokens(rows: NewRows, tables: Tables, change: Change) -> NewRows:
    """A corpus never shows a special token, which is no reason to make it impossible. It keeps the mean."""
    special = np.isin(change.new_ids, list(change.new.backend.get_added_tokens_decoder()))
    return {name: np.where(special[:, None], means, rows[name]) for name, means in mean(tables, change).items()}


def record(frozen: FrozenModel, snippets: Snippets, rows_KD: np.ndarray, advance: Callable[[float], None]) -> States:
    count, targets = len(snippets) // BATCH, snippets.ids[:, 1:]
    hidden_ND = frozen.read(jnp.split(frozen.embed(snippets.ids[:, :-1], jnp.asarray(rows_KD)), count), advance)
    log_z_N, _ = np.asarray(frozen.old_logits(jnp.split(hidden_ND, count), targets.reshape(count, -1)))
    frozen.decoder.require_finite(log_z_N, "its head")
    return States(np.asarray(hidden_ND), log_z_N, snippets.from_corpus.repeat(snippets.length))
