"""Finds the files that a corpus's path, glob or folder stands for. A million of them are listed in seconds."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from upath import UPath

from graft.core.corpus_formats import READERS
from graft.core.errors import InputError
from graft.core.fingerprint import Fingerprint, combine, fingerprint_files
from graft.core.redaction import redact
from graft.core.storage import (
    PRIVATE,
    Json,
    Location,
    is_folder,
    is_local,
    is_pattern,
    locate,
    match_details,
    require_file,
    translate_storage_errors,
)

COMPRESSED = ("gz", "bz2", "xz", "zst")  # not zip, of which fsspec reads only the first member
KINDS_FIX = "Use .txt, .jsonl, .json, .csv, .tsv, .parquet or .arrow, plain or as .gz, .bz2, .xz or .zst."
FINGERPRINTED_FILES = 64
_STAMP_KEYS = ("crc32c", "blob_id", "ETag", "mtime")
_DESCRIPTIONS = re.compile(
    r"(readme([-_.][a-z]+)?|licen[cs]e|copying|notice|requirements)\.(txt|text|md)|(dataset_infos?|dataset_dict|state)\.json"
    r"|cache-\w+\.arrow",  # of the datasets library
    re.IGNORECASE,
)
# Text in a form that graft cannot read. To pass over it would train on only a part of a folder.
_UNREAD = re.compile(
    rf".*\.(({'|'.join(READERS)})\.(?!lock|sha|md5|idx)\w+|zip|tar|tar\.\w+|tgz|7z|rar|xlsx?|docx?)", re.IGNORECASE
)
_MAX_MARKDOWN_NOTES = 2
_NOT_IN_STEM = re.compile(rf"\.({'|'.join([*READERS, *COMPRESSED])})\b|-of-|[0-9a-f]{{8,}}|[-_./0-9]")
_SPLIT_NAMES = {
    "train": "train training",
    "valid": "valid validation val dev",
    "test": "test testing devtest eval evaluation",
}

Split = Literal["train", "held_out"]
T = TypeVar("T")


class CorpusFile(NamedTuple):
    path: str
    size: int
    stamp: str  # changes whenever the file is written
    access: tuple[int, int] = (0, 0)  # its mode and its group, on a disk


def list_corpus(pattern: Location, split: Split | None = None) -> list[CorpusFile]:
    """Lists the files in a fixed order. Those on the Hub are pinned to a commit.

    A folder stands for the data files in it, at any depth. If their names tell splits apart, `split` chooses one.
    """
    path = locate(pattern)
    if path.protocol == "hf":
        pattern = path = _at_commit(path)
    on_disk = is_local(path)
    if is_pattern(pattern):
        matched = ((name, details) for name, details in match_details(pattern).items() if not _is_folder(details))
        files = [_file(os.path.abspath(name) if on_disk else name, details) for name, details in matched]
        if not files:
            fix = "Check the pattern. Relative paths start at the working directory."
            raise InputError(f"No file matches {path}.", fix)
        return files
    if not is_folder(path):
        return [look_at(str(require_file(path)))]
    found = dict(sorted(_walk(path.path) if on_disk else _find(path)))
    kinds = {name: kind_of(name)[0] for name in found}
    if unread := next((name for name, kind in kinds.items() if kind not in READERS and _UNREAD.fullmatch(name)), None):
        fix = f"{KINDS_FIX} Or name the others by a glob."
        raise InputError(f"{found[unread].path} is not a kind of corpus that graft reads.", fix)
    names = _in_split(_data_files(kinds), split)
    if not names:
        raise InputError(f"{path} holds no data files.", KINDS_FIX)
    return [found[name] for name in names]


def find_files(pattern: Location, split: Split | None = None) -> list[UPath]:
    """Returns the paths of `list_corpus`."""
    return [locate(file.path) for file in list_corpus(pattern, split)]


def look_at(location: str) -> CorpusFile:
    """Describes one file, or raises FileNotFoundError."""
    if "://" not in location:
        return _file(location, os.stat(location))
    path = locate(location)
    with translate_storage_errors(path):
        return _file(location, path.fs.info(path.path))


def kind_of(location: str) -> tuple[str, bool]:
    """Returns a file's extension, without that of its compression, and whether it has one."""
    if location.startswith(("http://", "https://")):
        location = location.partition("?")[0]  # a signature, or `download=true`
    stem, _, kind = location.rpartition("/")[2].lower().rpartition(".")
    return (stem.rpartition(".")[2], True) if kind in COMPRESSED else (kind, False)


def one_of_each_access(files: Sequence[CorpusFile]) -> list[str]:
    """Returns a few paths that are together as private as all the files are."""
    return list(
        {(file.path.rpartition(os.sep)[0], file.access): file.path for file in files if file.access[0]}.values()
    )


