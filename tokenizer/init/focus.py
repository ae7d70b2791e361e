"""`focus`: a new token starts from the old tokens that the corpus uses most like it (arXiv 2305.14481)."""

import numpy as np
from scipy import sparse

from graft.core.progress import note
from graft.tokenizer.init.contexts import neighbours, skip_gram_vectors, token_stream
from graft.tokenizer.init.embeddings import EmbeddingMatrices, NewEmbeddings
from graft.tokenizer.init.mean import mean
from graft.tokenizer.mapping import NEW, VocabMapping

DIMENSIONS = 100
WINDOW = 5
MIN_USES = 10
BATCH = 256


def focus(matrices: EmbeddingMatrices, mapping: VocabMapping, seed: int) -> NewEmbeddings:
    """Computes sparsemax(cosines to the old tokens) @ old embeddings. A token that is too rare gets the mean."""
    embeddings = mean(matrices, mapping)
    ids, vectors = _unit_vectors(mapping, seed)
    is_new = mapping.source[ids] == NEW
    found = 0 if is_new.all() else int(is_new.sum())
    note(f"FOCUS relates {found:,} of {len(mapping.new_ids):,} new tokens to old ones. The rest get the mean.")
    if found:
        new, old = vectors[is_new], vectors[~is_new]
        batches = [sparse.coo_array(sparsemax(new[i : i + BATCH] @ old.T)) for i in range(0, found, BATCH)]
        near = sparse.vstack(batches).tocoo()
        shares = sparse.csr_array((near.data, (near.row, mapping.source[ids[~is_new]][near.col])))
        for name, matrix in matrices.by_name.items():
            embeddings[name][np.searchsorted(mapping.new_ids, ids[is_new])] = matrix.weighted_sums(shares)
    return embeddings


def sparsemax(scores: np.ndarray) -> np.ndarray:
    """The nearest distribution to each row: max(score - threshold, 0), summing to 1."""
    falling = -np.sort(-scores, axis=1)
    thresholds = (falling.cumsum(axis=1) - 1) / np.arange(1, scores.shape[1] + 1)
    return np.maximum(scores - thresholds.max(axis=1, keepdims=True), 0)


def _unit_vectors(mapping: VocabMapping, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids that are common enough to have a vector, and their vectors."""
    stream, size = token_stream(mapping.new, mapping.texts), len(mapping.source)
    ids = np.flatnonzero(np.bincount(stream, minlength=size) >= MIN_USES)
    counts = neighbours(stream, size, range(1, WINDOW + 1))[ids][:, ids]
    vectors = skip_gram_vectors(counts + counts.T, DIMENSIONS, seed)
    lengths = np.linalg.norm(vectors, axis=1)
    return ids[lengths > 0], vectors[lengths > 0] / lengths[lengths > 0, None]
