"""A file read from start to end, on a disk or far away, with its failures explained."""

import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from backports import zstd
from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import refuse_lfs_pointer, translate_storage_errors

BLOCK_BYTES = 4 << 20


@contextmanager
def open_stream(path: UPath, block_bytes: int = BLOCK_BYTES) -> Iterator[IO[bytes]]:
    """A decompressor that fails inside the block is put down to the file, and a failed request to the connection."""
    try:
        with translate_storage_errors(path):
            # gcsfs's default cache ignores the block size, and reads up to 128 MiB ahead.
            file = path.fs.open(path.path, "rb", block_size=block_bytes, cache_type="readahead")
        with file, io.BufferedReader(_Reached(file, path), min(block_bytes, 1 << 16)) as stream:
            refuse_lfs_pointer(path, stream.peek())
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}.", "Check it, or download it again.") from None


class _Reached(io.RawIOBase):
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
