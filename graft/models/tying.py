"""Whether a model's output head is its embedding. The config and the stored tensors decide together."""

from graft.models.config import ModelConfig
from graft.models.tensor_names import is_embedding, is_head
from graft.weights.reader import Checkpoint


def may_be_tied(config: ModelConfig) -> bool:
    """Whether a loader uses the embedding when no head is stored. Models with code of their own do by default."""
    return config.tie_word_embeddings is not False


def says_tied(config: ModelConfig) -> bool:
    """Whether the config describes a tied head, for when no weights are at hand."""
    return config.tie_word_embeddings is True


def is_tied(config: ModelConfig, weights: Checkpoint) -> bool:
    """Whether transformers loads the head and the embedding as one matrix. A stored head that differs stays apart."""
    return may_be_tied(config) and not _has_own_head(weights)


def is_falsely_tied(config: ModelConfig, weights: Checkpoint) -> bool:
    """Whether the config ties a stored head to an embedding that differs from it. transformers 4 then loses one."""
    return says_tied(config) and _has_own_head(weights)


def _has_own_head(weights: Checkpoint) -> bool:
    head = next(filter(is_head, weights.tensors), None)
    embeddings = list(filter(is_embedding, weights.tensors))
    if not head or not embeddings:
        return False
    return not any(_are_equal(weights, head, embedding) for embedding in embeddings)


def _are_equal(weights: Checkpoint, one: str, other: str) -> bool:
    return weights.tensors[one].shape == weights.tensors[other].shape and all(
        a.tobytes() == b.astype(a.dtype, copy=False).tobytes()
        for (_, a), (_, b) in zip(weights.blocks(one), weights.blocks(other), strict=True)
    )
