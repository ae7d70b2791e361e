"""The token cache: each source is tokenized once, and read back by range. docs/formats.md gives the format."""

import json
import zlib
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

from graft.core.corpus import composed, read_documents
from graft.core.errors import InputError, JobError
from graft.core.hosts import Hosts
from graft.core.privacy import allowed_mode, restrict
from graft.core.progress import progress
from graft.core.storage import (
    Json,
    is_file,
    is_local,
    locate,
    read_into,
    read_json,
    refuse_linked_folders,
    translate_storage_errors,
    write_json,
    write_whole,
)
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data.encoding import TOKEN, encode, long_documents
from graft.trainer.data.sources import THREADS, DataSource, confirm

FORMAT = 2
GROUP_BYTES = 64 << 20
GROUP_FILES = 1000
PART_TOKENS = 8 << 20
BLOCK_TOKENS = 1023  # each block is followed by its checksum, so that one range read gives tokens and their checksums
_INDEX = "index.json"
_IMPLAUSIBLE_ZEROS = 32  # no text gives so many of token 0 in a row


class DamagedCache(JobError):
    """Tokens are not what was written. Their group is marked, so that it is tokenized again."""


@dataclass(frozen=True)
class TokenPart:
    """One file of tokens. Those of version 1 have no checksums."""

    name: str  # its path in the cache
    group: str  # the path of the folder whose index lists it
    has_checksums: bool = True


