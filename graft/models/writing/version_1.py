"""Recognises the outputs and Hub exports of version 1 of the job record, which copied other side files.

The names and rules in this file are part of that stored format. Do not change them.
"""

import re
from collections.abc import Callable, Collection

from upath import UPath

from graft.core.storage import Json, is_file, read_json
from graft.models.config import CONFIG_FILE, TEXT_SECTION, ModelConfig
from graft.models.folder import Model
from graft.models.writing.plan import FolderPlan, path_in
from graft.models.writing.side_files import Files, json_file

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
    configs = {path_in(name, CONFIG_FILE): _config_file(folder, name, parts[name]) for name in folder.configs}
    planned = folder.files | configs
    return {name: planned.get(name, file) for name, file in files.items()}


def _config_file(folder: FolderPlan, name: str, part: Model) -> UPath | bytes:
    """A config kept its bytes unless a value changed, or it was an export's own."""
    config, stored, planned = folder.configs[name], part.file(CONFIG_FILE), folder.files[path_in(name, CONFIG_FILE)]
    if isinstance(planned, bytes) and planned != json_file(config.to_json()):
        return planned  # heal has edited it
    is_rewritten = config.values != read_json(stored) or config.weights_file or (folder.is_export and not name)
    return json_file(_spelled(config)) if is_rewritten else stored


def _spelled(config: ModelConfig) -> Json:
    """Returns a config with `rope_parameters` also under the keys of transformers 4."""
    values = config.without("transformers_weights").values
    match values.get("rope_parameters"):
        case {"full_attention": {"rope_theta": _} as full, "sliding_attention": {"rope_theta": local}} if (
            config.model_type == "gemma3_text"
        ):
            values |= _older_rope_keys(full, values) | {"rope_local_base_freq": local}
        case dict(rope) if "rope_theta" in rope:
            values |= _older_rope_keys(rope, values)
    if config.is_wrapper:
        values[TEXT_SECTION] = _spelled(config.text)
    return values


def _older_rope_keys(rope: Json, values: Json) -> Json:
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_plain = rope.get("rope_type", "default") == "default"
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": values.get("rope_scaling") or (None if is_plain else scaling),
    }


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
