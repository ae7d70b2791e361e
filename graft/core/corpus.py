"""Reads documents from text files. A JSONL or Parquet record is one document, and so is a `.txt` file."""

import io
import json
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

BLOCK_BYTES = 4 << 20
MAX_DOCUMENT_CHARACTERS = 100_000_000
_TOO_LONG = "is over the limit of 100 million characters for one document"
_FIX_RECORD = "Correct or remove that record."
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
    """Streams a file's documents, leaving out blank ones. `bar` follows the stored bytes read.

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


def format_of(path: UPath) -> tuple[Callable[[IO[bytes], Location, str], Iterator[str]], Callable[..., Any]]:
    """Returns the file's reader and its decompressor. A reader takes a stream, a name and the text field."""
    stem, _, kind = path.name.lower().rpartition(".")
    decompress: Callable[..., Any] = nullcontext
    if kind in _COMPRESSED:
        decompress = partial(compr[infer_compression(path.name)], mode="rb")
        kind = stem.rpartition(".")[2]
    if kind not in _READERS:
        raise InputError(
            f"{path} is not a kind of corpus that graft reads.",
            "Use .txt, .jsonl or .parquet, plain or as .gz, .bz2, .xz or .zst.",
        )
    return _READERS[kind], decompress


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


def _decoded(file: IO[bytes]) -> IO[str]:
    """Decodes UTF-8. Bad bytes become surrogates, so that `_check_utf8` can name their line."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _check_utf8(text: str, path: Location, first_line: int) -> None:
    bad = text.find("\0")  # UTF-16 without a byte order mark is full of them
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise InputError(f"{path}, line {line} is not UTF-8 text.", "Save it again as UTF-8.")


def read_plain_text(file: IO[bytes], path: Location, text_field: str) -> Iterator[str]:
    with _decoded(file) as decoded:
        text = decoded.read(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(f"{path} {_TOO_LONG}.", "Split it, or convert it to JSONL with a document on each line.")
        _check_utf8(text, path, 1)
        yield text


def _read_jsonl(file: IO[bytes], path: Location, text_field: str) -> Iterator[str]:
    fix, name = f'Write one object on each line, such as {{"{text_field}": "..."}}.', str(path)
    with _decoded(file) as decoded:
        for number, line in enumerate(iter(lambda: decoded.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), start=1):
            where = f"{name}, line {number}"
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{where} {_TOO_LONG}.", fix)
            if line.isspace():
                continue
            _check_utf8(line, path, number)
            if line.startswith("["):
                raise InputError(f"{where} starts a JSON array, not an object.", fix)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} (column {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else error
                raise InputError(f"{where} is not JSON: {cause}.", fix) from None
            if not isinstance(record, dict):
                raise InputError(f"{where} is not a JSON object.", fix)
            yield _field(record, text_field, where)


def read_parquet(
    file: IO[bytes], path: Location, text_field: str, choose: Callable[[range], list[int]] = list
) -> Iterator[str]:
    """Yields the text of each record in the row groups that `choose` picks."""
    from pyarrow import ArrowException, parquet

    name, number = str(path), 0
    try:
        table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)  # not a whole row group at once
        if text_field not in table.schema_arrow.names:
            _field(dict.fromkeys(table.schema_arrow.names), text_field, name)
        groups = choose(range(table.num_row_groups))
        for batch in table.iter_batches(batch_size=256, row_groups=groups, columns=[text_field], use_threads=False):
            for value in batch.column(0):
                number += 1
                yield _field({text_field: value.as_py()}, text_field, f"{name}, record {number}")
    except UnicodeDecodeError:
        raise InputError(f"{path}, record {number} is not UTF-8 text.", _FIX_RECORD) from None
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}", "Download it again.") from None


def _field(record: dict[str, Any], text_field: str, where: str) -> str:
    if text_field not in record:
        fix = f"Set text_field to one of: {', '.join(record)}." if record else _FIX_RECORD
        raise InputError(f"{where} has no `{text_field}`.", fix)
    text = record[text_field]
    if not isinstance(text, str):
        raise InputError(f"{where}: `{text_field}` is {text!r:.40}, not text.", _FIX_RECORD)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a surrogate pair.", _FIX_RECORD) from None
    return text


_READERS: dict[str, Callable[[IO[bytes], Location, str], Iterator[str]]] = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], _read_jsonl),
    **dict.fromkeys(["txt", "text", "md"], read_plain_text),
    "parquet": read_parquet,
}