@dataclass(frozen=True)
class TokenizedSource:
    """A source's documents, concatenated into one array of tokens."""

    path: str
    weight: float
    folder: UPath
    parts: tuple[TokenPart, ...]
    offsets: tuple[int, ...]  # where each part starts, and then the end

    @property
    def tokens(self) -> int:
        return self.offsets[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns tokens as stored, with their document marks. After the last token comes the first."""
        tokens = np.empty(min(count, self.tokens), TOKEN)
        filled = 0
        while filled < len(tokens):
            at = (start + filled) % self.tokens
            number = bisect_right(self.offsets, at) - 1
            first, end = self.offsets[number : number + 2]
            wanted = range(at - first, min(end, at + len(tokens) - filled) - first)
            tokens[filled : filled + len(wanted)] = self._read_part(self.parts[number], wanted, end - first)
            filled += len(wanted)
        return np.resize(tokens, count)

    def _read_part(self, part: TokenPart, wanted: range, size: int) -> np.ndarray:
        path = self.folder / part.name
        if part.has_checksums:
            first_block, skip = divmod(wanted.start, BLOCK_TOKENS)
            stop = min(size, -(-wanted.stop // BLOCK_TOKENS) * BLOCK_TOKENS)
            words = _read_words(path, first_block * (BLOCK_TOKENS + 1), _stored_words(stop))
            blocks = [words[at : at + BLOCK_TOKENS + 1] for at in range(0, len(words), BLOCK_TOKENS + 1)]
            if all(_checksum(block[:-1], part.name, n) == block[-1] for n, block in enumerate(blocks, first_block)):
                return np.concatenate([block[:-1] for block in blocks])[skip : skip + len(wanted)]
        else:
            words = _read_words(path, wanted.start, wanted.stop)
            if bytes(_IMPLAUSIBLE_ZEROS * TOKEN.itemsize) not in words.tobytes():
                return words
        write_json(self.folder / part.group / _INDEX, _empty_index())
        raise DamagedCache(f"{path} is damaged.", "Run the same command again, which tokenizes that text again.")


@dataclass(frozen=True)
class _Group:
    """Neighbouring files of a source: one host's task, and one folder of the cache."""

    cache: UPath
    name: str  # its folder's path in the cache
    version_1_name: str
    files: list[Json]
    text_field: str
    compose: bool
    min_document_tokens: int

    @property
    def size(self) -> int:
        return sum(file["size"] for file in self.files)

    def parts(self, index: Json) -> list[TokenPart]:
        is_old = index["in_version_1"]
        names = (f"{self.version_1_name if is_old else self.name}/{_part(i)}" for i in range(len(index["parts"])))
        return [TokenPart(name, self.name, has_checksums=not is_old) for name in names]


def tokenize(
    sources: Sequence[DataSource],
    pinned: Sequence[Json],
    tokenizer: Tokenizer,
    cache: UPath,
    hosts: Hosts,
    compose: bool = True,
) -> list[TokenizedSource]:
    """Tokenizes whatever the cache lacks. `compose` is that of `read_documents`."""
    key = _key(tokenizer.backend.to_str(), tokenizer.start, tokenizer.eos, tokenizer.adds_bos)
    plan = [list(_groups(cache, key, source, pin, compose)) for source, pin in zip(sources, pinned, strict=True)]
    groups = {group.name: group for groups in plan for group in groups}
    with ThreadPoolExecutor(THREADS) as pool:
        indexes = dict(zip(groups, pool.map(_read_index, groups.values()), strict=True))
    if tasks := [group for name, group in groups.items() if not indexes[name]["complete"]]:
        tasks.sort(key=lambda group: -group.size)
        with progress("tokenizing", sum(group.size for group in tasks), "bytes") as bar:
            for number, index in hosts.spread(partial(_tokenize_group, tokenizer), tasks):
                indexes[tasks[number].name] = index
                bar.advance(tasks[number].size)
    for group in groups.values():  # the corpus may have become private since it was tokenized
        _keep_private(group)

    def assemble(source: DataSource, groups: list[_Group]) -> TokenizedSource:
        parts = tuple(part for group in groups for part in group.parts(indexes[group.name]))
        if not parts and source.min_document_tokens:
            cause = f"{source.path} has no document of {source.min_document_tokens:,} tokens or more."
            raise InputError(cause, "Lower `min_document_tokens`, or give a corpus with longer documents.")
        if not parts:
            raise InputError(f"{source.path} holds no text.", "Give a corpus with at least one document.")
        sizes = (size for group in groups for size in indexes[group.name]["parts"])
        return TokenizedSource(source.path, source.weight, cache, parts, (0, *accumulate(sizes)))

    return [assemble(source, groups) for source, groups in zip(sources, plan, strict=True)]


def _groups(cache: UPath, tokenizer_key: str, source: DataSource, pin: Json, compose: bool) -> Iterator[_Group]:
    group, size = [], 0
    for number, file in enumerate(pin["files"], start=1):
        group.append(file)
        size += file["size"]
        if size >= GROUP_BYTES or len(group) == GROUP_FILES or number == len(pin["files"]):
            contents = [(file["path"].rpartition("/")[2], file["size"], file["checksum"]) for file in group]
            selection = [source.min_document_tokens] if source.min_document_tokens else []
            name = f"v{FORMAT}/{tokenizer_key}/{_key(source.text_field, contents, compose, *selection)}"
            version_1_name = f"v1/{tokenizer_key}/{_key(source.text_field, contents)}"
            yield _Group(cache, name, version_1_name, group, source.text_field, compose, source.min_document_tokens)
            group, size = [], 0


def _key(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _part(number: int) -> str:
    return f"{number:05}.tokens"


def _stored_words(tokens: int) -> int:
    """Counts tokens together with their checksums."""
    return tokens + -(-tokens // BLOCK_TOKENS)


def _checksum(tokens: np.ndarray, part: str, block: int) -> int:
    """Returns the CRC-32 of a block's place and its tokens, so that a block in the wrong place fails too."""
    return zlib.crc32(tokens.data, zlib.crc32(f"{part} {block}".encode()))


def _with_checksums(tokens: np.ndarray, part: str) -> bytes:
    blocks = (tokens[at : at + BLOCK_TOKENS] for at in range(0, len(tokens), BLOCK_TOKENS))
    return b"".join(block.tobytes() + _checksum(block, part, n).to_bytes(4, "little") for n, block in enumerate(blocks))


def _read_words(path: UPath, start: int, stop: int) -> np.ndarray:
    words = np.empty(stop - start, TOKEN)
    read_into(path, start * TOKEN.itemsize, words.data.cast("B"))
    return words


def _empty_index() -> Json:
    return {"parts": [], "pieces": 0, "complete": False, "in_version_1": False}


def _read_index(group: _Group, version_1: bool = False) -> Json:
    """Returns what the cache holds of a group. If its index or a part is lost or cut short, that is nothing."""
    path = group.cache / (group.version_1_name if version_1 else group.name) / _INDEX
    try:
        index: Json = _empty_index() | {"in_version_1": version_1} | (read_json(path) if is_file(path) else {})
    except InputError:
        return _empty_index()
    if parts := group.parts(index):
        folder = (group.cache / parts[0].name).parent
        try:
            with translate_storage_errors(folder):
                listing = folder.fs.ls(folder.path, detail=True)
        except FileNotFoundError:
            return _empty_index()
        words = {entry["name"].rpartition("/")[2]: entry["size"] / TOKEN.itemsize for entry in listing}
        expected = index["parts"] if index["in_version_1"] else map(_stored_words, index["parts"])
        if any(words.get(_part(i)) != size for i, size in enumerate(expected)):
            return _empty_index()
    return index


def _keep_private(group: _Group) -> None:
    """Makes a group no more readable than its text, which its tokens decode to."""
    mask = allowed_mode((file["path"] for file in group.files), group.cache)
    for name in (group.name, group.version_1_name):
        restrict(group.cache / name, mask)


def _version_1_index(group: _Group) -> Json | None:
    """Returns the index of a whole group of version 1, if that has the tokens that are wanted. It composed no text."""
    if group.min_document_tokens or is_file(group.cache / group.name / _INDEX):
        return None
    index = _read_index(group, version_1=True)
    if not index["complete"] or (group.compose and any(text != composed(text) for text in _documents(group, False))):
        return None
    return index


def _tokenize_group(tokenizer: Tokenizer, group: _Group) -> Json:
    folder = group.cache / group.name
    if adopted := _version_1_index(group):
        write_json(folder / _INDEX, adopted)
        return adopted
    if is_local(folder):
        refuse_linked_folders(folder / _INDEX)
        folder.mkdir(parents=True, exist_ok=True)
        _keep_private(group)
    index, files = _read_index(group), group.files
    part, count = bytearray(), index["pieces"]

    def commit(complete: bool) -> None:
        nonlocal files
        files = confirm(files)  # or other text would be stored under these files' key
        if part:
            name = f"{group.name}/{_part(len(index['parts']))}"
            write_whole(group.cache / name, _with_checksums(np.frombuffer(bytes(part), TOKEN), name))
            index["parts"].append(len(part) // TOKEN.itemsize)
            part.clear()
        index.update(pieces=count, complete=complete)
        write_json(folder / _INDEX, index)

    with closing(encode(_documents(group, group.compose), tokenizer, skip=count)) as encoded:
        for tokens, pieces in long_documents(encoded, group.min_document_tokens):
            part += tokens.data
            count += pieces
            if len(part) >= PART_TOKENS * TOKEN.itemsize:
                commit(complete=False)
    commit(complete=True)
    return index


def _documents(group: _Group, compose: bool) -> Iterator[str]:
    for file in group.files:
        path = locate(file["path"])
        if file["size"] < GROUP_BYTES:
            yield from read_documents(path, group.text_field, compose=compose)
        else:  # the main bar would stand still for minutes
            with progress(path.name, file["size"], "bytes") as bar:
                yield from read_documents(path, group.text_field, bar, compose=compose)
