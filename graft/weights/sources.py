"""Files that are read by byte range, on a disk or in a bucket."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from io import FileIO
from socket import gethostname
from weakref import WeakValueDictionary, finalize

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import is_local, read_into, require_file, translate_storage_errors
from graft.weights.remote.scratch import scratch


@dataclass(frozen=True, eq=False)
class Source(ABC):
    location: str
    size: int
    version: str  # changes when the content does

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return os.path.basename(self.location)

    @abstractmethod
    def read(self, offset: int, out: np.ndarray, within: range | None = None) -> None:
        """Fills `out` with the bytes at `offset`. The other bytes `within` are likely to be wanted soon."""

    def prefetch(self, within: range, share: range) -> None:  # noqa: B027 (a local file needs none)
        """Says that of the bytes `within`, this process will soon read those in `share`."""

    def read_bytes(self, start: int, stop: int) -> bytes:
        data = np.empty(stop - start, np.uint8)
        self.read(start, data)
        return data.tobytes()

    def changed(self) -> InputError:
        return InputError(f"{self} changed while it was being read.", "Wait until it is complete, then start again.")


@dataclass(frozen=True, eq=False)
class LocalFile(Source):
    path: UPath
    machine: str  # where it was opened; another may have a copy of its own, with another time

    def read(self, offset: int, out: np.ndarray, within: range | None = None) -> None:
        # A merge comes here for each tile of each model, so as a rule this is two system calls.
        if _preadv:
            file = _open(self)  # while this name holds it, the cache cannot close it
            if _preadv(file.fileno(), (out,), offset) == out.nbytes:
                file.require_unchanged()
                return
        read_into(self.path, offset, out.view(np.uint8).data)

    def held_open(self) -> "OpenFile | None":
        """Returns the file, which stays open while the caller holds it. Returns None if too many are held."""
        if (file := _held.get(self)) is None and len(_held) < _MAX_HELD:
            file = _held[self] = _open(self)
        return file


class OpenFile:
    """A file that is closed when nothing refers to it any more."""

    def __init__(self, source: LocalFile) -> None:
        file = FileIO(source.location)
        finalize(self, file.close)  # not `__del__`, during which another thread could still take it from `_held`
        status = os.fstat(file.fileno())
        if status.st_size != source.size or (_version(status) != source.version and source.machine == gethostname()):
            raise source.changed()
        self.source, self.fileno, self._opened_mtime_ns = source, file.fileno, status.st_mtime_ns

    def require_unchanged(self) -> None:
        if os.fstat(self.fileno()).st_mtime_ns != self._opened_mtime_ns:  # saved anew in place, as by `cp`
            raise self.source.changed()


_ALLOWED_FILES = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
# One shard each of a hundred models stays open between reads, unless the system allows fewer.
_MAX_CACHED = 128 if _ALLOWED_FILES < 0 else min(128, _ALLOWED_FILES // 2 - 16)
_MAX_HELD = 256 if _ALLOWED_FILES < 0 else _ALLOWED_FILES // 4
_held: WeakValueDictionary[LocalFile, OpenFile] = WeakValueDictionary()
_preadv = getattr(os, "preadv", None)  # Windows has none
_open = lru_cache(_MAX_CACHED)(OpenFile)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class RemoteFile(Source):
    @abstractmethod
    def fetch(self, start: int, stop: int) -> bytes:
        """Fetches a byte range in one request, with retries."""

    def prefetch(self, within: range, share: range) -> None:
        scratch().prefetch(self, within, share)

    def read(self, offset: int, out: np.ndarray, within: range | None = None) -> None:
        if within:
            scratch().read(self, within, offset, out.view(np.uint8).data)
        else:
            scratch().read_exactly(self, offset, out.view(np.uint8).data)


@dataclass(frozen=True, eq=False)
class BucketFile(RemoteFile):
    path: UPath

    def fetch(self, start: int, stop: int) -> bytes:
        # Google serves the very generation. To ask for it afterwards, gcsfs would also list, and drop a connection.
        pinned = {"generation": self.version} if self.path.protocol in ("gs", "gcs") else {}
        try:
            with translate_storage_errors(self.path):
                data = self.path.fs.cat_file(self.path.path, start=start, end=stop, **pinned)
        except FileNotFoundError:
            raise self.changed() from None
        if len(data) != stop - start or (not pinned and open_source(self.path).version != self.version):
            raise self.changed()
        return data


def open_source(path: UPath) -> Source:
    if is_local(path):
        status = os.stat(require_file(path).path)
        if not os.access(path.path, os.R_OK):
            raise InputError(f"{path} may not be read.", "Check its permissions.")
        return LocalFile(path.path, status.st_size, _version(status), path, gethostname())
    with translate_storage_errors(path):
        info = path.fs.info(path.path)
    return BucketFile(str(path), info["size"], str(info.get("generation") or info.get("ETag")), path)
