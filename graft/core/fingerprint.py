"""Tells whether an input has changed, by its content: a copy is no change, and an edit of the same size is one.

Reading a large file whole takes too long for some commands, so they sample it. Samples can miss a small edit, so the
date of a sampled file counts too:
- With the same date, it is the same file.
- With a new date in the same place, it was written again. That cannot be told from an edit, so it is refused.
- With a new date in another place, it is a copy. If the original is still on this machine, the two are compared whole.
"""

import base64
import filecmp
import hashlib
import os
import shlex
import socket
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from io import FileIO
from typing import Any, ClassVar

import xxhash
from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.redaction import redact
from graft.core.storage import Json, is_local, locate, translate_storage_errors

SMALL_FILE_BYTES = 8 << 20  # up to this size a file is always read whole
_EVEN_SAMPLES = 32
_SAMPLE_BYTES = 16 << 10
_EDGE_BYTES = 2 << 10
_MAX_EDGES = 512
_BLOCK_BYTES = 4 << 20
_STORE_CHECKSUMS = ("crc32c", "blob_id")  # of gs:// and hf://. S3's ETag depends on how a file was uploaded
_STAMP_KEYS = ("size", "mtime", "created", "ETag")
_STORED_KEYS = ("size", "checksum", "stamp", "path", "host", "inode")
_METHODS_BY_LENGTH = {32: "whole", 8: "crc32c"}


@dataclass(frozen=True)
class Change:
    """The result of a comparison: `SAME`, `CHANGED`, or files that have the same samples but were written again."""

    SAME: ClassVar["Change"]
    CHANGED: ClassVar["Change"]

    differs: bool = False
    touch_commands: tuple[str, ...] = ()  # each gives one such file its earlier date


Change.SAME, Change.CHANGED = Change(), Change(differs=True)


@dataclass(frozen=True)
class FileFingerprint:
    size: int
    checksum: str  # XXH3-128 of the content, the same of its samples after a prefix, or the store's own checksum
    stamp: str = ""  # the size and dates, which are cheap to get. For a sampled file, only its date or ETag
    path: str = field(default="", compare=False)
    host: str = field(default="", compare=False)  # only of a sampled file on a disk, as is `inode`
    inode: int = field(default=0, compare=False)
    tensors: Sequence[range] = field(default=(), compare=False, repr=False)  # where they lie in the file. Not stored

    @property
    def method(self) -> str:
        """How the checksum was made: whole, samples, ends, crc32c, or by another store."""
        prefix, colon, _ = self.checksum.partition(":")
        return prefix if colon else _METHODS_BY_LENGTH.get(len(self.checksum), "store")

    @property
    def sampled(self) -> bool:
        return self.method in ("samples", "ends")

    def compare(self, earlier: "FileFingerprint") -> Change:
        """Compares this file with an earlier one. It is read again if that was hashed in another way."""
        if self.size != earlier.size or self._checksum_by(earlier.method) != earlier.checksum:
            return Change.CHANGED
        if not earlier.sampled or self.stamp == earlier.stamp:
            return Change.SAME
        if not self.host or not earlier.host:  # in a bucket, the same bytes uploaded again keep their ETag
            return Change.CHANGED if self.path == earlier.path else Change.SAME
        # Any two of these tell the same place: hosts may share a disk, and a folder may be renamed.
        if [self.host == earlier.host, self.path == earlier.path, self.inode == earlier.inode].count(True) >= 2:
            return Change(touch_commands=(_touch_command(self.path, int(earlier.stamp)),))
        with suppress(OSError):
            if str(os.stat(earlier.path).st_mtime_ns) == earlier.stamp:
                return Change.SAME if filecmp.cmp(earlier.path, self.path, shallow=False) else Change.CHANGED
        return Change.SAME

    def _checksum_by(self, method: str) -> str | None:
        if method == self.method:
            return self.checksum
        return _rehash(self, self.path, method) if self.path else None


@dataclass(frozen=True)
class Fingerprint:
    """The fingerprints of an input's files, by names that do not depend on where the input is."""

    files: Mapping[str, FileFingerprint]

    @property
    def content(self) -> str:
        """A digest without dates or places. It is equal on all hosts that have a copy of the input."""
        return digest(*(f"{name} {file.size} {file.checksum}" for name, file in sorted(self.files.items())))

    def to_json(self) -> Json:
        def stored(file: FileFingerprint) -> Json:
            return {key: getattr(file, key) for key in _STORED_KEYS} | {"path": redact(file.path)}

        return {"files": {name: stored(file) for name, file in self.files.items()}}

    @staticmethod
    def from_json(stored: Any) -> "Fingerprint | None":
        """Returns None for anything else, such as a digest in version 1 of the job record."""
        if not isinstance(stored, dict) or not isinstance(stored.get("files"), dict):
            return None
        return Fingerprint({name: FileFingerprint(**file) for name, file in stored["files"].items()})


