"""Carries a job's local models and texts to its hosts, by copying them once to `OUT/.graft/inputs/`.

A copy's place depends only on its source's path, so the same command always arrives at the same settings.
"""

import glob
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash
from upath import UPath

from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.output import PRIVATE
from graft.core.progress import Bar, progress
from graft.core.storage import Json, is_file, is_local, locate, read_json, translate_storage_errors, write_json
from graft.launch.control.job import Job, digest
from graft.pipeline.recipes.places import change_models, change_texts

UNSEEN_MEND = "Keep inputs in a bucket or on a disk that every host has, or set `carry_inputs: true` for the cluster."


@dataclass(frozen=True)
class _Input:
    source: Path  # a file, a folder or a pattern
    root: Path  # the folder whose place the copy takes
    files: tuple[Path, ...]
    copy: UPath

    @property
    def _manifest(self) -> UPath:
        return self.copy.with_suffix(".json")

    def recorded(self) -> Json:
        return read_json(self._manifest)["files"] if is_file(self._manifest) else {}

    def stamps(self) -> dict[str, list[int]]:
        stats = {file.relative_to(self.root).as_posix(): file.stat() for file in self.files}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}

    def is_current(self) -> bool:
        return {name: entry["stamp"] for name, entry in self.recorded().items()} == self.stamps()

    def carry(self, bar: Bar) -> None:
        """A file that was only touched is not sent again, or a job that rests on it would see a change."""
        recorded, stamps, fs = self.recorded(), self.stamps(), self.copy.fs
        for name in recorded.keys() - stamps.keys():
            with translate_storage_errors(self.copy), suppress(FileNotFoundError):
                fs.rm_file((self.copy / name).path)
            del recorded[name]
        for name, stamp in stamps.items():
            if (before := recorded.get(name, {})).get("stamp") != stamp:
                recorded[name] = {"stamp": stamp, "checksum": _checksum(self.root / name)}
                if before.get("checksum") != recorded[name]["checksum"]:
                    _send(self.root / name, self.copy / name)
                    if stamp[0] > 10**8:  # worth not sending again after a break
                        write_json(self._manifest, {"format": 1, "files": recorded})
            bar.advance(stamp[0])
        write_json(self._manifest, {"format": 1, "files": recorded})


class Inputs:
    """Finds what a job reads. What does not exist is left for the job's own checks to report."""

    def __init__(self, job: Job) -> None:
        self.folder = inputs_folder(job.path)
        self.local: dict[Path, _Input] = {}
        self.remote: list[UPath] = []  # the places that hosts use as they are
        self._own_names = {body["merge"].get("name") for body in job.settings.values() if job.command == "merge"}
        self.carried_job = replace(job, settings={name: self._stage(body) for name, body in job.settings.items()})

    @property
    def paths(self) -> list[str]:
        """One that a host must see for each input, if they are not carried."""
        return [str(each.source if each.source.exists() else each.files[0]) for each in self.local.values()]

    def to_carry(self) -> list[_Input]:
        return [each for each in self.local.values() if not each.is_current()]

    def carry(self) -> None:
        if inputs := self.to_carry():
            size = sum(file.stat().st_size for each in inputs for file in each.files)
            with progress("copying inputs", size, "bytes") as bar:
                for each in inputs:
                    each.carry(bar)

    def _stage(self, body: Json) -> Json:
        [(command, settings)] = body.items()
        if isinstance(cache := settings.get("token_cache"), str):
            with suppress(InputError):
                self.remote.append(locate(cache))
        return {command: change_texts(command, change_models(command, settings, self._model), self._text)}

    def _text(self, pattern: str) -> str:
        with suppress(InputError):
            if not is_local(path := locate(pattern)):
                self.remote.append(path)
                return pattern
            files = tuple(Path(file.path) for file in find_files(path))
            source = Path(path.path)
            if files == (source,):
                return str(self._add(source, source.parent, files) / source.name)
            root = next(parent for parent in source.parents if not glob.has_magic(str(parent)))
            return f"{glob.escape(str(self._add(source, root, files)))}/{source.relative_to(root).as_posix()}"
        return pattern

    def _model(self, reference: str) -> str:
        """`reference` may be a base and its adapters, joined by +, and a path may hold a + too."""
        parts = reference.split("+")
        for cut in range(len(parts), 0, -1):
            if first := self._local_model("+".join(parts[:cut])):
                break
        else:
            first = parts[0]
            with suppress(InputError):
                self.remote += [locate(first)] if "://" in first else []
        return f"{first}+{self._model('+'.join(parts[cut:]))}" if parts[cut:] else first

    def _local_model(self, name: str) -> str | None:
        if not name or name in self._own_names or name.startswith("@"):
            return None
        source = Path(os.path.abspath(os.path.expanduser(name.removeprefix("file://"))))
        if source.is_dir():
            files = _visible_files(source)
        elif source.is_file():
            files = _files_beside(source)
        else:
            return None
        return str(self._add(source, source.parent, files) / source.name)

    def _add(self, source: Path, root: Path, files: tuple[Path, ...]) -> UPath:
        copy = self.folder / digest(str(source))
        self.local[source] = _Input(source, root, files, copy)
        return copy


def inputs_folder(out: UPath) -> UPath:
    return out / PRIVATE / "inputs"


def _visible_files(folder: Path) -> tuple[Path, ...]:
    """Not .git or .cache, which hold the weights a second time."""
    return tuple(
        path for name in sorted(glob.glob("**", root_dir=folder, recursive=True)) if (path := folder / name).is_file()
    )


def _files_beside(entry: Path) -> tuple[Path, ...]:
    """A weights file or index, and what belongs to it in a folder that may hold anything."""
    from graft.models.folder import SIDE_FILES

    shards = read_json(locate(entry)).get("weight_map", {}).values() if entry.suffix == ".json" else ()
    names = {entry.name, "config.json", "adapter_config.json", *SIDE_FILES, *shards}
    return tuple(path for path in sorted(entry.parent.iterdir()) if path.name in names and path.is_file())


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _send(file: Path, to: UPath) -> None:
    if is_local(to):
        to.parent.mkdir(parents=True, exist_ok=True)
    with translate_storage_errors(to):
        to.fs.put_file(str(file), to.path)
