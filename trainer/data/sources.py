"""A run's text sources, and the record of which files they were when it started."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os.path import basename
from typing import Annotated

from pydantic import Field
from upath import UPath

from graft.core.config import Config, TextRef
from graft.core.corpus import find_files
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Change, FileFingerprint, fingerprint_file
from graft.core.progress import progress
from graft.core.redaction import redact
from graft.core.storage import Json, is_file, locate

THREADS = 16
_HUB = "hf://"

SourceContent = Sequence[tuple[int, str]]  # the size and the checksum of each file, in order


class DataSource(Config):
    path: TextRef  # a file or a glob
    weight: Annotated[float, Field(ge=1e-12, le=1e15)] = 1.0  # a share of the tokens
    text_field: str = "text"
    min_document_tokens: Annotated[int, Field(ge=0, le=10**8)] = 0  # shorter documents are left out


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


def find_again(sources: Sequence[DataSource], pinned: Sequence[Json], allow_gone: bool = False) -> list[Json]:
    """Finds pinned files where the sources now point, and checks their content. Files that were added are ignored."""
    confirmed = []
    with Problems() as problems:
        for source, pin in zip(sources, pinned, strict=True):
            files = _with_present_paths(source, pin["files"])
            if allow_gone:
                files = [file for file in files if file["path"].startswith(_HUB) or is_file(locate(file["path"]))]
            with problems.checking():
                confirmed.append({"files": confirm(files)})
    return confirmed


def content_of(pin: Json) -> SourceContent:
    return [(file["size"], file["checksum"]) for file in pin["files"]]


def has_content(pin: Json, content: SourceContent) -> bool:
    """Whether a pinned source holds this content, which another kind of store may have hashed."""
    return len(pin["files"]) == len(content) and all(
        FileFingerprint(file["size"], file["checksum"], path=file["path"]).compare(FileFingerprint(*earlier))
        is Change.SAME
        for file, earlier in zip(pin["files"], content, strict=True)
    )


def _with_present_paths(source: DataSource, files: list[Json]) -> list[Json]:
    """Pairs pinned files with those that the source names now: by path, or else by position, or else by name."""
    if source.path.startswith(_HUB) and files[0]["path"].startswith(_HUB):  # it stays at the pinned commit
        return files
    found: list[str] = []
    with suppress(InputError):  # `confirm` names the files that are gone
        found = [str(path) for path in find_files(source.path)]
    by_path = {redact(path): path for path in found}
    if any(redact(file["path"]) in by_path for file in files):
        return [file | {"path": by_path.get(redact(file["path"]), file["path"])} for file in files]
    if len(found) == len(files):
        return [file | {"path": path} for file, path in zip(files, found, strict=True)]
    by_name = defaultdict(list)
    for path in reversed(found):
        by_name[basename(path)].append(path)
    return [file | {"path": (by_name[basename(file["path"])] or [file["path"]]).pop()} for file in files]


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
