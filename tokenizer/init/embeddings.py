"""The tensors of a text decoder that are indexed by token: its embedding, its output head, and any others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graft.core.errors import InputError
from graft.models.decoder import find_layout
from graft.models.folder import Model
from graft.models.params import HEAD
from graft.models.tensor_names import has_token_rows, is_embedding, is_head
from graft.models.tying import is_tied, may_be_tied
from graft.tokenizer.mapping import VocabMapping
from graft.weights.dtypes import CONFIG_NAMES, NUMPY
from graft.weights.reader import BLOCK_VALUES, Checkpoint

if TYPE_CHECKING:
    from scipy import sparse

NewEmbeddings = dict[str, np.ndarray]  # for each name in `EmbeddingMatrices.by_name`, in the order of the new ids
Init = Callable[["EmbeddingMatrices", VocabMapping], NewEmbeddings]


@dataclass(frozen=True)
class EmbeddingMatrix:
    """A tensor with one entry for each token. It is read a block at a time."""

    weights: Checkpoint
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.tensors[self.name].shape

    @property
    def values_per_token(self) -> int:
        return self.weights.tensors[self.name].row_size

    @property
    def tokens_per_block(self) -> int:
        return max(1, BLOCK_VALUES // self.values_per_token)

    def blocks(self, count: int) -> Iterator[np.ndarray]:
        """Yields the embeddings of the first `count` tokens."""
        for start in range(0, count, self.tokens_per_block):
            yield self.weights.read(self.name, slice(start, min(count, start + self.tokens_per_block)))

    def take(self, ids: np.ndarray) -> np.ndarray:
        """The embeddings of these ids, in their stored type."""
        embeddings = np.empty((*ids.shape, *self.shape[1:]), NUMPY[self.weights.tensors[self.name].dtype])
        blocks = ids // self.tokens_per_block
        for block in np.unique(blocks):
            wanted = ids[blocks == block]
            span = self.weights.read(self.name, slice(int(wanted.min()), int(wanted.max()) + 1))
            embeddings[blocks == block] = span[wanted - wanted.min()]
        return embeddings

    def weighted_sums(self, shares: "sparse.csr_array") -> np.ndarray:
        """Computes shares @ matrix in float32. An embedding that has no share does not affect the result."""
        columns = shares.tocsc().astype(np.float32)
        sums = np.zeros((shares.shape[0], *self.shape[1:]), np.float32)
        for index, block in enumerate(self.blocks(shares.shape[1])):
            start = index * self.tokens_per_block
            part = columns[:, start : start + len(block)].tocsr()
            users = np.flatnonzero(np.diff(part.indptr))
            sums[users] += part[users] @ block.astype(np.float32)
        return sums


@dataclass(frozen=True)
class EmbeddingMatrices:
    """The matrices that need new embeddings. Each name in the output has the base matrix that it starts from."""

    by_name: dict[str, EmbeddingMatrix]
    embedding: str
    head: str  # the embedding's name, if the output is tied

    @property
    def tied(self) -> bool:
        return self.head == self.embedding


def read_matrices(model: Model, untie: bool = False) -> EmbeddingMatrices:
    """Finds the matrices. With `untie`, a model that stores no head gets one, which starts from its embedding."""
    embedding, *others = token_tensors(model)
    by_name = {name: EmbeddingMatrix(model.weights, name) for name in (embedding, *others)}
    head = next(filter(is_head, others), None)
    if untie and head is None:
        head = _head_name(model, embedding)
        by_name[head] = by_name[embedding]
    elif head and not untie and is_tied(model.config, model.weights):
        del by_name[head]
        head = None
    return EmbeddingMatrices(by_name, embedding, head or embedding)


def is_input(name: str) -> bool:
    """Whether a tensor that is indexed by token is read at the model's input, and not part of its output head."""
    return not is_head(name.replace(".bias", ".weight"))


def vocab_size_of(model: Model) -> int:
    """The number of embeddings that the text decoder's config gives."""
    if model.config.vocab_size is None:
        raise _cannot_expand(model)
    return model.config.vocab_size


def token_tensors(model: Model) -> list[str]:
    """The names of the tensors that are indexed by token, the embedding first. Refuses a model that they do not fit."""
    vocab_size, tensors = vocab_size_of(model), model.weights.tensors
    # Models with `tok_embeddings` are not in the layout of transformers, or have more tensors indexed by token.
    embeddings = [name for name in tensors if is_embedding(name) and "tok_embeddings" not in name]
    if len(embeddings) != 1 or model.config.is_encoder_decoder:
        raise _cannot_expand(model)
    others = [name for name in tensors if name not in embeddings and (has_token_rows(name) or not is_input(name))]
    if not may_be_tied(model.config) and not any(map(is_head, others)):
        cause = f"{model.name} has no lm_head.weight, yet by its config.json the head is not tied."
        raise InputError(cause, "Use the complete, unquantized model, or set tie_word_embeddings to true.")
    for tensor in (tensors[name] for name in embeddings + others):
        if tensor.dtype not in CONFIG_NAMES:
            cause = f"{tensor.name} in {model.name} is stored as {tensor.dtype}."
            raise InputError(cause, "Use the unquantized model.")
        if tensor.shape[:1] != (vocab_size,):
            cause = f"{tensor.name} in {model.name} has the shape {list(tensor.shape)}, but vocab_size is {vocab_size}."
            raise InputError(cause, "Use the config.json that belongs to these weights.")
    return embeddings + others


def _head_name(model: Model, embedding: str) -> str:
    if embedding.endswith("embed_in.weight"):  # GPT-NeoX
        return "embed_out.weight"
    layout = find_layout(model)
    if model.config.is_wrapper and not embedding.startswith("model.") and layout.tensor_name(HEAD) == "lm_head.weight":
        cause = f"graft does not know where a {model.config.model_type} model such as {model.name} stores its head."
        raise InputError(cause, "Leave out `untie`.")
    return layout.tensor_name(HEAD)


def _cannot_expand(model: Model) -> InputError:
    return InputError(
        f"{model.name} ({model.config.model_type}) is not an architecture that graft can expand: "
        "it needs a decoder with vocab_size in config.json and one embedding, such as model.embed_tokens.weight.",
        "Choose a model such as Llama, Mistral, Qwen, Gemma or SmolLM2, in the layout of transformers.",
    )
