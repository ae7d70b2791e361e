"""A run's text sources, and the record of which files they were when it started."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash
from pydantic import PositiveFloat
from upath import UPath

from graft.core.config import Config
from graft.core.corpus import find_files
from graft.core.errors import InputError, Problems
from graft.core.progress import progress
from graft.core.storage import Json, is_file, locate, translate_storage_errors
from graft.core.streams import BLOCK_BYTES, open_stream

THREADS = 16
_STORE_CHECKSUMS = ("crc32c", "blob_id")  # of gs:// and hf://. S3's ETag depends on how a file was uploaded
_STAMPS = ("mtime", "created", "ETag")


class Source(Config):
    path: str  # a file or a glob
    weight: PositiveFloat = 1.0  # a share of the tokens
    text_field: str = "text"


def pin_sources(sources: Sequence[Source]) -> list[Json]:
    """For each source, its files and what they hold."""
    found = []
    with Problems() as problems:
        for source in sources:
            with problems.checking():
                found.append(find_files(source.path))
    with ThreadPoolExecutor(THREADS) as pool, progress("checksums", sum(map(len, found)), "files") as bar:
        pinned: list[Json] = []
        for files in found:
            pinned.append({"files": []})
            for file in pool.map(_identify, files):
                pinned[-1]["files"].append(file)
                bar.advance()
    return pinned


def check_unchanged(pinned: Sequence[Json]) -> None:
    confirm([file for source in pinned for file in source["files"]])


def confirm(files: list[Json]) -> list[Json]:
    """Shows that pinned files hold what they held. Returns them with fresh stamps, to make the next check quick."""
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
    mend = "Put the original back to resume, or start afresh in another folder."
    if not is_file(path):
        raise InputError(f"{path} is gone since this run started.", mend)
    now = _identify(path, file)
    if (now["size"], now["checksum"]) != (file["size"], file["checksum"]):
        raise InputError(f"{path} has changed since this run started.", mend)
    return now


def _identify(path: UPath, earlier: Json | None = None) -> Json:
    with translate_storage_errors(path):
        info = path.fs.info(path.path)
    stamp = " ".join(str(info[key]) for key in ("size", *_STAMPS) if key in info)
    checksum = next((info[key] for key in _STORE_CHECKSUMS if info.get(key)), None)
    if not checksum:
        checksum = earlier["checksum"] if earlier and earlier["stamp"] == stamp else _hash(path)
    return {"path": str(path), "size": info["size"], "checksum": checksum, "stamp": stamp}


def _hash(path: UPath) -> str:
    digest = xxhash.xxh3_128()
    with open_stream(path) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
