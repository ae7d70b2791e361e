"""Vectors that are close for tokens which the corpus uses in similar contexts. No model is run."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from graft.models.tokenizer.reader import Tokenizer


def token_stream(tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """The texts' ids, one after the other."""
    groups = (tokenizer.encode(texts[start : start + 256]) for start in range(0, len(texts), 256))
    return np.concatenate([np.zeros(0, np.int32), *(np.array(ids, np.int32) for group in groups for ids in group)])


def neighbours(stream: np.ndarray, size: int, distances: Sequence[int]) -> sparse.csr_array:
    """[a, b] counts how often b follows a at one of these distances."""
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for distance in distances:
        earlier, later = stream[:-distance], stream[distance:]
        counts += sparse.csr_array((np.ones(len(later), np.float32), (earlier, later)), (size, size))
    return counts


def skip_gram_vectors(counts: sparse.csr_array, dimensions: int, seed: int) -> np.ndarray:
    """What skip-gram training converges to: factors of the positive mutual information (Levy and Goldberg, 2014)."""
    pairs, tokens, contexts = counts.tocoo(), counts.sum(axis=1), counts.sum(axis=0) ** 0.75
    information = np.log(pairs.data * contexts.sum() / (tokens[pairs.row] * contexts[pairs.col]))
    matrix = sparse.csr_array((np.maximum(information, 0), (pairs.row, pairs.col)), counts.shape)
    strengths, directions = _leading_directions(matrix, dimensions, seed)
    return matrix @ directions / np.sqrt(strengths)


def neighbour_profiles(counts: sparse.csr_array, dimensions: int, seed: int) -> np.ndarray:
    """Each row's distribution, in the few dimensions that best keep Hellinger distances. Rare rows shrink to zero."""
    totals = counts.sum(axis=1)
    roots = (sparse.diags_array(1 / (totals + 3)) @ counts).sqrt()
    return roots @ _leading_directions(sparse.diags_array(totals**0.25) @ roots, dimensions, seed)[1]


def _leading_directions(matrix: sparse.csr_array, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` singular values, with their right vectors as columns, by subspace iteration."""
    used = np.unique(matrix.indices)
    matrix, directions = matrix[:, used], np.zeros((matrix.shape[1], count), np.float32)
    basis = np.random.default_rng(seed).standard_normal((len(used), count + 10), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    scores = (matrix @ basis).astype(np.float64)
    squares, eigenvectors = np.linalg.eigh(scores.T @ scores)
    kept = np.flatnonzero(squares > 1e-8 * squares.max(initial=0))[::-1][:count]
    directions[used, : len(kept)] = basis @ eigenvectors[:, kept]
    return np.sqrt(squares[kept]).astype(np.float32), directions[:, : len(kept)]
