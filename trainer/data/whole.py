"""Sources as versions 1 and 2 of the token cache hold them: hashed whole, tokenized whole, and read in file order.

A run that began this way keeps its sequences, and a cache that holds a whole source this way is still used.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from upath import UPath

from graft.core.corpus import composed, read_documents
from graft.core.corpus_files import list_corpus
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Change, FileFingerprint, fingerprint_file
from graft.core.hosts import Hosts
from graft.core.privacy import allowed_mode, restrict
from graft.core.progress import progress
from graft.core.storage import (
    Json,
    is_file,
    is_folder,
    is_local,
    locate,
    read_json,
    refuse_linked_folders,
    translate_storage_errors,
    write_json,
)
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data.encoding import encode
from graft.trainer.data.held_out import HeldOut
from graft.trainer.data.pins import HUB, PUT_BACK, present_paths
from graft.trainer.data.reading import THREADS
from graft.trainer.data.sources import DataSource
from graft.trainer.data.tokens import (
    DOCUMENT_START,
    INDEX,
    PART_TOKENS,
    TOKEN,
    TokenizedSource,
    TokenPart,
    cache_key,
    part_name,
    stored_words,
    tokenizer_key,
    write_part,
)

GROUP_BYTES = 64 << 20
GROUP_FILES = 1000


@dataclass(frozen=True)
class WholePin:
    """A source's files with their fingerprints. The sizes and checksums are part of the cache's keys."""

    source: DataSource
    files: list[Json]

    @staticmethod
    def of(source: DataSource, limit: int | None = None) -> "WholePin":
        paths = [locate(file.path) for file in list_corpus(source.path, "train")[:limit]]
        with ThreadPoolExecutor(THREADS) as pool:
            return WholePin(source, list(map(_record, paths, pool.map(fingerprint_file, paths))))

    def found_again(self, source: DataSource, allow_gone: bool = False) -> "WholePin":
        """Finds the files where the source now points, and checks their content. Added files are ignored."""
        found: list[str] = []
        if not (source.path.startswith(HUB) and self.files[0]["path"].startswith(HUB)):
            with suppress(InputError):  # `_confirm` names the files that are gone
                found = [file.path for file in list_corpus(source.path)]
        paths = present_paths([file["path"] for file in self.files], found)
        files = [file | {"path": path} for file, path in zip(self.files, paths, strict=True)]
        if allow_gone:
            files = [file for file in files if file["path"].startswith(HUB) or is_file(locate(file["path"]))]
        return WholePin(source, _confirm(files))

    def has_content(self, files: Sequence[Json]) -> bool:
        """Whether the source holds the content of these files, which another kind of store may have hashed."""
        return len(self.files) == len(files) and all(
            FileFingerprint(now["size"], now["checksum"], path=now["path"]).compare(
                FileFingerprint(earlier["size"], earlier["checksum"])
            )
            is Change.SAME
            for now, earlier in zip(self.files, files, strict=True)
        )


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
        names = (f"{self.version_1_name if is_old else self.name}/{part_name(i)}" for i in range(len(index["parts"])))
        return [TokenPart(name, self.name, has_checksums=not is_old) for name in names]


def find_whole(source: DataSource, tokenizer: Tokenizer, cache: UPath, held_out: HeldOut) -> WholePin | None:
    """Pins a source if the cache holds all of it, with no document that is to be held out."""
    key = tokenizer_key(tokenizer)
    if source.format != "text" or source.special_tokens or held_out.fraction:
        return None
    if not any(is_folder(cache / version / key) for version in ("v1", "v2")):
        return None
    files = list_corpus(source.path, "train")
    first = next(
        (n for n, size in enumerate(accumulate(file.size for file in files), 1) if size >= GROUP_BYTES), len(files)
    )

    def is_held(pin: WholePin) -> bool:
        groups = _groups(cache, key, pin, compose=True)
        return all(_read_index(group)["complete"] or _version_1_index(group) for group in groups)

    # The first group tells of most sources that they are not there, and spares hashing the rest.
    if not is_held(WholePin.of(source, min(first, GROUP_FILES))) or not is_held(pin := WholePin.of(source)):
        return None
    documents = (text for group in _groups(cache, key, pin, compose=True) for text in _documents(group, compose=True))
    return None if held_out.hashes and any(map(held_out.reason, documents)) else pin


def tokenize_whole(pin: WholePin, tokenizer: Tokenizer, cache: UPath, hosts: Hosts, compose: bool) -> TokenizedSource:
    """Tokenizes whatever the cache lacks. `compose` is that of `read_documents`."""
    groups = list(_groups(cache, tokenizer_key(tokenizer), pin, compose))
    with ThreadPoolExecutor(THREADS) as pool:
        indexes = dict(zip((group.name for group in groups), pool.map(_read_index, groups), strict=True))
    if tasks := list({group.name: group for group in groups if not indexes[group.name]["complete"]}.values()):
        tasks.sort(key=lambda group: -group.size)
        with progress("tokenizing", sum(group.size for group in tasks), "bytes") as bar:
            for number, index in hosts.spread(partial(_tokenize_group, tokenizer), tasks):
                indexes[tasks[number].name] = index
                bar.advance(tasks[number].size)
    for group in groups:  # the corpus may have become private since it was tokenized
        _keep_private(group)
    parts = tuple(part for group in groups for part in group.parts(indexes[group.name]))
    if not parts:
        raise InputError(f"{pin.source.path} holds no text.", "Give a corpus with at least one document.")
    offsets = (0, *accumulate(size for group in groups for size in indexes[group.name]["parts"]))
    return TokenizedSource(pin.source.path, cache, parts, offsets, (0,), (0, offsets[-1]))


def _confirm(files: list[Json]) -> list[Json]:
    """Checks that pinned files are unchanged. Returns them with fresh stamps, to make the next check quick."""
    confirmed = []
    with ThreadPoolExecutor(THREADS) as pool, Problems() as problems:
        for check in [pool.submit(_confirm_file, file) for file in files]:
            with problems.checking():
                confirmed.append(check.result())
    return confirmed


def _confirm_file(file: Json) -> Json:
    path = locate(file["path"])
    if path.protocol == "hf":  # a commit cannot change
        return file
    if not is_file(path):
        raise InputError(f"{path} is gone since this run started.", PUT_BACK)
    earlier = FileFingerprint(file["size"], file["checksum"], file["stamp"])
    now = fingerprint_file(path, earlier)
    if now.compare(earlier) is not Change.SAME:
        raise InputError(f"{path} has changed since this run started.", PUT_BACK)
    return _record(path, now)


def _record(path: UPath, fingerprint: FileFingerprint) -> Json:
    return {"path": str(path), "size": fingerprint.size, "checksum": fingerprint.checksum, "stamp": fingerprint.stamp}


def _groups(cache: UPath, tokenizer: str, pin: WholePin, compose: bool) -> Iterator[_Group]:
    source, group, size = pin.source, [], 0
    for number, file in enumerate(pin.files, start=1):
        group.append(file)
        size += file["size"]
        if size >= GROUP_BYTES or len(group) == GROUP_FILES or number == len(pin.files):
            contents = [(file["path"].rpartition("/")[2], file["size"], file["checksum"]) for file in group]
            selection = [source.min_document_tokens] if source.min_document_tokens else []
            name = f"v2/{tokenizer}/{cache_key(source.text_field, contents, compose, *selection)}"
            version_1_name = f"v1/{tokenizer}/{cache_key(source.text_field, contents)}"
            yield _Group(cache, name, version_1_name, group, source.text_field, compose, source.min_document_tokens)
            group, size = [], 0


def _empty_index() -> Json:
    return {"parts": [], "pieces": 0, "complete": False, "in_version_1": False}


def _read_index(group: _Group, version_1: bool = False) -> Json:
    """Returns what the cache holds of a group. If its index or a part is lost or cut short, that is nothing."""
    path = group.cache / (group.version_1_name if version_1 else group.name) / INDEX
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
        expected = index["parts"] if index["in_version_1"] else map(stored_words, index["parts"])
        if any(words.get(part_name(i)) != size for i, size in enumerate(expected)):
            return _empty_index()
    return index


def _keep_private(group: _Group) -> None:
    """Makes a group no more readable than its text, which its tokens decode to."""
    mask = allowed_mode((file["path"] for file in group.files), group.cache)
    for name in (group.name, group.version_1_name):
        restrict(group.cache / name, mask)


def _version_1_index(group: _Group) -> Json | None:
    """Returns the index of a whole group of version 1, if that has the tokens that are wanted. It composed no text."""
    if group.min_document_tokens or is_file(group.cache / group.name / INDEX):
        return None
    index = _read_index(group, version_1=True)
    if not index["complete"] or (group.compose and any(text != composed(text) for text in _documents(group, False))):
        return None
    return index


def _tokenize_group(tokenizer: Tokenizer, group: _Group) -> Json:
    folder = group.cache / group.name
    if adopted := _version_1_index(group):
        write_json(folder / INDEX, adopted)
        return adopted
    if is_local(folder):
        refuse_linked_folders(folder / INDEX)
        folder.mkdir(parents=True, exist_ok=True)
        _keep_private(group)
    index, files = _read_index(group), group.files
    part, count = bytearray(), index["pieces"]

    def commit(complete: bool) -> None:
        nonlocal files
        files = _confirm(files)  # or other text would be stored under these files' key
        if part:
            name = f"{group.name}/{part_name(len(index['parts']))}"
            write_part(group.cache, name, np.frombuffer(bytes(part), TOKEN))
            index["parts"].append(len(part) // TOKEN.itemsize)
            part.clear()
        index.update(pieces=count, complete=complete)
        write_json(folder / INDEX, index)

    with closing(encode(_documents(group, group.compose), tokenizer, skip=count)) as encoded:
        for tokens, pieces in _long_documents(encoded, group.min_document_tokens):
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


def _long_documents(pieces: Iterable[np.ndarray], min_tokens: int) -> Iterator[tuple[np.ndarray, int]]:
    """Leaves out shorter documents. Yields tokens, each time with the number of pieces read since the last time.

    Pieces may begin in the middle of a document, where an earlier attempt has stopped. That one was long enough.
    """
    held: list[np.ndarray] = []
    missing = count = 0
    for piece in pieces:
        if len(piece) and piece[0] >= DOCUMENT_START:
            held, missing = [], min_tokens
        held.append(piece)
        missing, count = missing - len(piece), count + 1
        if missing <= 0:
            yield np.concatenate(held) if len(held) > 1 else piece, count
            held, count = [], 0
