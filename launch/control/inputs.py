"""Gets a job's local models and texts to its hosts, by uploading them once to `OUT/.graft/inputs/`.

A copy's location depends only on its source's path, so the same command always arrives at the same settings.
"""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from upath import UPath

from graft.core.config import list_refs
from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.fingerprint import Change, FileFingerprint, Fingerprint, fingerprint_file
from graft.core.output import PRIVATE
from graft.core.progress import Bar, progress
from graft.core.records import RecordFormat
from graft.core.storage import Json, is_local, locate, read_json, translate_storage_errors
from graft.launch.control.job import Job
from graft.launch.control.job_state import short_hash
from graft.pipeline.commands import MergeCommand

LARGE_FILE_BYTES = 10**8  # the manifest is stored after each such file, so that a broken upload need not repeat it
_MODEL_SETTINGS = ("config", "adapter_config", "generation_config", "preprocessor_config", "processor_config")


def _manifest_from_version_1(manifest: Json) -> Json:
    """Version 2 holds fingerprints. The checksum is the same, so each file is read once more, and not sent again."""
    files = manifest["files"].items()
    return {"files": {name: {"size": entry["stamp"][0], "checksum": entry["checksum"]} for name, entry in files}}


MANIFEST = RecordFormat("manifest of uploaded inputs", version=2, migrations={1: _manifest_from_version_1})


@dataclass(frozen=True)
class LocalInput:
    """One model or text on this machine, and its copy. A manifest beside the copy says what has been uploaded."""

    source: Path  # a file, a folder or a pattern
    root: Path  # the folder that the copy stands for
    files: tuple[Path, ...]
    copy: UPath
    _fingerprints: dict[str, FileFingerprint] = field(default_factory=dict)  # so that no file is read twice

    @property
    def names(self) -> list[str]:
        return [file.relative_to(self.root).as_posix() for file in self.files]

    def is_uploaded(self) -> bool:
        """Whether the copy has the content of the source."""
        uploaded = self._read_manifest()
        return uploaded.keys() == set(self.names) and all(self._is_same(name, uploaded) for name in self.names)

    def upload(self, bar: Bar | None = None) -> None:
        """Brings the copy up to date. A file that was only touched is not sent, or the job would see a change."""
        earlier, names = self._read_manifest(), set(self.names)
        for name in earlier.keys() - names:
            with translate_storage_errors(self.copy), suppress(FileNotFoundError):
                self.copy.fs.rm_file((self.copy / name).path)
        uploaded = {name: fingerprint for name, fingerprint in earlier.items() if name in names}
        for name in self.names:
            changed = not self._is_same(name, earlier)
            uploaded[name] = self._fingerprint(name, earlier)
            if changed:
                _send(self.root / name, self.copy / name)
                if uploaded[name].size > LARGE_FILE_BYTES:
                    self._write_manifest(uploaded)
            if bar:
                bar.advance(uploaded[name].size)
        if uploaded != earlier:
            self._write_manifest(uploaded)

    def _is_same(self, name: str, uploaded: dict[str, FileFingerprint]) -> bool:
        return name in uploaded and self._fingerprint(name, uploaded).compare(uploaded[name]) is Change.SAME

    def _fingerprint(self, name: str, uploaded: dict[str, FileFingerprint]) -> FileFingerprint:
        if name not in self._fingerprints:
            self._fingerprints[name] = fingerprint_file(locate(self.root / name), uploaded.get(name))
        return self._fingerprints[name]

    def _read_manifest(self) -> dict[str, FileFingerprint]:
        stored = Fingerprint.from_json(MANIFEST.read(self.copy.with_suffix(".json")))
        return dict(stored.files) if stored else {}

    def _write_manifest(self, files: dict[str, FileFingerprint]) -> None:
        MANIFEST.write(self.copy.with_suffix(".json"), Fingerprint(files).to_json())


