"""A truncated SVD of a matrix that is read in blocks of rows, by randomized subspace iteration.

Halko, Martinsson and Tropp 2011, arXiv:0909.4061. M rows, N columns, K the size of the subspace, R the rank.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

ITERATIONS = 3
Blocks = Callable[[], Iterable[np.ndarray]]  # each call gives all the rows again, in float32


class Svd(NamedTuple):
    u_MR: np.ndarray
    s_R: np.ndarray  # from the largest down. Where one is 0, so are its vectors
    vt_RN: np.ndarray


def subspace_size(shape: tuple[int, int], rank: int) -> int:
    return min(rank + 8 + rank // 8, *shape)


def working_bytes(shape: tuple[int, int], rank: int) -> int:
    """Estimates the memory of `truncated_svd` with its result, apart from the blocks. QR works on float64 copies."""
    rows, columns = shape
    size = subspace_size(shape, rank)
    return size * (max(12 * (rows + columns), 44 * columns) + 48 * size)


def truncated_svd(blocks: Blocks, shape: tuple[int, int], rank: int, random: np.random.Generator, floor: float) -> Svd:
    """Finds the `rank` largest singular values and their vectors, and zeroes those that are not above `floor`.

    It reads the matrix ITERATIONS + 1 times. U S Vᵀ is exactly the matrix's projection onto the rows of Vᵀ, so the
    squares of S add up to the part of the squared norm that is kept.
    """
    rows, columns = shape
    size = subspace_size(shape, rank)
    is_whole_space = size == columns
    q_NK = np.eye(size, dtype=np.float32) if is_whole_space else random.standard_normal((columns, size), np.float32)
    for left in reversed(range(0 if is_whole_space else ITERATIONS)):
        z_NK = np.zeros_like(q_NK)
        for block in blocks():
            z_NK += block.T @ (block @ q_NK)
        q_NK = _nearly_orthonormal(z_NK) if left else np.linalg.qr(z_NK)[0]

    y_MK, gram_KK, first = np.empty((rows, size), np.float32), np.zeros((size, size)), 0
    for block in blocks():
        part = np.matmul(block, q_NK, out=y_MK[first : first + len(block)]).astype(np.float64)
        gram_KK += part.T @ part
        first += len(block)
    squares_K, w_KK = np.linalg.eigh(gram_KK)
    s_R = np.sqrt(np.maximum(squares_K[::-1][:rank], 0))
    is_kept = s_R > floor
    w_KR = w_KK[:, ::-1][:, :rank] * is_kept
    u_MR = y_MK @ (w_KR / np.where(is_kept, s_R, 1)).astype(np.float32)
    return Svd(u_MR, s_R * is_kept, w_KR.T.astype(np.float32) @ q_NK.T)


def _nearly_orthonormal(z_NK: np.ndarray) -> np.ndarray:
    """Cholesky QR, which is several times as fast as NumPy's QR. The shift lets the columns depend on each other."""
    z_NK = z_NK.astype(np.float64)
    gram_KK = z_NK.T @ z_NK
    gram_KK += np.eye(len(gram_KK)) * (1e-13 * np.trace(gram_KK) + 1e-300)
    return (z_NK @ np.linalg.inv(np.linalg.cholesky(gram_KK)).T).astype(np.float32)
