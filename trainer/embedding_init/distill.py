"""`distill`: trains new embeddings until the model reads a new token as it read the pieces (arXiv 2505.20133)."""

from functools import partial

import numpy as np
from jax import Array

from graft.models.decoder import StoredDecoder
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.tokenizer.mapping import NEW, VocabMapping
from graft.trainer.embedding_init.calibrated import FIT_TOKENS, calibrate, with_mean_for_special_tokens
from graft.trainer.embedding_init.frozen import FrozenModel, frozen_model
from graft.trainer.embedding_init.sample import CalibrationText
from graft.trainer.embedding_init.tuning import english_states, tune

LENGTH = 128  # of a snippet
SNIPPETS_PER_TOKEN = 25
TEACHER_PADDING = 128  # so that few shapes are compiled


def distill(
    matrices: EmbeddingMatrices, mapping: VocabMapping, decoder: StoredDecoder, tokens: int | None, seed: int
) -> NewEmbeddings:
    sample = CalibrationText(mapping, seed)
    snippets = sample.with_english(covering(sample.corpus(LENGTH)[::-1], mapping.new_places), tokens)
    with frozen_model(decoder, mapping) as frozen:
        start, states = calibrate(matrices, mapping, frozen, sample, min(tokens or FIT_TOKENS, FIT_TOKENS))
        english = english_states(frozen, sample.english(LENGTH, tokens), start)
        teacher = partial(teacher_states, frozen, mapping)
        embeddings = tune(matrices, frozen, sample, start, states, english, snippets, teacher)
    return with_mean_for_special_tokens(embeddings, matrices, mapping)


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
