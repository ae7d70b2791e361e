"""Tells whether an input has changed, by its content: a copy or a new date is no change, and a same-size edit is one.

Reading a large file whole takes too long for some commands, so they sample it. Samples can miss a small edit. A sampled
file therefore counts as unchanged only while it also keeps its date, and as `UNSURE` if only the date has moved.
"""

import enum
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.core.storage import Json, is_local, translate_storage_errors

SMALL_FILE_BYTES = 8 << 20  # up to this size a file is always read whole
_SAMPLES = 32
_SAMPLE_BYTES = 16 << 10
_BLOCK_BYTES = 4 << 20
_STORE_CHECKSUMS = ("crc32c", "blob_id")  # of gs:// and hf://. S3's ETag depends on how a file was uploaded
_STAMP_KEYS = ("size", "mtime", "created", "ETag")


class Change(enum.IntEnum):
    SAME = 0
    UNSURE = 1  # a large file has a new date, and the same size and samples
    CHANGED = 2


@dataclass(frozen=True)
class FileFingerprint:
    size: int
    checksum: str  # XXH3-128 of the content or of its samples, or the store's own checksum
    stamp: str = ""  # the size and dates, which are cheap to get
    sampled: bool = False

    def compare(self, earlier: "FileFingerprint") -> Change:
        if self.size != earlier.size or (self.sampled == earlier.sampled and self.checksum != earlier.checksum):
            return Change.CHANGED
        if (self.sampled or earlier.sampled) and self.stamp != earlier.stamp:
            return Change.UNSURE
        return Change.SAME


@dataclass(frozen=True)
class Fingerprint:
    """The fingerprints of an input's files, by names that do not depend on where the input is."""

    files: Mapping[str, FileFingerprint]

    def to_json(self) -> Json:
        return {"files": {name: asdict(file) for name, file in self.files.items()}}

    @staticmethod
    def from_json(stored: Any) -> "Fingerprint | None":
        """Returns None for anything else, such as a digest in version 1 of the job record."""
        if not isinstance(stored, dict) or not isinstance(stored.get("files"), dict):
            return None
        return Fingerprint({name: FileFingerprint(**file) for name, file in stored["files"].items()})


def digest(*texts: str) -> str:
    """Returns a short hash of the texts. Stored records hold such hashes, so the formula must not change."""
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]


def fingerprint_file(path: UPath, earlier: FileFingerprint | None = None, *, sample: bool = False) -> FileFingerprint:
    """Fingerprints one file. It is not read if its store has a checksum, or if it still has the stamp of `earlier`."""
    with translate_storage_errors(path):
        info = path.fs.info(path.path)
    size = info["size"]
    stamp = " ".join(str(info[key]) for key in _STAMP_KEYS if key in info)
    if checksum := next((info[key] for key in _STORE_CHECKSUMS if info.get(key)), None):
        return FileFingerprint(size, checksum, stamp)
    if sample and size > SMALL_FILE_BYTES:
        # Not by `created`, which on a disk also moves with `chmod`, a new link or `cp -p`.
        date = str(info.get("ETag") or info.get("mtime"))
        return FileFingerprint(size, _hash_samples(path, size), f"{size} {date}", sampled=True)
    if earlier and earlier.stamp == stamp and not earlier.sampled:
        return earlier
    return FileFingerprint(size, _hash_whole(path), stamp)


def fingerprint_files(paths: Iterable[UPath], *, sample: bool = True) -> Fingerprint:
    """Fingerprints files whose order matters and whose names do not, such as those of a corpus."""
    return Fingerprint({str(index): fingerprint_file(path, sample=sample) for index, path in enumerate(paths)})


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
    return max((file.compare(earlier.files[name]) for name, file in now.files.items()), default=Change.SAME)


def can_keep_work(changes: Mapping[str, Change], folder: UPath, *, finished: bool) -> bool:
    """Tells whether the work in `folder` is still valid, given how each named input has changed since it was done.

    A changed input is refused. If one may have changed, unfinished work must be done again, so that no output mixes two
    versions of an input.
    """
    changed = [name for name, change in changes.items() if change is Change.CHANGED]
    unsure = ", ".join(name for name, change in changes.items() if change is Change.UNSURE)
    if changed:
        raise InputError(
            f"{', '.join(changed)} {'has' if len(changed) == 1 else 'have'} changed since {folder} was started.",
            "Put the earlier files back to keep the finished work. To use the new files, choose another output.",
        )
    if unsure and finished:
        warn(
            f"The files of {unsure} have new dates since {folder} was made, but samples of them are the same, "
            "so that output is kept. If you edited them, choose another output."
        )
    elif unsure:
        note(f"The files of {unsure} have new dates since {folder} was started, so the work starts again.")
    return finished or not unsure


def _hash_whole(path: UPath) -> str:
    hasher = xxhash.xxh3_128()
    with translate_storage_errors(path), path.fs.open(path.path, "rb", cache_type="none") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def _hash_samples(path: UPath, size: int) -> str:
    """Hashes evenly spaced blocks, from the first to the last. A remote file gives only those two."""
    count = _SAMPLES if is_local(path) else 2
    hasher = xxhash.xxh3_128()
    with translate_storage_errors(path), path.fs.open(path.path, "rb", cache_type="none") as file:
        for index in range(count):
            file.seek(index * (size - _SAMPLE_BYTES) // (count - 1))
            hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()
