"""Chooses the files that a stopped job needs in order to go on elsewhere, and copies each whole or not at all."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from graft.core.errors import JobError
from graft.core.output import MOVE_FILE, PRIVATE, read_record
from graft.core.storage import is_local, list_names, refuse_linked_folders, translate_storage_errors

_PARTS = f"{PRIVATE}/parts"
_PARTIAL = ".safetensors.partial"
# These belong to processes that have ended, or to the old folder alone. Compiled programs are made again.
_LEFT_IN_PRIVATE = ("lock", "leases", "controller", "stop", "restart.json", "xla", MOVE_FILE)


@dataclass(frozen=True)
class SourceFile:
    name: str  # its path in the job's folder
    size: int
    stamp: str  # changes whenever the file is written


@dataclass(frozen=True)
class FileCopy:
    """One file of the new folder. Only a shard that is being merged in a bucket has several sources."""

    name: str
    sources: tuple[SourceFile, ...]

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)


def list_files(folder: UPath) -> list[SourceFile]:
    """Lists all files under a folder, hidden ones too. It follows links."""
    if is_local(folder):
        paths = (Path(parent, name) for parent, _, names in os.walk(folder.path, followlinks=True) for name in names)
        stats = ((path.relative_to(folder.path).as_posix(), path.stat()) for path in paths if path.is_file())
        return [SourceFile(name, stat.st_size, str(stat.st_mtime_ns)) for name, stat in stats]
    with translate_storage_errors(folder):
        found = folder.fs.find(folder.path, detail=True)
    return [
        SourceFile(path[len(folder.path) :].lstrip("/"), entry["size"], entry.get("generation") or entry["ETag"])
        for path, entry in found.items()
        if entry["type"] == "file" and not path.endswith("/")
    ]


def needed_by(folder: UPath, is_averaged: bool = False) -> Callable[[str], bool]:
    """Returns a function that tells, by its path in the folder, whether a file belongs in the new folder."""
    record = read_record(folder)
    stages: dict[str, Callable[[str], bool]] = {}
    names: set[str] | None = None  # a model folder is needed whole
    if record.get("command") == "run":
        from graft.pipeline.recipes.folder import AVERAGES

        started = (name for name in list_names(folder) - {PRIVATE} if read_record(folder / name))
        is_averaged = record.get("remembered", {}).get(AVERAGES, False)
        stages = {name: needed_by(folder / name, is_averaged) for name in started if ".old-" not in name}
        names = {"report.html"}
    elif record.get("command") == "train" and record["settings"].get("sweep"):
        arms = {arm: needed_by(folder / "arms" / arm, is_averaged) for arm in list_names(folder / "arms")}
        stages = {"arms": lambda name: arms.get(name.partition("/")[0], bool)(name.partition("/")[2])}
        names = {"model", "adapter", "report.html"} if "result" in record else {"tokens"}
    elif record.get("command") == "train":
        outputs = ("model", "adapter") if "result" in record else ("tokens",)
        names = {"metrics.jsonl", "report.html", "tensorboard", "valid", *outputs, *_checkpoints(folder, is_averaged)}

    def is_needed(name: str) -> bool:
        first, _, rest = name.partition("/")
        if name.rpartition("/")[2].startswith(".") and name.endswith(".partial"):  # a write that was cut short
            return False
        if first == PRIVATE:
            return rest.partition("/")[0] not in _LEFT_IN_PRIVATE
        if first in stages:
            return stages[first](rest)
        return names is None or any(f"{name}/".startswith(f"{each}/") for each in names)

    return is_needed


def _checkpoints(run: UPath, every: bool) -> Iterator[str]:
    """Yields the checkpoint to resume from, the last healthy one, and the milestones."""
    from graft.trainer.resume import RunHistory
    from graft.trainer.run_state import is_kept

    found = list(RunHistory(run).intact_checkpoints())
    healthy_step = next((state.step for _, state in found if state.step <= found[0][1].health.healthy_step), None)
    for folder, state in found:
        if every or state.step in (found[0][1].step, healthy_step) or is_kept(folder, state):
            yield f"checkpoints/{folder.name}"


def plan_copies(files: list[SourceFile], source: UPath, target: UPath) -> list[FileCopy]:
    """Names each file's copy. Unfinished shards are stored in one way on a disk, and in another in a bucket."""
    copies = defaultdict(list)
    for file in sorted(files, key=lambda file: file.name):  # of two parts of a shard, the later name wins
        name = file.name
        if is_local(source) and not is_local(target) and name.endswith(_PARTIAL):
            folder, slash, shard = name.removesuffix(".partial").rpartition("/")
            name = f"{folder}{slash}{_PARTS}/{shard}/{0:020d}-{0:020d}-0-moved"
        elif is_local(target) and not is_local(source) and f"{_PARTS}/" in name:
            folder, _, part = name.partition(f"{_PARTS}/")
            if ".safetensors/" not in part:
                continue
            name = f"{folder}{part.rpartition('/')[0]}.partial"
        copies[name].append(file)
    return [FileCopy(name, tuple(sources)) for name, sources in copies.items()]