def fingerprint_corpus(pattern: Location, earlier: Json | None = None) -> Fingerprint:
    """Fingerprints the files. Of very many it reads only a few, and knows the others by their sizes."""
    files = list_corpus(pattern)
    sampled = fingerprint_files((locate(file.path) for file in spread(files, FINGERPRINTED_FILES)), earlier=earlier)
    if len(files) <= FINGERPRINTED_FILES:
        return sampled
    return Fingerprint({**sampled.files, "sizes": combine(str([file.size for file in files])).files["0"]})


def spread(items: Sequence[T], count: int) -> list[T]:
    """Picks at most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _at_commit(path: UPath) -> UPath:
    from huggingface_hub import HfApi

    try:
        place = path.fs.resolve_path(path.path)
        commit = HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise InputError(
            f"{path} could not be found on the Hub: {str(error).splitlines()[0]}",
            "Write it as hf://datasets/org/name, and check the connection. Gated data needs `hf auth login`.",
        ) from None
    return path.with_segments(f"hf://{place.repo_type}s/{place.repo_id}@{commit}/{place.path_in_repo}")


def _is_folder(details: Json | os.stat_result) -> bool:
    return details["type"] == "directory" if isinstance(details, dict) else stat.S_ISDIR(details.st_mode)


def _file(location: str, details: Json | os.stat_result) -> CorpusFile:
    if isinstance(details, dict):
        stamp = next((str(details[key]) for key in _STAMP_KEYS if details.get(key)), redact(location))
        return CorpusFile(location, details["size"] or 0, stamp)
    stamp = f"{details.st_mtime_ns} {details.st_ctime_ns} {details.st_ino}"
    return CorpusFile(location, details.st_size, stamp, (details.st_mode, details.st_gid))


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, CorpusFile]]:
    """Yields the files by their paths in the folder. It leaves out hidden names, and the outputs of graft's jobs."""
    above = (*above, os.path.realpath(folder))
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name in ("lost+found", "__MACOSX"):
            continue
        if not entry.is_dir():
            try:
                yield prefix + entry.name, _file(entry.path, entry.stat())
            except FileNotFoundError:
                if kind_of(entry.name)[0] in READERS:
                    raise InputError(
                        f"{entry.path} is a link to nothing.", "Download it, or remove the link."
                    ) from None
        elif os.path.realpath(entry.path) not in above and not os.path.isdir(os.path.join(entry.path, PRIVATE)):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above)


def _find(folder: UPath) -> Iterator[tuple[str, CorpusFile]]:
    """Does for a remote folder what `_walk` does."""
    with translate_storage_errors(folder):
        found = folder.fs.find(folder.path, detail=True)
    named = {name[len(folder.path.rstrip("/")) + 1 :]: details for name, details in found.items()}
    outputs = tuple({name.partition(f"/{PRIVATE}/")[0] + "/" for name in named if f"/{PRIVATE}/" in name})
    for name, details in named.items():
        if "/." not in f"/{name}" and not name.startswith(outputs) and details["type"] == "file":
            yield name, _file(f"{str(folder).rstrip('/')}/{name}", details)


def _data_files(kinds: dict[str, str]) -> list[str]:
    """Leaves out the files that describe the data. Markdown does, if it is only a few files beside others."""
    names = [
        name for name, kind in kinds.items() if kind in READERS and not _DESCRIPTIONS.fullmatch(name.rpartition("/")[2])
    ]
    others = [name for name in names if kinds[name] != "md"]
    return others if others and len(names) - len(others) <= _MAX_MARKDOWN_NOTES else names


def _in_split(names: list[str], split: Split | None) -> list[str]:
    """Chooses the files of a split, if some are held out by their names.

    Such a name is only that of a split, or else is that of a training file but for the split and its numbers.
    """
    if not split:
        return names
    splits = {word: name for name, words in _SPLIT_NAMES.items() for word in words.split()}
    word = re.compile(rf"(?<![^-_./])({'|'.join(splits)})(?![^-_./0-9])")
    named = {name: splits[words[-1]] for name in names if (words := word.findall(name.lower()))}
    if len(named) < len(names) / 2:  # among many documents, a few may have such a word as their title
        return names

    def rest(name: str) -> str:
        return _NOT_IN_STEM.sub("", word.sub("", name.lower()))

    stems = {"", *(rest(name) for name, each in named.items() if each == "train")}
    held_out = {name: each for name, each in named.items() if each != "train" and rest(name) in stems}
    if split == "train" or not held_out or len(held_out) == len(names):
        return [name for name in names if name not in held_out] or names
    wanted = "valid" if "valid" in held_out.values() else "test"
    return [name for name, each in held_out.items() if each == wanted]
