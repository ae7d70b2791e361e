"""Tells whether a base or a donor is still the one that an expansion was made from."""

import numpy as np
import xxhash

from graft.core.progress import progress
from graft.core.storage import Json, is_file, is_local
from graft.models.folder import SIDE_FILES, Model
from graft.models.small_files import read_small_file
from graft.weights.reader import Checkpoint


def identify(model: Model, earlier: Json | None = None) -> Json:
    """Equal `content` means the same model, even in a copy with other dates. `earlier` may spare reading it."""
    if model.on_hub:  # the first attempt's commit stands, wherever the Hub has moved since
        return {"content": None}
    stamp = values = model.weights.fingerprint
    if is_local(model.folder):
        values = earlier["values"] if earlier and earlier.get("stamp") == stamp else _hash(model.weights)
    files = (file for name in ("config.json", *SIDE_FILES) if is_file(file := model.file(name)))
    content = xxhash.xxh3_128_hexdigest(b"".join([values.encode(), *map(read_small_file, files)]))
    return {"stamp": stamp, "values": values, "content": content}


def is_unchanged(model: Model, earlier: Json) -> bool:
    return identify(model, earlier)["content"] == earlier["content"]


def _hash(weights: Checkpoint) -> str:
    digest = xxhash.xxh3_128()
    with progress("Reading the weights", sum(tensor.nbytes for tensor in weights.tensors.values()), "bytes") as bar:
        for name in sorted(weights.tensors):
            for _, values in weights.blocks(name):
                digest.update(values.view(np.uint8).data)
                bar.advance(values.nbytes)
    return digest.hexdigest()
