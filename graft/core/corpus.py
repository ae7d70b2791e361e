"""Reads documents from text files. A record of a table or of JSON is one document, and so is a `.txt` file."""

import io
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any

from backports import zstd
from fsspec.compression import compr
from fsspec.utils import infer_compression
from upath import UPath

from graft.core.corpus_formats import BLOCK_BYTES, READERS, Reader
from graft.core.errors import InputError
from graft.core.progress import Bar
from graft.core.storage import (
    Location,
    is_folder,
    is_pattern,
    locate,
    matches,
    refuse_lfs_pointer,
    require_file,
    translate_storage_errors,
)

_COMPRESSED = ("gz", "bz2", "xz", "zst")  # not zip, of which fsspec reads only the first member


def find_files(pattern: Location) -> list[UPath]:
    """Lists the files that a path or glob names, in a fixed order. Those on the Hub are pinned to a commit."""
    path = locate(pattern)
    if path.protocol == "hf":
        pattern = path = _at_commit(path)
    if not is_pattern(pattern):
        if is_folder(path):
            raise InputError(f"{path} is a folder, not a file.", f'Name its files, as in "{path}/*.jsonl".')
        return [require_file(path)]
    files = [locate(name) for name, folder in matches(pattern).items() if not folder]
    if not files:
        raise InputError(
            f"No file matches {path}.", "Check the pattern. Relative paths start at the working directory."
        )
    return files


def _at_commit(path: UPath) -> UPath:
    from huggingface_hub import HfApi

    try:
        place = path.fs.resolve_path(path.path)
        commit = HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise InputError(
            f"{path} could not be found on the Hub: {str(error).splitlines()[0]}",
            "Write it as hf://datasets/org/name/file, and check the connection. Gated data needs `hf auth login`.",
        ) from None
    return path.with_segments(f"hf://{place.repo_type}s/{place.repo_id}@{commit}/{place.path_in_repo}")


def check_corpus(pattern: Location, text_field: str = "text") -> list[UPath]:
    """Finds the files, checks their kinds, and shows by a first document that they hold text."""
    files = find_files(pattern)
    for file in files:
        format_of(file)
    if not any(next(read_documents(file, text_field), None) for file in files):
        raise InputError(f"{locate(pattern)} holds no text.", "Give a corpus with at least one document.")
    return files


def read_corpus(pattern: Location, text_field: str = "text") -> Iterator[str]:
    """Streams the documents of every file that a path or glob names."""
    for file in find_files(pattern):
        yield from read_documents(file, text_field)


def composed(text: str) -> str:
    """Returns the text in Unicode's composed form (NFC), as people type it. macOS and PDF tools may decompose it."""
    return unicodedata.normalize("NFC", text)


def read_documents(
    path: UPath, text_field: str = "text", bar: Bar | None = None, *, compose: bool = True
) -> Iterator[str]:
    """Streams a file's documents, leaving out blank and null ones. `bar` follows the stored bytes read.

    `compose=False` is for a run that started with the text as it is stored, and must keep its token ids.
    """
    read, decompress = format_of(path)
    with open_stream(path) as stored, decompress(stored) as file:
        for document in read(file, path, text_field):
            if bar and stored.tell() > bar.done + BLOCK_BYTES:
                bar.advance(stored.tell() - bar.done)
            if document and not document.isspace():
                yield composed(document) if compose else document
    if bar:
        bar.advance(bar.total - bar.done)


def format_of(path: UPath) -> tuple[Reader, Callable[..., Any]]:
    """Returns the file's reader and its decompressor."""
    stem, _, kind = path.name.lower().rpartition(".")
    decompress: Callable[..., Any] = nullcontext
    if kind in _COMPRESSED:
        decompress = partial(compr[infer_compression(path.name)], mode="rb")
        kind = stem.rpartition(".")[2]
    if kind not in READERS:
        raise InputError(
            f"{path} is not a kind of corpus that graft reads.",
            "Use .txt, .jsonl, .json, .csv, .tsv, .parquet or .arrow, plain or as .gz, .bz2, .xz or .zst.",
        )
    return READERS[kind], decompress


@contextmanager
def open_stream(path: UPath, block_bytes: int = BLOCK_BYTES) -> Iterator[IO[bytes]]:
    """Opens a file's stored bytes. A decompression error in the block blames the file, not the connection."""
    try:
        with translate_storage_errors(path):
            # gcsfs's default cache ignores the block size, and reads up to 128 MiB ahead.
            file = path.fs.open(path.path, "rb", block_size=block_bytes, cache_type="readahead")
        with file, io.BufferedReader(_TranslatingFile(file, path), min(block_bytes, 1 << 16)) as stream:
            refuse_lfs_pointer(path, stream.peek())
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}.", "Check it, or download it again.") from None


class _TranslatingFile(io.RawIOBase):
    """Translates storage errors as they happen, below any decompressor, whose errors are OSErrors too."""

    def __init__(self, file: Any, path: UPath) -> None:
        self.file, self.path = file, path

    def readinto(self, buffer: Any) -> int:
        with translate_storage_errors(self.path):
            return self.file.readinto(buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
