"""The tensors that have a row for each token: a model's embedding, and any head and head bias."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graft.core.errors import InputError
from graft.models.folder import Model
from graft.models.tensor_names import is_embedding, is_head
from graft.weights.dtypes import CONFIG_NAMES, NUMPY
from graft.weights.reader import BLOCK_VALUES, Checkpoint

NewRows = dict[str, np.ndarray]  # the new tokens' rows, in the order of their ids, under each of `Tables.by_name`


@dataclass(frozen=True)
class Table:
    """One such tensor. It is read a block at a time."""

    weights: Checkpoint
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.tensors[self.name].shape

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK_VALUES // self.weights.tensors[self.name].row_size)

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        """The first `rows` rows."""
        for start in range(0, rows, self.block_rows):
            yield self.weights.read(self.name, slice(start, min(rows, start + self.block_rows)))

    def take(self, ids: np.ndarray) -> np.ndarray:
        """The rows of these ids, in their stored type."""
        rows = np.empty((*ids.shape, *self.shape[1:]), NUMPY[self.weights.tensors[self.name].dtype])
        blocks = ids // self.block_rows
        for block in np.unique(blocks):
            wanted = ids[blocks == block]
            span = self.weights.read(self.name, slice(int(wanted.min()), int(wanted.max()) + 1))
            rows[blocks == block] = span[wanted - wanted.min()]
        return rows

    def equals(self, other: "Table") -> bool:
        blocks = zip(self.blocks(self.shape[0]), other.blocks(other.shape[0]), strict=True)
        return self.shape == other.shape and all(np.array_equal(ours, theirs) for ours, theirs in blocks)


@dataclass(frozen=True)
class Tables:
    """The tables that need new rows, by their names in the output, each with the base's table that it grows from."""

    by_name: dict[str, Table]
    embedding: str
    head: str  # the embedding's name, if the output is tied

    @property
    def tied(self) -> bool:
        return self.head == self.embedding


def read_tables(model: Model, untie: bool = False) -> Tables:
    embedding, *others = vocabulary_tensors(model)
    by_name = {name: Table(model.weights, name) for name in (embedding, *others)}
    head = next((name for name in others if name.endswith(".weight")), None)
    may_be_tied = model.raw_config.get("tie_word_embeddings", True)  # some families tie unless told not to
    if untie and head is None:
        head = "embed_out.weight" if embedding.endswith("embed_in.weight") else "lm_head.weight"
        by_name[head] = by_name[embedding]
    elif head and not untie and may_be_tied and by_name[head].equals(by_name[embedding]):
        del by_name[head]
        head = None
    return Tables(by_name, embedding, head or embedding)


def vocabulary_tensors(model: Model) -> list[str]:
    """The tensors that have a row for each token: the embedding first, then any head and head bias."""
    rows, tensors = model.raw_config.get("vocab_size"), model.weights.tensors
    # Models with `tok_embeddings` are not in the layout of transformers, or have other tensors with token rows.
    embeddings = [name for name in tensors if is_embedding(name) and "tok_embeddings" not in name]
    heads = [name for name in tensors if is_head(name.replace(".bias", ".weight"))]
    if len(embeddings) != 1 or not isinstance(rows, int) or model.raw_config.get("is_encoder_decoder"):
        raise InputError(
            f"{model.name} ({model.raw_config.get('model_type')}) is not an architecture that graft can expand: "
            "it needs a decoder with vocab_size in config.json and one embedding, such as model.embed_tokens.weight.",
            "Choose a text-only model such as Llama, Mistral, Qwen or SmolLM2, in the layout of transformers.",
        )
    if model.raw_config.get("tie_word_embeddings") is False and not any(name.endswith(".weight") for name in heads):
        cause = f"{model.name} has no lm_head.weight, yet its config.json sets tie_word_embeddings to false."
        raise InputError(cause, "Use the complete, unquantized model, or set tie_word_embeddings to true.")
    for tensor in (tensors[name] for name in embeddings + heads):
        if tensor.dtype not in CONFIG_NAMES:
            raise InputError(
                f"{tensor.name} in {model.name} is stored as {tensor.dtype}.", "Use the unquantized model."
            )
        if tensor.shape[:1] != (rows,):
            cause = f"{tensor.name} in {model.name} has the shape {list(tensor.shape)}, but vocab_size is {rows}."
            raise InputError(cause, "Use the config.json that belongs to these weights.")
    return embeddings + heads
