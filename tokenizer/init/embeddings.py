"""The tensors of a text decoder that are indexed by token: its embedding, its output head, and any others."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graft.core.errors import InputError
from graft.models.decoder import find_layout
from graft.models.folder import Model
from graft.models.params import HEAD
from graft.models.tensor_names import is_head
from graft.models.tying import is_tied, may_be_tied
from graft.models.vocabulary import VocabularyLayout
from graft.tokenizer.mapping import VocabMapping
from graft.weights.dtypes import NUMPY
from graft.weights.reader import BLOCK_VALUES, Checkpoint

if TYPE_CHECKING:
    from scipy import sparse

NewEmbeddings = dict[str, np.ndarray]  # for each name in `EmbeddingMatrices.by_name`, in the order of the new ids
Init = Callable[["EmbeddingMatrices", VocabMapping], NewEmbeddings]

# The embeddings of models that call their head lm_head.
_BESIDE_LM_HEAD = re.compile(
    r"(model\.(decoder\.)?embed_tokens|transformer\.(wte|word_embeddings)|backbone\.embeddings)\.weight"
)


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
    outputs: frozenset[str] = frozenset()  # those that make logits, and need not stay equal to the embedding

    @property
    def tied(self) -> bool:
        return self.head == self.embedding


def read_matrices(model: Model, untie: bool = False) -> EmbeddingMatrices:
    """Finds the matrices. With `untie`, a model that stores no head gets one, which starts from its embedding."""
    layout, weights = resizable_layout(model), model.copyable
    embedding, head = str(layout.embedding), layout.head
    by_name = {
        name: EmbeddingMatrix(weights, name) for name, each in layout.tensors.items() if not each.is_routing_table
    }
    outputs = {name for name, each in layout.tensors.items() if each.is_output}
    if untie and head is None:
        head = _head_name(model, embedding)
        by_name[head] = by_name[embedding]
        outputs.add(head)
    elif head and not untie and is_tied(model.config, weights):
        outputs.clear()
        if is_head(head):  # `is_tied` has found it equal to the embedding
            del by_name[head]
            head = None
    return EmbeddingMatrices(by_name, embedding, head or embedding, frozenset(outputs))


def vocab_size_of(model: Model) -> int:
    """The number of embeddings that the text decoder's config gives."""
    if model.config.vocab_size is None:
        raise _cannot_expand(model)
    return model.config.vocab_size


def resizable_layout(model: Model) -> VocabularyLayout:
    """Finds what follows the model's vocabulary. Refuses a model in which anything cannot."""
    layout = VocabularyLayout(model.config, model.copyable.tensors)
    # This is Meta's and Mistral's own layout, which transformers loads only for Ergo.
    is_native = layout.embedding == "tok_embeddings.weight" and model.config.model_type != "ergo"
    if not layout.sizes or not layout.embedding or is_native or model.config.is_encoder_decoder:
        raise _cannot_expand(model)
    layout.require_resizable(model.name)
    if not may_be_tied(model.config) and not layout.head:
        cause = f"{model.name} has no lm_head.weight, yet by its config.json the head is not tied."
        raise InputError(cause, "Use the complete, unquantized model.")
    return layout


def require_finite(model: Model) -> None:
    """Refuses a base with NaN or infinity among its embeddings, which an init would spread to the new ones."""
    for name, matrix in read_matrices(model).by_name.items():
        for start, values in matrix.weights.blocks(name):
            if not (finite := np.isfinite(values)).all():
                token = (start + int(finite.argmin())) // matrix.values_per_token
                cause = f"{name} in {model.name} has a non-finite value (NaN or infinity), for the token id {token}."
                raise InputError(cause, "Repair it with `graft heal`.")


def _head_name(model: Model, embedding: str) -> str:
    if model.config.quantization:
        cause = f"{model.name} is quantized, so a loader may expect a new head to be quantized too."
        raise InputError(cause, "Leave out `untie`, or use the unquantized model.")
    if embedding.endswith("embed_in.weight"):  # GPT-NeoX
        return "embed_out.weight"
    layout = find_layout(model)
    if model.config.is_wrapper:
        is_known = embedding.startswith("model.") or layout.tensor_name(HEAD) != "lm_head.weight"
    else:
        is_known = bool(_BESIDE_LM_HEAD.fullmatch(embedding))
    if not is_known:
        cause = f"graft does not know where a {model.config.model_type} model such as {model.name} stores its head."
        raise InputError(cause, "Leave out `untie`.")
    return layout.tensor_name(HEAD)


def _cannot_expand(model: Model) -> InputError:
    return InputError(
        f"{model.name} ({model.config.model_type}) is not an architecture that graft can expand: "
        "it needs a decoder with vocab_size in config.json and an embedding, such as model.embed_tokens.weight.",
        "Choose a model such as Llama, Mistral, Qwen, Gemma or SmolLM2, in the layout of transformers.",
    )
