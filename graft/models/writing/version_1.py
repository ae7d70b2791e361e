"""Recognises the outputs and Hub exports of version 1 of the job record, which copied other side files.

The names and rules in this file are part of that stored format. Do not change them.
"""

import re
from collections.abc import Callable, Collection

from graft.core.storage import is_file
from graft.models.folder import Model
from graft.models.writing.plan import FolderPlan, path_in
from graft.models.writing.side_files import Files

_PINNED = {
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "graft_vocabulary.json"),
}
_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|partial)"
    r"|.*(model|optimizer)[^/]*\.bin|.*\.index(\.\w+)?\.json|(.*/)?(adapter_config|graft_optimizer)\.json"
)
_LARGEST_FILE = 200_000_000


def pinned_files(folder: FolderPlan) -> Files:
    """Returns the files whose hashes went into a job record's digest of its input, in that order."""
    return _files(folder, lambda name: name.rpartition("/")[2] in _PINNED)


def copied_files(folder: FolderPlan) -> Files:
    """Returns the files whose hashes went into the digest of an export on the Hub, in that order."""
    return _files(folder, lambda name: True)


def _files(folder: FolderPlan, is_wanted: Callable[[str], bool]) -> Files:
    model = folder.source
    if model is None or not model.owns_folder:
        return {}
    parts = model.parts()
    files = _own_files(model, is_wanted, parts) if model.is_pipeline else {}
    for name, part in parts.items():
        files |= {path_in(name, inner): file for inner, file in _own_files(part, is_wanted).items()}
    return {name: folder.files.get(name, file) for name, file in files.items()}


def _own_files(model: Model, is_wanted: Callable[[str], bool], parts: Collection[str] = ()) -> Files:
    """Every file was copied, except in folders that held weights or a large file, or that lay beside bare shards."""
    sizes = {name: size for name, size in model.tree().items() if name.partition("/")[0] not in parts}
    is_bare = not parts and "config.json" not in sizes
    skipped = {
        name.partition("/")[0]
        for name, size in sizes.items()
        if is_bare or _WEIGHTS.fullmatch(name) or size > _LARGEST_FILE
    }
    kept = [name for name in sizes if name.partition("/")[0] not in skipped and is_wanted(name)]
    model.fetch(kept)
    return {name: model.file(name) for name in sorted({*kept, *_PINNED}) if is_file(model.file(name))}
