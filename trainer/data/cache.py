"""The token cache: each source is tokenized once, and read back by range. docs/formats.md gives the format."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import xxhash
from upath import UPath

from graft.core.corpus import read_documents
from graft.core.errors import InputError
from graft.core.hosts import Hosts
from graft.core.progress import progress
from graft.core.storage import (
    Json,
    is_file,
    locate,
    read_into,
    read_json,
    translate_storage_errors,
    write_json,
    write_whole,
)
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data.encoding import TOKEN, encode
from graft.trainer.data.sources import THREADS, DataSource, confirm

FORMAT = 1
GROUP_BYTES = 64 << 20
GROUP_FILES = 1000
PART_TOKENS = 8 << 20


@dataclass(frozen=True)
class TokenizedSource:
    """A source's documents, concatenated into one array of tokens."""

    path: str
    weight: float
    folder: UPath
    parts: tuple[str, ...]
    offsets: tuple[int, ...]  # where each part starts, and then the end

    @property
    def tokens(self) -> int:
        return self.offsets[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Tokens as stored, with their document marks. After the last token comes the first."""
        tokens = np.empty(min(count, self.tokens), TOKEN)
        filled = 0
        while filled < len(tokens):
            at = (start + filled) % self.tokens
            part = bisect_right(self.offsets, at) - 1
            span = tokens[filled : filled + self.offsets[part + 1] - at]
            read_into(self.folder / self.parts[part], (at - self.offsets[part]) * TOKEN.itemsize, span.data.cast("B"))
            filled += len(span)
        return np.resize(tokens, count)


@dataclass(frozen=True)
class _Group:
    """Neighbouring files of a source: one host's task, and one folder of the cache."""

    folder: UPath
    files: list[Json]
    text_field: str

    @property
    def size(self) -> int:
        return sum(file["size"] for file in self.files)


def tokenize(
    sources: Sequence[DataSource], pinned: Sequence[Json], tokenizer: Tokenizer, cache: UPath, hosts: Hosts
) -> list[TokenizedSource]:
    """Tokenizes whatever the cache lacks."""
    folder = cache / f"v{FORMAT}" / _key(tokenizer.backend.to_str(), tokenizer.start, tokenizer.eos, tokenizer.adds_bos)
    plan = [list(_groups(folder, source, pin["files"])) for source, pin in zip(sources, pinned, strict=True)]
    groups = {group.folder.name: group for groups in plan for group in groups}
    with ThreadPoolExecutor(THREADS) as pool:
        indexes = dict(zip(groups, pool.map(_read_index, groups.values()), strict=True))
    if tasks := [group for name, group in groups.items() if not indexes[name]["complete"]]:
        tasks.sort(key=lambda group: -group.size)
        with progress("tokenizing", sum(group.size for group in tasks), "bytes") as bar:
            for number, index in hosts.spread(partial(_tokenize_group, tokenizer), tasks):
                indexes[tasks[number].folder.name] = index
                bar.advance(tasks[number].size)

    def assemble(source: DataSource, groups: list[_Group]) -> TokenizedSource:
        names = [group.folder.name for group in groups]
        parts = [(f"{name}/{_part(i)}", size) for name in names for i, size in enumerate(indexes[name]["parts"])]
        if not parts:
            raise InputError(f"{source.path} holds no text.", "Give a corpus with at least one document.")
        files, sizes = zip(*parts, strict=True)
        return TokenizedSource(source.path, source.weight, folder, files, (0, *accumulate(sizes)))

    return [assemble(source, groups) for source, groups in zip(sources, plan, strict=True)]


def _groups(folder: UPath, source: DataSource, files: list[Json]) -> Iterator[_Group]:
    group, size = [], 0
    for number, file in enumerate(files, start=1):
        group.append(file)
        size += file["size"]
        if size >= GROUP_BYTES or len(group) == GROUP_FILES or number == len(files):
            contents = [(file["path"].rpartition("/")[2], file["size"], file["checksum"]) for file in group]
            yield _Group(folder / _key(source.text_field, contents), group, source.text_field)
            group, size = [], 0


def _key(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _part(number: int) -> str:
    return f"{number:05}.tokens"


def _read_index(group: _Group) -> Json:
    """What the cache holds of a group. If a part was lost or cut short, the group is made again."""
    path = group.folder / "index.json"
    if is_file(path):
        index = read_json(path)
        with translate_storage_errors(path):
            listing = group.folder.fs.ls(group.folder.path, detail=True)
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing}
        if all(sizes.get(_part(i)) == tokens * TOKEN.itemsize for i, tokens in enumerate(index["parts"])):
            return index
    return {"parts": [], "pieces": 0, "complete": False}


def _tokenize_group(tokenizer: Tokenizer, group: _Group) -> Json:
    index, files = _read_index(group), group.files
    part, count = bytearray(), index["pieces"]

    def commit(complete: bool) -> None:
        nonlocal files
        files = confirm(files)  # or other text would be stored under these files' key
        if part:
            write_whole(group.folder / _part(len(index["parts"])), bytes(part))
            index["parts"].append(len(part) // TOKEN.itemsize)
            part.clear()
        index.update(pieces=count, complete=complete)
        write_json(group.folder / "index.json", index)

    with closing(encode(_documents(group), tokenizer, skip=count)) as encoded:
        for tokens in encoded:
            part += tokens.data
            count += 1
            if len(part) >= PART_TOKENS * TOKEN.itemsize:
                commit(complete=False)
    commit(complete=True)
    return index


def _documents(group: _Group) -> Iterator[str]:
    for file in group.files:
        path = locate(file["path"])
        if file["size"] < GROUP_BYTES:
            yield from read_documents(path, group.text_field)
        else:  # the main bar would stand still for minutes
            with progress(path.name, file["size"], "bytes") as bar:
                yield from read_documents(path, group.text_field, bar)
