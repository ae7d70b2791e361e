"""Tells whether a finished job's model is still all there. Every command asks this before it reports an old result.

A file that someone has edited, such as a config with a longer context, counts as whole, so that it is not overwritten.
"""

import json
from collections.abc import Collection, Iterator

from upath import UPath

from graft.core.errors import InputError
from graft.core.output import Output, read_record
from graft.core.storage import Json, is_file, list_tree, read_json, read_small_file
from graft.models.adapted import ADAPTER_CONFIG, ADAPTER_FILES
from graft.models.card import CARD_RECORD
from graft.models.config import CONFIG_FILE
from graft.models.shards import INDEX, SINGLE, is_one_of_several
from graft.models.tokenizer.files import (
    SENTENCEPIECE_MODEL,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCAB_JSON,
    is_other_format,
    is_tokenizer_file,
)
from graft.models.writing.side_files import is_licence
from graft.weights.reader import Checkpoint
from graft.weights.training import MANIFEST, STATE

_SIZES = "file_sizes"  # the key in the job record
_MODEL_SUFFIXES = (".safetensors", ".gguf", ".bin", ".json", ".jinja", ".py")


def mark_complete(output: Output, result: Json) -> Json:
    """Marks a job as finished, and remembers its model's files with their sizes. Returns `result`."""
    output.replace(_SIZES, _model_files(_model_folder(output.path, output.command), result))
    return output.finish(result)


def is_complete(out: UPath) -> bool:
    """Tells whether the job in `out` has finished, and none of its model's files has been removed or cut since."""
    record = read_record(out)
    if "result" not in record:
        return False
    if record["command"] == "train" and "adapter" in record["result"] and not _has_adapter(out / "adapter"):
        return False
    folder, sizes = _model_folder(out, record["command"]), record["remembered"].get(_SIZES)
    if sizes is None:
        sizes = _inferred_sizes(folder, record["command"], record["result"])
    found = list_tree(folder, depth=max((name.count("/") for name in sizes), default=0) + 1)
    return all(name in found and _is_whole(folder / name, found[name], size) for name, size in sizes.items())


def _has_adapter(folder: UPath) -> bool:
    return all(is_file(folder / name) and _parses(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_FILES[0]))


def _model_folder(out: UPath, command: str) -> UPath:
    return out / "model" if command == "train" else out


def _model_files(folder: UPath, result: Json) -> dict[str, int]:
    """Returns the sizes of what a loader reads, and of licences. A card, a report or a log may be removed freely."""
    tree = list_tree(folder)
    subfolders = {name.partition("/")[0] for name in tree if "/" in name}
    other_jobs = {name for name in subfolders if read_record(folder / name)}
    return {
        name: size
        for name, size in tree.items()
        if name.partition("/")[0] not in other_jobs
        if _is_model_file(name) or ("checkpoint" in result and name.startswith(f"{STATE}/"))
    }


def _is_model_file(name: str) -> bool:
    if name == CARD_RECORD:
        return False
    return name.endswith(_MODEL_SUFFIXES) or is_tokenizer_file(name) or is_licence(name)


def _is_whole(path: UPath, size: int, written_size: int | None) -> bool:
    """Tells whether a file has the size that was written, or else is complete by its own format."""
    if size == written_size:
        return True
    if path.suffix in (".safetensors", ".json"):
        return _parses(path)
    if path.suffix == ".jinja" and size and written_size:
        from graft.models.tokenizer.chat import find_syntax_error

        return not find_syntax_error(read_small_file(path).decode(errors="replace"))
    may_differ = written_size is None or path.suffix == ".py" or is_licence(path.name)
    return may_differ and size > 0


def _parses(path: UPath) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(read_small_file(path))
        else:
            Checkpoint([path])
    except (InputError, ValueError):
        return False
    return True


def _inferred_sizes(folder: UPath, command: str, result: Json) -> dict[str, int | None]:
    """Returns the files that a record with no list of sizes implies, each with its size if the result gives it."""
    if "checkpoint" in result:
        return {MANIFEST: None}
    names = {name for name in result.get("files", ()) if _is_model_file(name) and not name.endswith(".py")}
    if command in ("merge", "expand", "train"):  # their results do not list every file
        held = [name for name in _model_files(folder, result) if "/" not in name and not name.endswith(".py")]
        names |= {*held, *_needed_files(folder, command, held)}
    return {name: result["bytes"] if name.endswith(".gguf") else None for name in names}


def _needed_files(folder: UPath, command: str, held: Collection[str]) -> Iterator[str]:
    """Yields the files without which the model cannot load, given those that the folder holds."""
    is_sharded = INDEX in held or any(map(is_one_of_several, held))
    yield INDEX if is_sharded else SINGLE
    if INDEX in held and _parses(folder / INDEX):
        yield from read_json(folder / INDEX).get("weight_map", {}).values()
    if command != "merge":  # which also takes bare weights
        yield CONFIG_FILE
    vocabularies = (TOKENIZER_JSON, SENTENCEPIECE_MODEL, VOCAB_JSON)
    has_vocabulary = any(name in vocabularies or is_other_format(name) for name in held)
    if command == "expand" or (not has_vocabulary and (command == "train" or TOKENIZER_CONFIG in held)):
        yield TOKENIZER_JSON
