"""Reads documents from text files. A record of a table or of JSON is one document, and so is a `.txt` file."""

import io
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any

from backports import zstd
from fsspec.compression import compr
from fsspec.utils import infer_compression
from upath import UPath

from graft.core.corpus_files import KINDS_FIX, Split, kind_of, list_corpus
from graft.core.corpus_files import find_files as find_files
from graft.core.corpus_formats import BLOCK_BYTES, FIX_RECORD, READERS, Reader, Record
from graft.core.errors import InputError
from graft.core.progress import Bar
from graft.core.storage import Json, Location, locate, refuse_lfs_pointer, translate_storage_errors

_CHAT_FIELDS = {"messages", "conversations", "instruction", "completion"}


def check_corpus(pattern: Location, text_field: str = "text", split: Split = "held_out") -> None:
    """Checks the files' kinds, and shows by a first document that they hold text."""
    paths = [file.path for file in list_corpus(pattern, split)]
    check_kinds(paths)
    if not any(next(read_documents(locate(path), text_field), None) for path in paths):
        raise InputError(f"{locate(pattern)} holds no text.", "Give a corpus with at least one document.")


def check_kinds(paths: Iterable[str]) -> None:
    for path in paths:
        if kind_of(path)[0] not in READERS:
            raise InputError(f"{path} is not a kind of corpus that graft reads.", KINDS_FIX)


def read_corpus(pattern: Location, text_field: str = "text", split: Split = "held_out") -> Iterator[str]:
    """Streams the documents of every file that a path, glob or folder stands for."""
    for file in list_corpus(pattern, split):
        yield from read_documents(locate(file.path), text_field)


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
        for record in read(file, path, [text_field]):
            if bar and stored.tell() > bar.done + BLOCK_BYTES:
                bar.advance(stored.tell() - bar.done)
            if document := text_of(record, text_field):
                yield composed(document) if compose else document
    if bar:
        bar.advance(bar.total - bar.done)


def text_of(record: Record, text_field: str) -> str:
    """Returns a record's text, or "" if it is null or blank. Of a list of messages it joins the contents."""
    value = field_of(record, text_field)
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        contents = [message.get("content", message.get("value", 0)) for message in value]
        if all(isinstance(content, str | None) for content in contents):
            value = "\n\n".join(filter(None, contents))
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{record.where}: `{text_field}` is {value!r:.40}, not text.", FIX_RECORD)
    require_unicode(value, record.where)
    return "" if value.isspace() else value


def field_of(record: Record, name: str) -> Any:
    """Returns a field's value. Dots lead into nested fields, unless a field has that very name."""
    if isinstance(record.fields, InputError):
        raise record.fields
    value: Any = record.fields or None
    for key in [name] if name in record.fields else name.split("."):
        if value is None:
            break
        if not isinstance(value, dict) or key not in value:
            raise _no_field(record.fields, name, record.where)
        value = value[key]
    if isinstance(value, dict):
        raise _no_field(record.fields, name, record.where)
    return value


def require_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a surrogate pair.", FIX_RECORD) from None


def _no_field(fields: Json, text_field: str, where: str) -> InputError:
    names = []
    for name, value in fields.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
    fix = f"Set text_field to one of: {', '.join(name[:60] for name in names[:30])}." if names else FIX_RECORD
    if _CHAT_FIELDS & fields.keys():
        fix += " To train on conversations, set `format: chat`."
    elif "input_ids" in fields:
        fix += " To train on token ids, set `format: tokens`."
    return InputError(f"{where} has no `{text_field}` that holds text.", fix)


def format_of(path: UPath) -> tuple[Reader, Callable[..., Any]]:
    """Returns the file's reader and its decompressor."""
    check_kinds([str(path)])
    kind, is_compressed = kind_of(str(path))
    return READERS[kind], partial(compr[infer_compression(path.name)], mode="rb") if is_compressed else nullcontext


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
