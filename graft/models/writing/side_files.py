"""The files that go along with a model's weights when they are written anew."""

import json
import re
from collections.abc import Collection

from upath import UPath

from graft.core.progress import note, warn
from graft.core.storage import Json, is_file
from graft.models import tensor_names
from graft.models.config import portable_config
from graft.models.folder import SIDE_FILES, Model
from graft.models.small_files import read_small_file
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.reader import Checkpoint

LARGEST_FILE = 200_000_000

Files = dict[str, UPath | bytes]  # by their paths in the output

_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|partial)"
    r"|.*(model|optimizer)[^/]*\.bin|.*\.index(\.\w+)?\.json|(.*/)?(adapter_config|graft_optimizer)\.json"
)
_TEXT = re.compile(r"[^/]*\.(json|jinja|md|model|txt)|LICENSE|NOTICE")


def side_files(model: Model, parts: Collection[str] = ()) -> Files:
    """Everything but other weights, and the folders that hold them. The folders in `parts` are left to the caller."""
    if not model.owns_folder:
        return {}
    sizes = {name: size for name, size in model.tree().items() if name.partition("/")[0] not in parts}
    others = {name.partition("/")[0] for name in sizes if _WEIGHTS.fullmatch(name)}
    others |= {name for name, size in sizes.items() if size > LARGEST_FILE}
    if not parts and "config.json" not in sizes:  # bare shards may lie among anything
        others |= {name.partition("/")[0] for name in sizes if not _TEXT.fullmatch(name)}
    read = set() if parts else {file.name for file in model.stored.files}
    if left := sorted(name for name in others - read if not name.endswith(".json")):
        note(f"Not carried over from {model.name}: {', '.join(left[:12])}{' and more' * (len(left) > 12)}.")
    kept = [name for name in sizes if name not in others and name.partition("/")[0] not in others]
    model.fetch(kept)
    # With an adapter, `file` may lead to another folder.
    files: Files = {name: model.file(name) for name in sorted({*kept, *SIDE_FILES}) if is_file(model.file(name))}
    if absent := sorted(set(kept) - {*files, *SIDE_FILES}):
        note(f"Not carried over from {model.name}, as they are not in the Hub cache: {', '.join(absent)}.")
    return files


def content(file: UPath | bytes) -> bytes:
    return file if isinstance(file, bytes) else read_small_file(file)


def as_file(settings: Json) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def rewritten_config(model: Model, weights: Checkpoint, dtype: str | None) -> Json | None:
    """The config for `weights`, cast to `dtype`, or None if the model's file describes them as it is."""
    scales_applied = dtype or weights.tensors.keys() != model.stored.tensors.keys()
    config = dict(model.raw_config if scales_applied else model.stored_config)
    if is_falsely_tied(config, weights):
        warn(f"{model.name} ties its head to its embedding, but they differ. Writing `tie_word_embeddings: false`.")
        config["tie_word_embeddings"] = False
    if dtype and "_class_name" not in config:  # diffusers records no type
        config = portable_config(_with_inner_dtypes(config, CONFIG_NAMES[dtype]), dtype)
    is_right = config == model.json("config.json") and "transformers_weights" not in config
    return None if is_right else portable_config(config)


def _with_inner_dtypes(config: Json, name: str) -> Json:
    """A model of several parts has a config for each."""
    inner = {key: _with_inner_dtypes(value, name) for key, value in config.items() if _is_config(key, value)}
    return config | inner | {key: name for key in ("dtype", "torch_dtype") if config.get(key)}


def _is_config(key: str, value: object) -> bool:
    return key.endswith("_config") and key != "quantization_config" and isinstance(value, dict)


def is_falsely_tied(config: Json, weights: Checkpoint) -> bool:
    """Whether the config ties a stored head to an embedding that differs from it. transformers 4 then loses one."""
    head = next(filter(tensor_names.is_head, weights.tensors), None)
    embeddings = list(filter(tensor_names.is_embedding, weights.tensors))
    if config.get("tie_word_embeddings") is not True or not head or not embeddings:
        return False
    return not any(_are_equal(weights, head, embedding) for embedding in embeddings)


def _are_equal(weights: Checkpoint, one: str, other: str) -> bool:
    return weights.tensors[one].shape == weights.tensors[other].shape and all(
        a.tobytes() == b.astype(a.dtype, copy=False).tobytes()
        for (_, a), (_, b) in zip(weights.blocks(one), weights.blocks(other), strict=True)
    )
