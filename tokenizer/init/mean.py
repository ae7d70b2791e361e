"""`mean`: a new token's embedding is the mean of its sub-tokens' embeddings."""

import numpy as np

from graft.tokenizer.init.embeddings import EmbeddingMatrices, EmbeddingMatrix, NewEmbeddings
from graft.tokenizer.mapping import VocabMapping


def mean(matrices: EmbeddingMatrices, mapping: VocabMapping) -> NewEmbeddings:
    return {name: mean_of_sub_tokens(matrix, mapping.sub_tokens) for name, matrix in matrices.by_name.items()}


def mean_of_sub_tokens(matrix: EmbeddingMatrix, sub_tokens: list[list[int]]) -> np.ndarray:
    """One embedding for each list of old ids: the mean of theirs, taken in float32."""
    needed = np.unique([index for ids in sub_tokens for index in ids]).astype(int)
    old = matrix.take(needed)
    means = np.empty((len(sub_tokens), *old.shape[1:]), np.float32)
    for position, ids in enumerate(sub_tokens):
        means[position] = old[np.searchsorted(needed, ids)].astype(np.float32).mean(axis=0)
    return means
