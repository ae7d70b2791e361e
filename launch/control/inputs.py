"""Gets a job's local models and texts to its hosts, by uploading them once to `OUT/.graft/inputs/`.

A copy's location comes from its source's path, so the same command always arrives at the same settings.
"""

import glob
import os
import posixpath
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from upath import UPath

from graft.core.config import list_refs
from graft.core.corpus_files import list_corpus
from graft.core.errors import InputError
from graft.core.fingerprint import Change, FileFingerprint, Fingerprint, fingerprint_file
from graft.core.output import PRIVATE
from graft.core.privacy import allowed_mode, restrict
from graft.core.progress import Bar, progress
from graft.core.records import RecordFormat
from graft.core.storage import (
    Json,
    is_local,
    list_names,
    locate,
    read_json,
    refuse_linked_folders,
    translate_storage_errors,
)
from graft.launch.control.job import Job
from graft.launch.control.job_state import short_hash
from graft.models.lookup import MERGE_SUFFIXES
from graft.models.lora_checkpoint import read_base_record
from graft.pipeline.commands import MergeCommand
from graft.weights.hub.snapshot import is_hub_id

LARGE_FILE_BYTES = 10**8  # the manifest is stored after each such file, so that a broken upload need not repeat it
_MODEL_SETTINGS = ("config", "adapter_config", "generation_config", "preprocessor_config", "processor_config")
_MODEL_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", "index.json", "config.json")

