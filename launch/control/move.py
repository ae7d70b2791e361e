"""`graft move`: copies a stopped job to another folder or bucket, where the same command resumes it."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from upath import UPath

from graft.core.errors import InputError
from graft.core.lease import hold
from graft.core.output import MOVE_FILE, MOVE_RECORD, PRIVATE, check_unused, is_being_moved, read_record, writable
from graft.core.progress import Bar, note, progress
from graft.core.sizes import format_size
from graft.core.storage import Json, Location, is_local, list_names, locate, remove_tree, require_room
from graft.launch.control.job_state import ControllerState, unfinished_controller
from graft.launch.control.move_files import FileCopy, copy_file, list_files, needed_by, plan_copies
from graft.launch.control.status import ACTIVE, job_folder, status
from graft.launch.regions import crosses_regions

THREADS = 16
# The files by which a model, an adapter, a checkpoint and a job count as complete. They go last, in this order.
_LAST = ("config.json", "adapter_config.json", "manifest.json", "driver.json", "controller.json", "job.json")


def move_job(folder: Location, new: Location, dry_run: bool = False) -> Json:
    """Copies what the job needs in order to go on, and its history. The old folder stays. Call it again to resume."""
    source, target = job_folder(folder), writable(locate(new))
    _check(source, target)
    pairs = [*_intermediates(source, target), (source, target)]
    with ExitStack() as held:
        for each, _ in [] if dry_run else pairs:
            held.enter_context(hold(each / PRIVATE))
        moves = [_FolderMove(*pair) for pair in pairs]
        size = sum(copy.size for move in moves for copy in move.pending)
        crossing = size if crosses_regions(source, target) else 0
        left = sum(move.left_bytes for move in moves)
        billed = f"{format_size(crossing)} will cross regions, which is billed" if crossing else "0 bytes cross regions"
        note(f"{format_size(size)} to copy: {billed}. {format_size(left)} of other files are not needed.")
        require_room(target, size)
        if not dry_run:
            with progress("move", size, "bytes") as bar:
                for move in moves:
                    move.run(bar)
    return {
        "source": str(source),
        "folder": str(target),
        "bytes": size,
        "bytes_across_regions": crossing,
        "bytes_left_behind": left,
    }


class _FolderMove:
    """The copy of one job folder. A record in the new folder says which version of each file belongs there."""

    def __init__(self, source: UPath, target: UPath) -> None:
        self.source, self.target, self.record_file = source, target, target / PRIVATE / MOVE_FILE
        files, is_needed = list_files(source), needed_by(source)
        copies = plan_copies([file for file in files if is_needed(file.name)], source, target)
        self.left_bytes = sum(file.size for file in files) - sum(copy.size for copy in copies)
        self.stamps = {copy.name: [f"{file.size} {file.stamp}" for file in copy.sources] for copy in copies}
        earlier = self._earlier_stamps()
        present = earlier.keys() & {file.name for file in list_files(target)} if earlier else set()
        self.outdated = [name for name in present if earlier[name] != self.stamps.get(name)]
        kept = present.difference(self.outdated)
        self.is_done = bool(earlier) and not is_being_moved(target)
        self.pending = [] if self.is_done else [copy for copy in copies if copy.name not in kept]

    def run(self, bar: Bar) -> None:
        if self.is_done:
            return
        with hold(self.target / PRIVATE), ThreadPoolExecutor(THREADS) as pool:
            for name in self.outdated:
                remove_tree(self.target / name)
            self._write_record(complete=False)
            copy_one = partial(copy_file, source=self.source, target=self.target)
            for rank in sorted(set(map(_rank, self.pending))):
                copies = [copy for copy in self.pending if _rank(copy) == rank]
                for copy, _ in zip(copies, pool.map(copy_one, copies), strict=True):
                    bar.advance(copy.size)
            self._write_record(complete=True)

    def _earlier_stamps(self) -> Json:
        """Returns what an earlier attempt at this move has planned. Refuses a folder that holds anything else."""
        record = MOVE_RECORD.read(self.record_file)
        if record.get("source") == str(self.source):
            if not is_being_moved(self.target) and record["files"] != self.stamps:
                cause = f"{self.target} holds an earlier copy of {self.source}, which has changed since."
                raise InputError(cause, "Choose a new or empty folder, or delete that copy.")
            return record["files"]
        if record or read_record(self.target) or ControllerState.read_stored(self.target):
            raise InputError(f"{self.target} already holds a job.", "Choose a new or empty folder.")
        check_unused(self.target)
        return {}

    def _write_record(self, complete: bool) -> None:
        MOVE_RECORD.write(self.record_file, {"source": str(self.source), "complete": complete, "files": self.stamps})


def _rank(copy: FileCopy) -> tuple[int, int]:
    """Orders the copies. Among the files that go last, a stage's record goes before its recipe's."""
    name = copy.name.rpartition("/")[2]
    return (_LAST.index(name), -copy.name.count("/")) if name in _LAST else (-1, 0)


def _check(source: UPath, target: UPath) -> None:
    if status(source)["state"] in ACTIVE or unfinished_controller(source):
        raise InputError(f"The job in {source} has not stopped.", f"Run `graft stop {source}` first.")
    old, new = (
        f"{os.path.realpath(path.path) if is_local(path) else str(path).rstrip('/')}/" for path in (source, target)
    )
    if old.startswith(new) or new.startswith(old):
        raise InputError(f"One of {source} and {target} lies in the other.", "Choose a new or empty folder elsewhere.")
    if target.protocol == "s3":
        records = [read_record(source), *(read_record(source / name) for name in list_names(source))]
        if any(record.get("command") == "train" and "result" not in record for record in records):
            raise InputError(f"Training cannot go on in {target}.", "Move the job to a gs:// bucket or to a disk.")


def _intermediates(source: UPath, target: UPath) -> list[tuple[UPath, UPath]]:
    """Pairs the old and new folders of the named merges that lie beside a merge."""
    if status(source)["command"] != "merge":
        return []
    from graft.merge.config_files import default_intermediates

    old, new = default_intermediates(source), default_intermediates(target)
    return [(old / name, new / name) for name in sorted(list_names(old)) if read_record(old / name)]