def digest(*texts: str) -> str:
    """Returns a short hash of the texts. Stored records hold such hashes, so the formula must not change."""
    return hashlib.sha256("\n".join(texts).encode(errors="surrogateescape")).hexdigest()[:32]


def fingerprint_file(
    path: UPath, earlier: FileFingerprint | None = None, *, sample: bool = False, tensors: Sequence[range] = ()
) -> FileFingerprint:
    """Fingerprints one file. It is not read if its store has a checksum, or if it still has the stamp of `earlier`.

    With `sample`, a large file is only sampled. The samples then include the edges of `tensors`, which are byte ranges.
    """
    tensors = tensors if isinstance(tensors, Hashable) else tuple(tensors)
    with translate_storage_errors(path):
        info = path.fs.info(path.path)
    size = info["size"]
    stamp = " ".join(str(info[key]) for key in _STAMP_KEYS if key in info)
    if checksum := next((info[key] for key in _STORE_CHECKSUMS if info.get(key)), None):
        return FileFingerprint(size, checksum, stamp, str(path), tensors=tensors)
    if sample and size and size > SMALL_FILE_BYTES:
        return _fingerprint_samples(path, info, tensors)
    if earlier and earlier.stamp == stamp and earlier.method == "whole":
        return FileFingerprint(size, earlier.checksum, stamp, str(path), tensors=tensors)
    return FileFingerprint(size, _hash_whole(path), stamp, str(path), tensors=tensors)


def fingerprint_files(paths: Iterable[UPath], *, sample: bool = True, earlier: Any = None) -> Fingerprint:
    """Fingerprints files whose order matters and whose names do not, such as those of a corpus.

    `earlier` is a stored fingerprint, which spares the reading of files that still have their dates.
    """
    stored = Fingerprint.from_json(earlier)
    known = {file.path: file for file in stored.files.values()} if stored else {}
    with ThreadPoolExecutor(16) as pool:
        files = pool.map(lambda path: fingerprint_file(path, known.get(str(path)), sample=sample), paths)
        return Fingerprint({str(index): file for index, file in enumerate(files)})


def fingerprint_value(value: str) -> FileFingerprint:
    """Fingerprints a text that stands for content, such as a Hub commit or the digest of a plan."""
    return FileFingerprint(0, digest(value))


def combine(*parts: Fingerprint | str) -> Fingerprint:
    """Joins several inputs, and texts that stand for content, into one fingerprint."""
    files = {}
    for index, part in enumerate(parts):
        if isinstance(part, str):
            files[str(index)] = fingerprint_value(part)
        else:
            files |= {f"{index}/{name}": file for name, file in part.files.items()}
    return Fingerprint(files)


def compare(stored: Any, now: Fingerprint, version_1: Callable[[], Any] | None = None) -> Change:
    """Compares a stored fingerprint with the present one.

    Version 1 of the job record holds each command's own digest instead, which `version_1` computes anew.
    """
    earlier = Fingerprint.from_json(stored)
    if earlier is None:
        return Change.SAME if version_1 and version_1() == stored else Change.CHANGED
    if earlier.files.keys() != now.files.keys():
        return Change.CHANGED
    touch_commands: list[str] = []
    for name, file in now.files.items():
        change = file.compare(earlier.files[name])
        if change.differs:
            return change
        touch_commands += change.touch_commands
    return Change(touch_commands=tuple(touch_commands)) if touch_commands else Change.SAME


def require_unchanged(changes: Mapping[str, Change], folder: UPath) -> None:
    """Refuses to keep the work in `folder`, finished or not, unless each named input is what it was."""
    changed = [name for name, change in changes.items() if change.differs]
    with Problems() as problems:
        if changed:
            problems.add(
                f"{', '.join(changed)} {'has' if len(changed) == 1 else 'have'} changed since {folder} was started.",
                "Put the earlier files back to keep the finished work. To use the new files, choose another output.",
            )
        for name, change in changes.items():
            if change.touch_commands:
                raise InputError(
                    f"{name} may have changed since {folder} was started: it has large files with new dates.",
                    "If you edited them, choose another output. If they were only touched or downloaded again, restore "
                    "their dates to keep the work:" + "".join(f"\n    {line}" for line in change.touch_commands),
                )


