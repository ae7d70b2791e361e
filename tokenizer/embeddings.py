"""Copies a model's weights, with its embedding and head fitted to a new vocabulary."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from upath import UPath

from graft.core.progress import progress, warn
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.new_rows import rows_for
from graft.tokenizer.change import Change
from graft.tokenizer.tables import NewRows, Table, Tables, read_tables, vocabulary_tensors
from graft.weights.dtypes import cast
from graft.weights.writer import Writer

Init = Callable[[Tables, Change], NewRows]


def write_weights(model: Model, out: UPath, change: Change, init: Init, untie: bool = False) -> Json:
    """Every value but the new tokens' rows stays bit for bit. Returns the config that fits the written weights."""
    weights, tables = model.weights, read_tables(model, untie)
    new_rows = init(tables, change)
    # A tied model may store its embedding twice, and the two must stay equal.
    grown = dict.fromkeys(vocabulary_tensors(model), tables.by_name[tables.embedding]) | tables.by_name
    rows = rows_for(len(change.source), model.raw_config["vocab_size"] if change.keeps_ids else 0)
    tensors = dict(weights.tensors)
    for name, table in grown.items():
        tensors[name] = replace(weights.tensors[table.name], name=name, shape=(rows, *table.shape[1:]))
    writer = Writer(out, tensors.values())
    writer.create()
    with progress("Writing weights", sum(tensor.nbytes for tensor in tensors.values()), "bytes") as bar:
        for name in tensors:
            new = new_rows.get(name, new_rows[tables.embedding])
            for start, values in _grown(grown[name], change, new, rows) if name in grown else weights.blocks(name):
                writer.write(name, start, values)
                bar.advance(values.nbytes)
    writer.finish()
    says_tied = model.raw_config.get("tie_word_embeddings") and not tables.tied
    if says_tied and not untie:
        warn(f"{model.name} says that its head is tied, but stores a different one. The expanded model is untied.")
    return model.raw_config | {"vocab_size": rows} | ({"tie_word_embeddings": False} if untie or says_tied else {})


def _grown(table: Table, change: Change, new: np.ndarray, rows: int) -> Iterator[tuple[int, np.ndarray]]:
    """The tensor as (start, values): the tokens, then the padding that is left or a fresh one."""
    tensor, tokens = table.weights.tensors[table.name], len(change.source)
    new = cast(new, tensor.dtype, table.name)
    for start in range(0, tokens, table.block_rows):
        block = slice(start, start + table.block_rows)
        ids = change.source[block]
        values = np.empty((len(ids), *table.shape[1:]), new.dtype)
        values[ids >= 0], values[ids < 0] = table.take(ids[ids >= 0]), new[change.new_places[block][ids < 0]]
        yield start * tensor.row_size, values
    if tokens < rows and change.keeps_ids and rows == table.shape[0]:
        yield tokens * tensor.row_size, table.weights.read(table.name, slice(tokens, None))
    elif tokens < rows:
        padding = _mean_of_all(table, change.old.size).astype(new.dtype)
        yield tokens * tensor.row_size, np.tile(padding, rows - tokens)


def _mean_of_all(table: Table, tokens: int) -> np.ndarray:
    """A row for padding. Its logit is the mean of the tokens' logits, so unlike a zero row it never wins."""
    total = sum(block.astype(np.float32).sum(0, np.float64) for block in table.blocks(tokens))
    return np.asarray(total / tokens, np.float32)
