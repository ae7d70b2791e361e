"""`mean`: a new token's row is the mean of its sub-tokens' rows."""

import numpy as np

from graft.tokenizer.change import Change
from graft.tokenizer.tables import NewRows, Table, Tables


def mean(tables: Tables, change: Change) -> NewRows:
    return {name: mean_of_sub_tokens(table, change.sub_tokens) for name, table in tables.by_name.items()}


def mean_of_sub_tokens(table: Table, sub_tokens: list[list[int]]) -> np.ndarray:
    """One row for each list of old ids: the mean of their rows, taken in float32."""
    needed = np.unique([index for ids in sub_tokens for index in ids]).astype(int)
    old = table.take(needed)
    rows = np.empty((len(sub_tokens), *old.shape[1:]), np.float32)
    for row, ids in enumerate(sub_tokens):
        rows[row] = old[np.searchsorted(needed, ids)].astype(np.float32).mean(axis=0)
    return rows