def _touch_command(path: str, nanoseconds: int) -> str:
    """Returns the command that sets a file's date, in the form that both GNU and BSD `touch` read."""
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"touch -d {time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z {shlex.quote(path)}"


def _fingerprint_samples(path: UPath, info: Json, tensors: Sequence[range]) -> FileFingerprint:
    size = info["size"]
    if not is_local(path):  # each sample costs a request
        stamp = str(info.get("ETag") or info.get("mtime"))
        return FileFingerprint(size, _hash_samples(path, "ends", size, ()), stamp, str(path), tensors=tensors)
    status, place = os.stat(path.path), os.path.realpath(path.path)
    is_settled = time.time() - status.st_ctime > 2  # else another write may yet get the same dates
    version = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns if is_settled else time.time_ns())
    checksum = _samples_of_version(place, size, tensors, version)
    return FileFingerprint(size, checksum, str(status.st_mtime_ns), place, socket.gethostname(), status.st_ino, tensors)


@lru_cache(4096)
def _samples_of_version(place: str, size: int, tensors: Sequence[range], version: tuple[int, ...]) -> str:
    """Samples each version of a local file once, however often a job checks it. Seeks are slow on some disks."""
    return _hash_samples(locate(place), "samples", size, tensors)


@lru_cache(4096)  # a job checks its inputs several times
def _rehash(file: FileFingerprint, location: str, method: str) -> str | None:
    """Hashes a file as it was hashed in another place. Returns None if only that place's store can."""
    path = locate(location)
    if method in ("samples", "ends"):
        return _hash_samples(path, method, file.size, file.tensors)
    if method == "crc32c":
        with suppress(ImportError):  # it comes with gcsfs
            import google_crc32c

            checksum = google_crc32c.Checksum()
            for block in _blocks(path):
                checksum.update(block)
            return base64.b64encode(checksum.digest()).decode()
    return _hash_whole(path) if method == "whole" else None


def _blocks(path: UPath) -> Iterator[bytes]:
    with translate_storage_errors(path), path.fs.open(path.path, "rb", cache_type="none") as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def _hash_whole(path: UPath) -> str:
    hasher = xxhash.xxh3_128()
    for block in _blocks(path):
        hasher.update(block)
    return hasher.hexdigest()


def _hash_samples(path: UPath, method: str, size: int, tensors: Sequence[range]) -> str:
    count = _EVEN_SAMPLES if method == "samples" else 2
    starts = [index * (size - _SAMPLE_BYTES) // (count - 1) for index in range(count)]
    samples = [(start, start + _SAMPLE_BYTES) for start in starts]
    if method == "samples":
        samples += [(max(at - _EDGE_BYTES, 0), min(at + _EDGE_BYTES, size)) for at in _telling_offsets(tensors)]
    hasher = xxhash.xxh3_128()
    if is_local(path):
        with open(path.path, "rb", buffering=0) as file:
            for start, stop in samples:
                hasher.update(_read_at(file, start, stop - start))
    else:
        with translate_storage_errors(path), ThreadPoolExecutor(16) as pool:
            for block in pool.map(lambda sample: path.fs.cat_file(path.path, start=sample[0], end=sample[1]), samples):
                hasher.update(block)
    return f"{method}:{hasher.hexdigest()}"


def _read_at(file: FileIO, start: int, size: int) -> bytes:
    if hasattr(os, "pread"):  # threads queue for the GIL after each system call, so one is faster than two
        return os.pread(file.fileno(), size, start)
    file.seek(start)
    return file.read(size)


@lru_cache(256)  # fine-tunes of one base have the same offsets
def _telling_offsets(tensors: Sequence[range]) -> list[int]:
    """Returns the edges of the tensors, since training may change only a few of them.

    The two largest may be embeddings, of which only the last, new ones may have changed, before any padding. So they
    are also sampled at doubling distances from their ends.
    """
    edges = sorted({edge for tensor in tensors for edge in (tensor.start, tensor.stop)})
    offsets = edges[:: 1 + len(edges) // _MAX_EDGES]
    for tensor in sorted(tensors, key=lambda tensor: (len(tensor), tensor.start))[-2:]:
        offsets += [tensor.stop - (1 << power) for power in range(12, len(tensor).bit_length())]
    return offsets
