"""Writes a model's weights with each tensor that is indexed by token fitted to a new vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import progress, warn
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.mxfp4 import mxfp4_weights
from graft.models.tying import is_falsely_tied
from graft.models.writing.folder import start_folder
from graft.tokenizer.init.embeddings import EmbeddingMatrix, Init, read_matrices, resizable_layout, vocab_size_of
from graft.tokenizer.mapping import VocabMapping
from graft.weights.dtypes import cast, is_float
from graft.weights.writer import Writer

VOCAB_MULTIPLE = 128  # matrix units and mesh axes divide it


def padded_vocab_size(tokens: int, at_least: int = 0) -> int:
    """The vocab_size that holds `tokens`. The size `at_least` is kept if it is enough."""
    return at_least if tokens <= at_least else tokens + -tokens % VOCAB_MULTIPLE


def write_weights(
    model: Model, out: UPath, mapping: VocabMapping, init: Init, untie: bool, config: ModelConfig
) -> tuple[Writer, ModelConfig]:
    """Starts the folder and fills its shards. Every value but those of new tokens stays bit for bit.

    Returns the writer, for the caller to finish, and `config` fitted to the written weights.
    """
    weights, layout, matrices = model.copyable, resizable_layout(model), read_matrices(model, untie)
    new_embeddings = init(matrices, mapping)
    if not all(np.isfinite(values).all() for values in new_embeddings.values()):
        cause = f"The new embeddings are not finite, so {model.name} has damaged weights or overflows."
        raise InputError(cause, "Check it with `graft inspect`, or set `init` to mean.")
    resized = {name: EmbeddingMatrix(weights, name) for name in layout.tensors} | matrices.by_name
    for name, matrix in resized.items():
        if name in layout.tensors and layout.tensors[name].is_routing_table:  # experts cannot be averaged
            new_embeddings[name] = matrix.take(np.array([ids[0] for ids in mapping.sub_tokens]))
    num_tokens = len(mapping.source)
    vocab_size = padded_vocab_size(num_tokens, vocab_size_of(model) if mapping.keeps_ids else 0)
    tensors = dict(weights.tensors)
    for name, matrix in resized.items():
        length = layout.new_length(matrix.shape[0], vocab_size, num_tokens)
        tensors[name] = replace(weights.tensors[matrix.name], name=name, shape=(length, *matrix.shape[1:]))
    writer = Writer(out, tensors.values())
    start_folder(out, [writer])
    with progress("Writing weights", sum(tensor.nbytes for tensor in tensors.values()), "bytes") as bar:
        for name in tensors:
            if name in resized:
                # A tied model may store its embedding twice, and the two must stay equal.
                new = new_embeddings.get(name, new_embeddings[matrices.embedding])
                blocks = _resized_blocks(resized[name], mapping, new, tensors[name].shape[0])
            else:
                blocks = weights.blocks(name)
            for start, values in blocks:
                writer.write(name, start, values)
                bar.advance(values.nbytes)
    if mxfp4_weights(tensors) and (quantization := model.config_as_stored.quantization):
        config = config.with_values({"quantization_config": quantization})
    return writer, _with_true_tying(layout.resize_config(config, vocab_size, num_tokens), model, untie)


def _with_true_tying(config: ModelConfig, model: Model, untie: bool) -> ModelConfig:
    if untie:
        return config.with_tied(False)
    if is_falsely_tied(model.config, model.copyable):
        warn(f"{model.name} says that its head is tied, but stores a different one. The expanded model is untied.")
        return config.with_tied(False)
    return config


def _resized_blocks(
    matrix: EmbeddingMatrix, mapping: VocabMapping, new: np.ndarray, vocab_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the tensor as (start, values): the tokens, then the old padding that is left, or else new padding."""
    tokens = len(mapping.source)
    if is_float(dtype := matrix.weights.tensors[matrix.name].dtype):
        new = cast(new, dtype, matrix.name)
    for start in range(0, tokens, matrix.tokens_per_block):
        block = slice(start, start + matrix.tokens_per_block)
        ids = mapping.source[block]
        values = np.empty((len(ids), *matrix.shape[1:]), new.dtype)
        values[ids >= 0] = matrix.take(ids[ids >= 0])
        values[ids < 0] = new[mapping.new_places[block][ids < 0]]
        yield start * matrix.values_per_token, values
    if tokens < vocab_size and mapping.keeps_ids and vocab_size == matrix.shape[0]:
        yield tokens * matrix.values_per_token, matrix.weights.read(matrix.name, slice(tokens, None))
    elif tokens < vocab_size:
        padding = _mean_of_all(matrix, mapping.old.size).astype(new.dtype) if is_float(dtype) else new[0]
        yield tokens * matrix.values_per_token, np.tile(padding.reshape(-1), vocab_size - tokens)


def _mean_of_all(matrix: EmbeddingMatrix, tokens: int) -> np.ndarray:
    """The embedding for padding. Its logit is the mean of the tokens' logits, so unlike zeros it never wins."""
    total = sum(block.astype(np.float32).sum(0, np.float64) for block in matrix.blocks(tokens))
    return np.asarray(total / tokens, np.float32)
