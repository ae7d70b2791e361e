"""A run's text sources, and the record of which files they were when it started."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import PositiveFloat
from upath import UPath

from graft.core.config import Config, TextRef
from graft.core.corpus import find_files
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Change, FileFingerprint, fingerprint_file
from graft.core.progress import progress
from graft.core.storage import Json, is_file, locate

THREADS = 16


class DataSource(Config):
    path: TextRef  # a file or a glob
    weight: PositiveFloat = 1.0  # a share of the tokens
    text_field: str = "text"


def pin_sources(sources: Sequence[DataSource]) -> list[Json]:
    """Returns, for each source, its files with their fingerprints."""
    found = []
    with Problems() as problems:
        for source in sources:
            with problems.checking():
                found.append(find_files(source.path))
    with ThreadPoolExecutor(THREADS) as pool, progress("checksums", sum(map(len, found)), "files") as bar:
        pinned: list[Json] = []
        for files in found:
            pinned.append({"files": []})
            for path, fingerprint in zip(files, pool.map(fingerprint_file, files), strict=True):
                pinned[-1]["files"].append(_record(path, fingerprint))
                bar.advance()
    return pinned


def check_unchanged(pinned: Sequence[Json]) -> None:
    confirm([file for source in pinned for file in source["files"]])


def confirm(files: list[Json]) -> list[Json]:
    """Checks that pinned files are unchanged. Returns them with fresh stamps, to make the next check quick."""
    confirmed = []
    with ThreadPoolExecutor(THREADS) as pool, Problems() as problems:
        for check in [pool.submit(_confirm, file) for file in files]:
            with problems.checking():
                confirmed.append(check.result())
    return confirmed


def _confirm(file: Json) -> Json:
    path = locate(file["path"])
    if path.protocol == "hf":  # a commit cannot change
        return file
    fix = "Put the original back to resume, or start again in another folder."
    if not is_file(path):
        raise InputError(f"{path} is gone since this run started.", fix)
    earlier = FileFingerprint(file["size"], file["checksum"], file["stamp"])
    now = fingerprint_file(path, earlier)
    if now.compare(earlier) is not Change.SAME:
        raise InputError(f"{path} has changed since this run started.", fix)
    return _record(path, now)


def _record(path: UPath, fingerprint: FileFingerprint) -> Json:
    """Returns a pinned file as the job record stores it. Its size and checksum are part of the token cache's keys."""
    return {"path": str(path), "size": fingerprint.size, "checksum": fingerprint.checksum, "stamp": fingerprint.stamp}
