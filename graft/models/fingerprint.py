"""Tells whether a model has changed since a job read it. `graft.core.fingerprint` explains how."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from graft.core.fingerprint import (
    Change,
    FileFingerprint,
    Fingerprint,
    compare,
    fingerprint_file,
    fingerprint_value,
)
from graft.core.progress import progress
from graft.core.storage import is_file, is_local
from graft.models.adapted import ADAPTER_CONFIG, WithAdapter
from graft.models.folder import Model
from graft.models.small_files import read_small_file
from graft.weights.reader import Checkpoint
from graft.weights.sources import LocalFile

# The files that `graft expand` hashed for version 1 of the job record, in its order.
_VERSION_1_FILES = (
    *("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *("graft_vocabulary.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
)


def fingerprint_model(
    model: Model, side_files: Collection[str] = (), *, sample: bool = True, earlier: Any = None
) -> Fingerprint:
    """Fingerprints a model's weights and adapters, and those of `side_files` that it has.

    Large local files are sampled. With `sample=False` they are read whole, unless they have the same dates as in
    `earlier`, a stored fingerprint. A Hub commit, or a bucket's version of a file, stands for the content.
    """
    known = Fingerprint.from_json(earlier)
    files = _weight_files(model, "", sample, known.files if known else {})
    for name in side_files:
        if is_file(path := model.file(name)):
            files[name] = fingerprint_file(path)
    return Fingerprint(files)


def compare_model(stored: Any, now: Fingerprint, model: Model) -> Change:
    """Compares a model's stored fingerprint with `now`. It also checks what merge and expand stored in version 1."""
    if isinstance(stored, dict) and "content" in stored:
        return compare(stored["content"], now, lambda: _version_1_content(model, stored))
    return compare(stored, now, lambda: model.weights.fingerprint)


def _weight_files(
    model: Model, prefix: str, sample: bool, known: Mapping[str, FileFingerprint]
) -> dict[str, FileFingerprint]:
    if isinstance(model, WithAdapter):
        base = _weight_files(model.base, f"{prefix}base/", sample, known)
        adapter = _weight_files(model.adapter, f"{prefix}adapter/", sample, known)
        return base | adapter | {prefix + ADAPTER_CONFIG: fingerprint_file(model.adapter.file(ADAPTER_CONFIG))}
    if model.on_hub or model.is_training_checkpoint:  # its commit, or its manifest's checksum
        return {f"{prefix}weights": fingerprint_value(model.stored.fingerprint)}
    files = {}
    for source in model.stored.files:
        name = prefix + source.name
        if isinstance(source, LocalFile):
            files[name] = fingerprint_file(source.path, known.get(name), sample=sample)
        else:
            files[name] = FileFingerprint(source.size, source.version)
    if model.config_as_stored.fp8_block:  # then the config says how the stored values are scaled
        files[f"{prefix}config.json"] = fingerprint_file(model.file("config.json"))
    return files


def _version_1_content(model: Model, stored: Mapping[str, Any]) -> str | None:
    """Computes the digest of a model's values and side files that `graft expand` stored in version 1."""
    if model.on_hub:
        return None
    values = model.weights.fingerprint
    if is_local(model.folder):
        values = stored["values"] if stored.get("stamp") == values else _hash_values(model.weights)
    paths = [path for name in _VERSION_1_FILES if is_file(path := model.file(name))]
    return xxhash.xxh3_128_hexdigest(b"".join([values.encode(), *map(read_small_file, paths)]))


def _hash_values(weights: Checkpoint) -> str:
    hasher = xxhash.xxh3_128()
    with progress("Reading the weights", sum(tensor.nbytes for tensor in weights.tensors.values()), "bytes") as bar:
        for name in sorted(weights.tensors):
            for _, values in weights.blocks(name):
                hasher.update(values.view(np.uint8).data)
                bar.advance(values.nbytes)
    return hasher.hexdigest()