InputKind = Literal["model", "text"]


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
        if is_local(self.copy):
            refuse_linked_folders(self.copy / "file")
            self.copy.mkdir(parents=True, exist_ok=True)
            restrict(self.copy, allowed_mode(map(str, self.files), self.copy.parent))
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
    """Finds what a job reads. What does not exist is left for the job's own checks to report.

    With `is_new`, the job's folder is taken to be empty, and is not read.
    """

    def __init__(self, job: Job, is_new: bool = False) -> None:
        self.job, self.folder, self.is_new = job, inputs_folder(job.path), is_new
        self.local: dict[Path, LocalInput] = {}
        self.local_names: dict[str, InputKind] = {}  # as the settings spell them
        self.used_in_place: list[UPath] = work_folders(job)  # which the hosts must reach, as they are never copied
        self._uses_hub = False
        names = () if is_new else list_names(self.folder)
        self._copy_names = {name.removesuffix(".json") for name in names if name.endswith(".json")}
        self._own_copy_names: set[str] = set()
        self._renamed(keep=())
        self._reuse_copies_of_moved_sources()

    @property
    def uploaded_job(self) -> Job:
        """The job that reads the copies."""
        return self._renamed(keep=())

    @property
    def job_before_upload(self) -> Job:
        """The job that reads the copies which are up to date, and the sources of the others."""
        return self._renamed(keep={each.source for each in self.pending()})

    @property
    def services(self) -> list[str]:
        """The services that the job needs an account for, as `environment.SERVICES` names them."""
        return self.services_until(None)

    @property
    def worker_services(self) -> list[str]:
        """Those of `services` that workers need. An export runs in the driver."""
        found = {place.protocol for place in (self.job.path, *self.used_in_place) if not is_local(place)}
        if self._uses_hub:
            found.add("hf")
        logging = (getattr(config, "logging", None) for config in self.job.command.configs)
        if any(settings and settings.wandb_project for settings in logging):
            found.add("wandb")
        return sorted(found)

    def services_until(self, last: str | None) -> list[str]:
        """Those of `services` that a driver needs if it ends after the stage `last`."""
        return sorted({*self.worker_services, *(["hf"] if self.job.command.uploads_to_hub(last) else [])})

    @property
    def local_paths(self) -> list[str]:
        """One path for each local input, which every host must see if the inputs are not uploaded."""
        return [str(each.source if each.source.exists() else each.files[0]) for each in self.local.values()]

    def pending(self) -> list[LocalInput]:
        """The inputs whose copies are missing or out of date."""
        return [each for each in self.local.values() if self.is_new or not each.is_uploaded()]

    def check_copyable(self) -> None:
        for name, kind in self.local_names.items():
            if kind == "model" and name.endswith(MERGE_SUFFIXES):
                cause = f"{name} is a merge config, and the models that it names would not be copied to the cluster."
                raise InputError(cause, "Write the model with `graft merge`, or make the merge a stage of a recipe.")
        for name in (name for config in self.job.command.configs for name in list_refs(config, "model")):
            base = read_base_record(locate(name)).get("model", "") if name in self.local_names else ""
            if any(map(os.path.isabs, base.split("+"))):
                cause = f"{name} holds only an adapter, and its base would not be copied to the cluster."
                raise InputError(cause, f"Name the base too, as in {base}+{name}.")

    def upload(self) -> None:
        self.check_copyable()
        pending = self.pending()
        for each in self.local.values():
            if each not in pending:
                each.upload()  # which stores only the new dates of touched files
        if pending:
            size = sum(file.stat().st_size for each in pending for file in each.files)
            with progress("copying inputs", size, "bytes") as bar:
                for each in pending:
                    each.upload(bar)

    def _renamed(self, keep: Collection[Path]) -> Job:
        """Returns the job with each local input renamed to its copy, except for the sources in `keep`."""
        command = self.job.command.map_inputs(partial(self._map_model, keep), partial(self._map_text, keep))
        return replace(self.job, command=command)

    def _map_text(self, keep: Collection[Path], pattern: str) -> str:
        """Returns the pattern that matches the copies of these text files."""
        try:
            path = locate(pattern)
        except InputError:
            return pattern
        if not is_local(path):
            self._use_in_place(path)
            return pattern
        source = Path(path.path)
        if source not in self.local:
            with suppress(InputError):
                paths = [file.path for file in list_corpus(pattern)]
                ends = [Path(min(paths)), Path(max(paths))]  # a folder that holds these holds all
                root = next(parent for parent in source.parents if all(end.is_relative_to(parent) for end in ends))
                self.local[source] = LocalInput(source, root, tuple(map(Path, paths)), self._own_copy(source))
        if source in self.local:
            self.local_names[pattern] = "text"
            root, is_literal = self.local[source].root, source.exists()
        else:
            written = Path(pattern)
            literal = next(part for part in (written, *written.parents) if not glob.has_magic(str(part)))
            is_literal = literal == written
            root = source.parent if is_literal else Path(locate(literal).path)
        copy = self._copy_of(source)
        if copy is None or source in keep:
            return pattern
        if is_literal:
            return str(copy / source.name)
        return f"{glob.escape(str(copy))}/{source.relative_to(root).as_posix()}"

    def _map_model(self, keep: Collection[Path], reference: str) -> str:
        """Returns the reference to the copies of a base model and its adapters, which are joined by +."""
        parts = reference.split("+")
        for cut in range(len(parts), 0, -1):  # a path may hold a + too, so the longest that exists wins
            if first := self._map_local_model(keep, "+".join(parts[:cut])):
                break
        else:
            first = parts[0]
            if "://" in first:
                with suppress(InputError):
                    self._use_in_place(locate(first))
            elif is_hub_id(first):
                self._uses_hub = True
        return f"{first}+{self._map_model(keep, '+'.join(parts[cut:]))}" if parts[cut:] else first

    def _map_local_model(self, keep: Collection[Path], name: str) -> str | None:
        if not name:
            return None
        source = Path(os.path.abspath(os.path.expanduser(name.removeprefix("file://"))))
        if source not in self.local and os.path.exists(source):
            files = _model_files(source) if source.is_dir() else _files_beside(source)
            self.local[source] = LocalInput(source, source.parent, files, self._own_copy(source))
        if source in self.local:
            self.local_names[name] = "model"
        copy = self._copy_of(source)
        if copy is None:
            return None
        return name if source in keep else str(copy / source.name)

    def _use_in_place(self, place: UPath) -> None:
        if place not in self.used_in_place:
            self.used_in_place.append(place)

    def _own_copy(self, source: Path) -> UPath:
        self._own_copy_names.add(name := short_hash(str(source)))
        return self.folder / name

    def _copy_of(self, source: Path) -> UPath | None:
        """Returns the folder of a source's copy. A source that is gone has one only if it was uploaded earlier."""
        if source in self.local:
            return self.local[source].copy
        own = self._own_copy(source)
        return own if own.name in self._copy_names else None

    def _reuse_copies_of_moved_sources(self) -> None:
        """Gives a source without a copy one that has its content and belongs to no other source."""
        unused = sorted(self._copy_names - self._own_copy_names)
        for source, each in self.local.items():
            if each.copy.name not in self._copy_names and not source.is_relative_to(self.folder.path):
                candidates = (replace(each, copy=self.folder / name) for name in unused)
                if same := next((candidate for candidate in candidates if candidate.is_uploaded()), None):
                    self.local[source] = same
                    unused.remove(same.copy.name)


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


def _model_files(folder: Path) -> tuple[Path, ...]:
    """Lists the files in a folder that belong to its model, and not a key or a corpus that lies beside them.

    Hidden files never do: .git and .cache hold the weights a second time.
    """
    from graft.models.folder import Model
    from graft.models.writing.side_files import side_files

    paths = (folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    model = Model(str(folder), str(folder), locate(folder))
    if model.is_training_checkpoint or folder.name.startswith("models--"):  # of Orbax, or of the Hub's cache
        return tuple(files.values())
    wanted = {name for name, path in files.items() if name.endswith(_MODEL_FILE_ENDINGS) or path.match("graft_*.json")}
    with suppress(InputError):
        for prefix, part in ({"": model} | model.parts()).items():
            wanted |= {posixpath.join(prefix, name) for name in side_files(part, unchanged=True)}
    return tuple(path for name, path in files.items() if name in wanted)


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
        refuse_linked_folders(to)
        to.parent.mkdir(parents=True, exist_ok=True)
        to.unlink(missing_ok=True)  # in a copied folder it may be a link to the original's file
    with translate_storage_errors(to):
        to.fs.put_file(str(file), to.path)
