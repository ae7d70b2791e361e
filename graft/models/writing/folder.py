"""The start and the end of every model folder that graft writes, whichever command computes the weights.

start_folder(out, [writer])                             # one host
writer.write(...); writer.sync()                        # any host
finish_folder(out, [writer], files, config, card=card)  # one host
"""

import hashlib
from collections.abc import Iterator, Sequence

from upath import UPath

from graft.core.storage import is_local, remove_tree
from graft.models.card import Card
from graft.models.config import CONFIG_FILE, ModelConfig
from graft.models.shards import PIPELINE_INDEX
from graft.models.writing.cards import card_files, fitted_to, write_side_file
from graft.models.writing.self_check import check_output, model_in
from graft.models.writing.side_files import Files, content, json_file, with_portable_tokenizer
from graft.weights.remote.parts import BucketFiles
from graft.weights.sources import open_source
from graft.weights.writer import DiskFiles, Writer

BLOCK_BYTES = 16 << 20


def start_folder(out: UPath, writers: Sequence[Writer]) -> None:
    """Creates the unfinished shards, or reopens those of an earlier attempt, and makes the folder look incomplete."""
    for marker in {out / PIPELINE_INDEX, out / CONFIG_FILE, *(writer.out / CONFIG_FILE for writer in writers)}:
        remove_tree(marker)
    for writer in writers:
        writer.create()


def finish_folder(
    out: UPath,
    writers: Sequence[Writer],
    files: Files,
    config: ModelConfig | None = None,
    *,
    card: Card | None = None,
    check: bool = True,
) -> list[str]:
    """Completes a model folder: checks it, gives the shards their names, writes `files`, and writes config.json last.

    Loaders know a model by its config.json and a pipeline by its index, so nothing loads until all else is in place.
    Without `config`, `files` may hold a config.json, which is written as it is. Only a caller that reports the model's
    mismatches itself may turn `check` off. `card` is for a new model: a copy has its source's among `files`.

    Returns the paths, within `out`, of all the files of the model.
    """
    if config is not None:
        files = files | {CONFIG_FILE: json_file(config.to_json())}
    files = with_portable_tokenizer(files)
    if card:
        files = files | card_files(fitted_to(card, files))
    if check:
        for writer in writers:
            tensors = [tensor for _, header in writer.shards.values() for tensor in header.tensors.values()]
            check_output(tensors, *model_in(files, _within(out, writer, "")))
    names = sorted(files, key=_write_order)
    for writer in writers:
        writer.finish()
    for name in names:
        _write_file(out / name, files[name])
    indexes = [_within(out, writer, writer.index) for writer in writers if len(writer.shards) > 1]
    return [*shard_sizes(out, writers), *indexes, *names]


def shard_sizes(out: UPath, writers: Sequence[Writer]) -> dict[str, int]:
    """Returns the size of each shard, by its path within `out`."""
    return {_within(out, w, name): header.file_size for w in writers for name, (_, header) in w.shards.items()}


def file_digest(file: UPath | bytes) -> str:
    """Returns a hash of a side file's contents."""
    hashed = hashlib.sha256()
    for block in _blocks(file):
        hashed.update(block)
    return hashed.hexdigest()


def open_partial(path: UPath, size: int) -> DiskFiles | BucketFiles:
    """Creates a file to be filled in pieces. It gets its name on `finish`."""
    partial = (DiskFiles if is_local(path) else BucketFiles)(path.parent, {path.name: size})
    partial.create()
    return partial


def _write_order(name: str) -> tuple[bool, bool, bool]:
    return name == PIPELINE_INDEX, name == CONFIG_FILE, name.endswith(f"/{CONFIG_FILE}")


def _within(out: UPath, writer: Writer, name: str) -> str:
    return "/".join((writer.out / name).parts[len(out.parts) :])


def _is_weights(file: UPath) -> bool:
    """Tells whether a side file holds a module's weights, which may be too large to read at once."""
    return file.name.endswith((".safetensors", ".bin"))


def _blocks(file: UPath | bytes) -> Iterator[bytes]:
    if isinstance(file, bytes) or not _is_weights(file):
        yield content(file)
        return
    source = open_source(file)
    for start in range(0, source.size, BLOCK_BYTES):
        yield source.read_bytes(start, min(source.size, start + BLOCK_BYTES))


def _write_file(path: UPath, file: UPath | bytes) -> None:
    if isinstance(file, bytes) or not _is_weights(file):
        write_side_file(path, content(file))
        return
    partial = open_partial(path, open_source(file).size)
    for number, block in enumerate(_blocks(file)):
        partial.write(path.name, number * BLOCK_BYTES, memoryview(block))
    partial.sync()
    partial.finish()
