"""`calibrated`: input embeddings from the sub-tokens, and output embeddings fitted to the resulting hidden states."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from graft.core.progress import progress
from graft.models.decoder import StoredDecoder
from graft.models.params import embedding_names
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.tokenizer.init.mean import mean
from graft.tokenizer.mapping import VocabMapping
from graft.trainer.embedding_init.frozen import FrozenModel, frozen_model
from graft.trainer.embedding_init.head import HiddenStates, fit_head
from graft.trainer.embedding_init.sample import BATCH, CalibrationText, Snippets
from graft.trainer.layerwise import split_batch

TOKENS = 8192
LENGTH = 64  # of a snippet
LATER_PIECE_WEIGHT = 1.5  # what follows a token depends most on its end


def calibrated(
    matrices: EmbeddingMatrices, mapping: VocabMapping, decoder: StoredDecoder, tokens: int | None, seed: int
) -> NewEmbeddings:
    with frozen_model(decoder, mapping) as frozen:
        embeddings, _ = calibrate(matrices, mapping, frozen, CalibrationText(mapping, seed), tokens or TOKENS)
    return with_mean_for_special_tokens(embeddings, matrices, mapping)


def calibrate(
    matrices: EmbeddingMatrices, mapping: VocabMapping, frozen: FrozenModel, sample: CalibrationText, tokens: int
) -> tuple[NewEmbeddings, HiddenStates]:
    def blend(name: str, weigh: Callable[[int], np.ndarray]) -> np.ndarray:
        return matrices.by_name[name].weighted_sums(_shares(mapping.sub_tokens, mapping.old.size, weigh))

    inputs = [frozen.base.layout.tensor_name(name) for name in embedding_names(frozen.base.arch)]
    embeddings = {name: blend(name, lambda n: LATER_PIECE_WEIGHT ** np.arange(-n, 0.0)) for name in inputs}
    first_KD, mean_KD = blend(matrices.head, lambda n: np.eye(1, n)[0]), blend(matrices.head, np.ones)
    start_KD = embeddings.get(matrices.head, mean_KD)
    guesses_GKD, features_KF = np.stack([first_KD, mean_KD, start_KD]), sample.features(as_input=False)

    # A tied embedding changes the states that it was fitted to, so most of the text is read after a first fit.
    snippets, recorded = sample.with_english(sample.corpus(LENGTH), tokens), []
    early = len(snippets) // (3 * BATCH) * BATCH if matrices.tied else 0
    with progress("Calibrating the new embeddings", len(snippets) * snippets.length, "tokens") as bar:
        for part in filter(len, (snippets[:early], snippets[early:])):
            recorded.append(record(frozen, part, embeddings, bar.advance))
            states, softcap = HiddenStates.join(recorded), frozen.softcap
            targets_NK = sample.targets(snippets[: len(states.hidden_ND) // snippets.length])
            embeddings[matrices.head] = fit_head(
                start_KD, guesses_GKD, features_KF, sample.frequency_K, states, targets_NK, softcap
            )
    return embeddings, states


def with_mean_for_special_tokens(
    embeddings: NewEmbeddings, matrices: EmbeddingMatrices, mapping: VocabMapping
) -> NewEmbeddings:
    """Gives new special tokens the mean. A corpus never shows them, so a fit would make them impossible."""
    special = np.isin(mapping.new_ids, list(mapping.new.backend.get_added_tokens_decoder()))
    means = mean(matrices, mapping)  # they also serve a table that the decoder does not use, such as a draft layer's
    return means | {name: np.where(special[:, None], means[name], values) for name, values in embeddings.items()}


def record(
    frozen: FrozenModel, snippets: Snippets, embeddings: NewEmbeddings, advance: Callable[[float], None]
) -> HiddenStates:
    count, targets = len(snippets) // BATCH, snippets.ids[:, 1:]
    hidden_ND = frozen.hidden_states(split_batch(frozen.embed(snippets.ids[:, :-1], embeddings), count), advance)
    log_z_N, _ = np.asarray(frozen.old_logits(jnp.split(hidden_ND, count), targets.reshape(count, -1)))
    frozen.base.require_finite(log_z_N, "its head")
    return HiddenStates(np.asarray(hidden_ND), log_z_N, snippets.from_corpus.repeat(snippets.length))


def _shares(sub_tokens: list[list[int]], vocab_size: int, weigh: Callable[[int], np.ndarray]) -> sparse.csr_array:
    """Returns, for each new token, its sub-tokens' weights, which sum to 1. `weigh` takes their number."""
    weights = [weight / weight.sum() for weight in map(weigh, map(len, sub_tokens))]
    new = np.repeat(np.arange(len(sub_tokens)), [len(ids) for ids in sub_tokens])
    old = np.array([index for ids in sub_tokens for index in ids], int)
    return sparse.csr_array((np.concatenate([[], *weights]), (new, old)), (len(sub_tokens), vocab_size))
