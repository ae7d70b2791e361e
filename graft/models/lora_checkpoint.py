"""A LoRA run's checkpoint holds only the adapter. Its record says which model that belongs to."""

import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.output import read_record
from graft.core.records import RecordFormat
from graft.core.redaction import redact
from graft.core.storage import Json, locate
from graft.models.folder import Model
from graft.weights.reader import Checkpoint

BASE_RECORD = "base_model.json"
BASE_FORMAT = RecordFormat("record of a checkpoint's base model")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 32, 1024


def base_record(base: Model, run: UPath, checksums: Mapping[str, int]) -> Json:
    """The content of base_model.json. `checksums` are the trainer's, of each frozen parameter."""
    places = {"model": redact(base.pinned), "run": redact(str(run))}
    return BASE_FORMAT.versioned(places | {"samples": _sample_digest(base.weights), "checksums": dict(checksums)})


def read_base_record(checkpoint: UPath) -> Json:
    """Returns {} for a checkpoint of a whole model."""
    return BASE_FORMAT.read(checkpoint / BASE_RECORD)


def is_base_of(checkpoint: UPath, model: Model) -> bool:
    return _sample_digest(model.weights) == read_base_record(checkpoint).get("samples")


def base_locations(checkpoint: UPath) -> list[str]:
    """Lists where the base may be: moved along with the run, where the run had it then, and where it has it now."""
    record, run = read_base_record(checkpoint), checkpoint.parent.parent
    moved = then = now = str(record.get("model"))
    with suppress(InputError):
        moved = "+".join(_moved(part, locate(str(record.get("run"))), run) for part in then.split("+"))
        now = read_record(run).get("remembered", {}).get("model", then)
    return list(dict.fromkeys([moved, then, now]))


def _moved(location: str, old: UPath, new: UPath) -> str:
    """Returns the place that lies relative to `new` as `location` does to `old`. A Hub id stays as it is."""
    if not (os.path.isabs(location) or "://" in location) or (path := locate(location)).protocol != old.protocol:
        return location
    for step in posixpath.relpath(f"/{path.path}", f"/{old.path}").split("/"):
        new = new.parent if step == ".." else new / step
    return str(new)


def _sample_digest(weights: Checkpoint) -> str:
    """Tells a model from its relatives with a few small reads, wherever it lies and however it is sharded."""
    matrices = [tensor for _, tensor in sorted(weights.tensors.items()) if len(tensor.shape) > 1]
    hasher = xxhash.xxh3_64(repr([(tensor.name, tensor.shape) for tensor in matrices]).encode())
    largest = sorted(matrices, key=lambda tensor: tensor.size)[-2:]  # the embeddings, which end in any new tokens'
    for tensor in matrices[:: 1 + len(matrices) // _SAMPLED_MATRICES] + largest:
        start = max(0, tensor.size - _SAMPLED_VALUES)
        hasher.update(weights.read_flat(tensor.name, start, tensor.size, ahead=False).tobytes())
    return hasher.hexdigest()