def copy_file(copy: FileCopy, source: UPath, target: UPath) -> None:
    origin, to = source / copy.sources[0].name, target / copy.name
    if is_local(to):
        _copy_to_disk(copy, source, target)
        return
    with tempfile.TemporaryDirectory() as scratch, translate_storage_errors(to):
        if origin.protocol == to.protocol:  # the store copies it, so no byte passes through this machine
            to.fs.cp_file(origin.path, to.path)
        else:
            to.fs.put_file(origin.path if is_local(origin) else _download(origin, Path(scratch, "file")), to.path)
        _require_size(to, to.fs.size(to.path), copy.size)


def _copy_to_disk(copy: FileCopy, source: UPath, target: UPath) -> None:
    origin, to = source / copy.sources[0].name, target / copy.name
    temporary = to.with_name(f".{to.name}.partial")
    refuse_linked_folders(to)
    to.parent.mkdir(parents=True, exist_ok=True)
    temporary.unlink(missing_ok=True)
    if copy.name != copy.sources[0].name:
        _join_parts([source / part.name for part in copy.sources], temporary)
    else:
        if is_local(origin):
            _copy_with_permissions(copy.name, source, target, temporary)
        else:
            _download(origin, Path(temporary.path))
        _require_size(to, temporary.stat().st_size, copy.size)
    with open(temporary.path, "rb") as file:
        os.fsync(file.fileno())
    os.replace(temporary.path, to.path)


def _copy_with_permissions(name: str, source: UPath, target: UPath, temporary: UPath) -> None:
    """Copies a file that may be private. Its folders are closed to others first, if theirs are."""
    for parent in Path(name).parents:
        old, new = Path(source.path, parent), Path(target.path, parent)
        new.chmod(new.stat().st_mode & (old.stat().st_mode | ~0o077))
    shutil.copy2((source / name).path, temporary.path)


def _join_parts(parts: list[UPath], shard: UPath) -> None:
    """Writes each part at its offset, in a file of the size that the safetensors header gives."""
    with open(shard.path, "w+b") as file:
        for part in parts:
            file.seek(int(part.name.rsplit("-", 2)[1]))
            with translate_storage_errors(part), part.fs.open(part.path, "rb") as data:
                shutil.copyfileobj(data, file, 2**24)
        file.seek(0)
        if length := int.from_bytes(file.read(8), "little"):  # else the merge was stopped before it wrote a header
            tensors = [entry for entry in json.loads(file.read(length)).values() if "data_offsets" in entry]
            file.truncate(8 + length + max(tensor["data_offsets"][1] for tensor in tensors))


def _download(origin: UPath, to: Path) -> str:
    with translate_storage_errors(origin):
        origin.fs.get_file(origin.path, str(to))
    return str(to)


def _require_size(copy: UPath, size: int, expected: int) -> None:
    if size != expected:
        if not is_local(copy):
            copy.fs.rm_file(copy.path)
        raise JobError(f"{copy} has {size:,} bytes, and its source had {expected:,}.", "Run the same command again.")
