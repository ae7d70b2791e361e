"""`calibrated`: input embeddings from the sub-tokens, a head fitted to the resulting states, then a short tuning."""

from collections.abc import Callable

import jax
import numpy as np
from scipy import sparse

from graft.core.progress import note, progress
from graft.models.decoder import StoredDecoder
from graft.models.params import embedding_names, parameter_count
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.tokenizer.init.mean import mean
from graft.tokenizer.mapping import VocabMapping
from graft.trainer.embedding_init.frozen import FrozenModel, frozen_model
from graft.trainer.embedding_init.head import HiddenStates, fit_head
from graft.trainer.embedding_init.sample import BATCH, CalibrationText
from graft.trainer.embedding_init.tuning import english_states, tune

TOKENS = 12288  # a third for the fit, and the rest for the tuning
FIT_TOKENS = 8192  # where no tuning follows, or a long one
SMALL_MODEL = 500_000_000  # parameters. By default, a larger model is tuned only if an accelerator holds it
LENGTH = 64  # of a snippet
LATER_PIECE_WEIGHT = 1.5  # what follows a token depends most on its end


def calibrated(
    matrices: EmbeddingMatrices, mapping: VocabMapping, decoder: StoredDecoder, tokens: int | None, seed: int
) -> NewEmbeddings:
    sample = CalibrationText(mapping, seed)
    with frozen_model(decoder, mapping) as frozen:
        if _should_tune(frozen, sample, tokens):
            tokens = tokens or TOKENS
            fit_tokens = min(-(-tokens // 3), FIT_TOKENS)
            start, states = calibrate(matrices, mapping, frozen, sample, fit_tokens)
            english = english_states(frozen, sample.english(LENGTH, -(-fit_tokens // 2)), start)
            snippets = sample.with_english(sample.corpus(LENGTH)[::-1], max(1, tokens - fit_tokens))
            embeddings = tune(matrices, frozen, sample, start, states, english, snippets)
        else:
            embeddings, _ = calibrate(matrices, mapping, frozen, sample, tokens or FIT_TOKENS)
    return with_mean_for_special_tokens(embeddings, matrices, mapping)


def _should_tune(frozen: FrozenModel, sample: CalibrationText, tokens: int | None) -> bool:
    if sample.is_english:  # the model reads such text well already, and a short tuning only adds noise
        return False
    is_on_accelerator = jax.default_backend() != "cpu" and frozen.base.keeps_weights
    if tokens is None and parameter_count(frozen.base.arch) > SMALL_MODEL and not is_on_accelerator:
        note("The new embeddings are fitted but not tuned, which would be slow here. To tune, set `init_tokens`.")
        return False
    return True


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
            recorded.append(frozen.record(part, embeddings, bar.advance))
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


def _shares(sub_tokens: list[list[int]], vocab_size: int, weigh: Callable[[int], np.ndarray]) -> sparse.csr_array:
    """Returns, for each new token, its sub-tokens' weights, which sum to 1. `weigh` takes their number."""
    weights = [weight / weight.sum() for weight in map(weigh, map(len, sub_tokens))]
    new = np.repeat(np.arange(len(sub_tokens)), [len(ids) for ids in sub_tokens])
    old = np.array([index for ids in sub_tokens for index in ids], int)
    return sparse.csr_array((np.concatenate([[], *weights]), (new, old)), (len(sub_tokens), vocab_size))