class Inputs:
    """Finds what a job reads. What does not exist is left for the job's own checks to report."""

    def __init__(self, job: Job) -> None:
        self.folder = inputs_folder(job.path)
        self.local: dict[Path, LocalInput] = {}
        self.used_in_place: list[UPath] = work_folders(job)  # which the hosts must reach, as they are never copied
        self.uploaded_job = replace(job, command=job.command.map_inputs(self._map_model, self._map_text))

    @property
    def local_paths(self) -> list[str]:
        """One path for each local input, which every host must see if the inputs are not uploaded."""
        return [str(each.source if each.source.exists() else each.files[0]) for each in self.local.values()]

    def pending(self) -> list[LocalInput]:
        """The inputs whose copies are missing or out of date."""
        return [each for each in self.local.values() if not each.is_uploaded()]

    def upload(self) -> None:
        pending = self.pending()
        for each in self.local.values():
            if each not in pending:
                each.upload()  # which stores only the new dates of touched files
        if pending:
            size = sum(file.stat().st_size for each in pending for file in each.files)
            with progress("copying inputs", size, "bytes") as bar:
                for each in pending:
                    each.upload(bar)

    def _map_text(self, pattern: str) -> str:
        """Returns the pattern that matches the copies of these text files."""
        try:
            path = locate(pattern)
            if not is_local(path):
                self.used_in_place.append(path)
                return pattern
            files = tuple(Path(file.path) for file in find_files(path))
        except InputError:
            return pattern
        source = Path(path.path)
        if files == (source,):
            return str(self._add(source, source.parent, files) / source.name)
        root = next(parent for parent in source.parents if not glob.has_magic(str(parent)))
        return f"{glob.escape(str(self._add(source, root, files)))}/{source.relative_to(root).as_posix()}"

    def _map_model(self, reference: str) -> str:
        """Returns the reference to the copies of a base model and its adapters, which are joined by +."""
        parts = reference.split("+")
        for cut in range(len(parts), 0, -1):  # a path may hold a + too, so the longest that exists wins
            if first := self._map_local_model("+".join(parts[:cut])):
                break
        else:
            first = parts[0]
            if "://" in first:
                with suppress(InputError):
                    self.used_in_place.append(locate(first))
        return f"{first}+{self._map_model('+'.join(parts[cut:]))}" if parts[cut:] else first

    def _map_local_model(self, name: str) -> str | None:
        source = Path(os.path.abspath(os.path.expanduser(name.removeprefix("file://"))))
        if name and source.is_dir():
            files = _visible_files(source)
        elif source.is_file():
            files = _files_beside(source)
        else:
            return None
        return str(self._add(source, source.parent, files) / source.name)

    def _add(self, source: Path, root: Path, files: tuple[Path, ...]) -> UPath:
        copy = self.folder / short_hash(str(source))
        self.local[source] = LocalInput(source, root, files, copy)
        return copy


def inputs_folder(out: UPath) -> UPath:
    return out / PRIVATE / "inputs"


def work_folders(job: Job) -> list[UPath]:
    """Lists the folders outside OUT that a job's hosts write to, such as a token cache."""
    folders = []
    for reference in (path for config in job.command.configs for path in list_refs(config, "path")):
        with suppress(InputError):
            folders.append(locate(reference))
    if isinstance(job.command, MergeCommand) and len(job.command.merges) > 1:
        from graft.merge.config_files import default_intermediates

        folders.append(locate(job.command.intermediates or default_intermediates(job.out)))
    return folders


def _visible_files(folder: Path) -> tuple[Path, ...]:
    """Lists a folder's files without the hidden ones, since .git and .cache hold the weights a second time."""
    paths = (folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    return tuple(path for path in paths if path.is_file())


def _files_beside(entry: Path) -> tuple[Path, ...]:
    """Lists a weights file or an index, with the files that belong to it in a folder that may hold anything."""
    from graft.models.tokenizer.files import is_tokenizer_file

    folder = entry.parent
    shards = read_json(locate(entry)).get("weight_map", {}).values() if entry.suffix == ".json" else ()
    wanted = {entry.name, *shards, *(f"{name}.json" for name in _MODEL_SETTINGS)}
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    names = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return tuple(path for name, path in names.items() if name in wanted or is_tokenizer_file(name))


def _send(file: Path, to: UPath) -> None:
    if is_local(to):
        to.parent.mkdir(parents=True, exist_ok=True)
    with translate_storage_errors(to):
        to.fs.put_file(str(file), to.path)
