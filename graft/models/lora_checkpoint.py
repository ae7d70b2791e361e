"""A LoRA run's checkpoint holds only the adapter. Its record says which model that belongs to."""

from collections.abc import Mapping

import xxhash

from graft.core.records import RecordFormat
from graft.core.redaction import redact
from graft.core.storage import Json
from graft.models.folder import Model
from graft.weights.reader import Checkpoint

BASE_RECORD = "base_model.json"
BASE_FORMAT = RecordFormat("record of a checkpoint's base model")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 32, 1024


def base_record(base: Model, checksums: Mapping[str, int]) -> Json:
    """The content of base_model.json. `checksums` are the trainer's, of each frozen parameter."""
    record = {"model": redact(base.pinned), "samples": sample_digest(base.weights), "checksums": dict(checksums)}
    return BASE_FORMAT.versioned(record)


def sample_digest(weights: Checkpoint) -> str:
    """Tells a model from its relatives with a few small reads, wherever it lies and however it is sharded."""
    matrices = [tensor for _, tensor in sorted(weights.tensors.items()) if len(tensor.shape) > 1]
    hasher = xxhash.xxh3_64(repr([(tensor.name, tensor.shape) for tensor in matrices]).encode())
    largest = sorted(matrices, key=lambda tensor: tensor.size)[-2:]  # the embeddings, which end in any new tokens'
    for tensor in matrices[:: 1 + len(matrices) // _SAMPLED_MATRICES] + largest:
        start = max(0, tensor.size - _SAMPLED_VALUES)
        hasher.update(weights.read_flat(tensor.name, start, tensor.size, ahead=False).tobytes())
    return hasher.hexdigest()
