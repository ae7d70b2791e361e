"""Tells whether a model has changed since a job read it. `graft.core.fingerprint` explains how."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from graft.core.fingerprint import (
    Change,
    FileFingerprint,
    Fingerprint,
    combine,
    compare,
    fingerprint_file,
    fingerprint_value,
)
from graft.core.progress import progress
from graft.core.redaction import redact
from graft.core.storage import is_file, is_local, list_names, locate, read_small_file
from graft.models.adapted import ADAPTER_CONFIG, WithAdapter
from graft.models.config import CONFIG_FILE
from graft.models.folder import Model
from graft.models.lookup import exists, open_adapters, open_model
from graft.models.tokenizer.files import CHAT_TEMPLATE_FOLDER, is_tokenizer_file
from graft.weights.reader import Checkpoint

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

    Large files are sampled. With `sample=False` those on a disk are read whole, unless they have the same dates as in
    `earlier`, a stored fingerprint. A Hub commit, or a bucket's checksum of a file, stands for the content.
    """
    known = Fingerprint.from_json(earlier)
    files = _weight_files(model, "", sample, known.files if known else {})
    for name in () if model.made_from else side_files:
        if is_file(path := model.file(name)):
            files[name] = fingerprint_file(path)
    return Fingerprint(files)


def fingerprint_reference(reference: str) -> Fingerprint:
    """Fingerprints the model that a setting names, with its adapters, configs and tokenizer. It asks no Hub.

    A part that is neither on a disk nor in a bucket stands for its own name.
    """
    parts: list[Fingerprint | str] = []
    words = reference.split("+")
    while words:  # a path may hold a + too, so the longest that exists wins
        count = next((count for count in range(len(words), 0, -1) if exists("+".join(words[:count]))), 0)
        name, words = "+".join(words[: count or 1]), words[count or 1 :]
        if count:
            model = open_adapters(name)[0] if parts else open_model(name)
            parts.append(combine(*(fingerprint_model(part, _settings_files(part)) for part in model.parts().values())))
        else:
            parts.append(redact(name))
    return combine(*parts)


def _settings_files(model: Model) -> list[str]:
    """Lists a model's configs and tokenizer files."""
    if not model.owns_folder:
        return []
    names = list(model.file_names())
    if CHAT_TEMPLATE_FOLDER in names:
        names += [f"{CHAT_TEMPLATE_FOLDER}/{name}" for name in list_names(model.file(CHAT_TEMPLATE_FOLDER))]
    return sorted(name for name in names if name.endswith(CONFIG_FILE) or is_tokenizer_file(name))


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
    if model.made_from:
        settings, inputs = model.made_from
        merged = combine(settings, *(fingerprint_model(each, _settings_files(each), sample=sample) for each in inputs))
        return {f"{prefix}merge/{name}": file for name, file in merged.files.items()}
    if model.on_hub or model.is_training_checkpoint:  # its commit, or its manifest's checksum
        return {f"{prefix}weights": fingerprint_value(model.stored.fingerprint)}
    files = {}
    for source, tensors in model.stored.byte_ranges().items():
        name, path = prefix + source.name, locate(source.location)
        files[name] = fingerprint_file(path, known.get(name), sample=sample or not is_local(path), tensors=tensors)
    if model.config_as_stored.is_fp8:  # then the config says how the stored values are scaled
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
