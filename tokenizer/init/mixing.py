"""New rows as weighted sums of old ones."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from graft.tokenizer.tables import Table


def mixed(table: Table, shares: sparse.csr_array) -> np.ndarray:
    """shares @ table in float32, a block of the table at a time. Rows with no share play no part."""
    columns, rows = shares.tocsc().astype(np.float32), np.zeros((shares.shape[0], *table.shape[1:]), np.float32)
    for index, block in enumerate(table.blocks(shares.shape[1])):
        start = index * table.block_rows
        part = columns[:, start : start + len(block)].tocsr()
        users = np.flatnonzero(np.diff(part.indptr))
        rows[users] += part[users] @ block.astype(np.float32)
    return rows


def shares_of(pieces: list[list[int]], size: int, weigh: Callable[[int], np.ndarray] = np.ones) -> sparse.csr_array:
    """A row of shares that sum to 1 for each list of ids. `weigh` takes a list's length."""
    weights = [weight / weight.sum() for weight in map(weigh, map(len, pieces))]
    rows = np.repeat(np.arange(len(pieces)), [len(ids) for ids in pieces])
    columns = np.array([index for ids in pieces for index in ids], int)
    return sparse.csr_array((np.concatenate([[], *weights]), (rows, columns)), (len(pieces), size))
