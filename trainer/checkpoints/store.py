"""A run's `checkpoints/<step>/` folders: saving in the background, pruning, and finding the newest good one."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.output import PRIVATE
from graft.core.progress import note, warn
from graft.core.storage import (
    is_file,
    list_names,
    move_tree,
    remove_tree,
    translate_storage_errors,
    write_json,
    write_whole,
)
from graft.models.config import write_config
from graft.models.folder import SIDE_FILES
from graft.trainer.checkpoints import arrays
from graft.trainer.config import TrainConfig
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.model.stored import StoredDecoder
from graft.trainer.step import State
from graft.weights.training import TRAIN_CONFIG
from graft.weights.training.manifest import MANIFEST, Damaged, read_manifest, write_manifest

# Present while a folder is being written or removed, which tells a save that was cut short from a lost manifest.
UNFINISHED = "unfinished"


class Checkpoints:
    """Every host calls each method. Only the first host touches anything but the arrays."""

    def __init__(self, folder: UPath, config: TrainConfig, stored: StoredDecoder) -> None:
        self.folder, self.config, self.stored = folder, config, stored
        self._has_saved = folder.parent / PRIVATE / "has-saved"
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, state: State) -> None:
        self.wait()
        folder = self.folder / str(step)
        if is_first_host():
            write_whole(folder / UNFINISHED, b"")
        wait_for_all_hosts()
        checksums, writing = arrays.start_saving(folder / "state", state)
        self._saving = self._background.submit(self._commit, step, checksums, arrays.tensor_names(state), writing)

    @property
    def busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def wait(self) -> None:
        """Returns once the last save is complete, or raises what stopped it."""
        saving, self._saving = self._saving, None
        try:
            if saving:
                with translate_storage_errors(self.folder):
                    saving.result()
        except (OSError, ValueError) as error:
            cause = f"A checkpoint could not be written to {self.folder}: {str(error)[:300]}"
            raise JobError(cause, "Check its free space and access, then run the same command to resume.") from None

    def wait_for_all(self) -> None:
        """Before hosts stop: the first one still has the manifest to write when the others are done."""
        self.wait()
        wait_for_all_hosts()

    def _commit(self, step: int, checksums: dict[str, int], tensors: dict[str, str], writing: Any) -> None:
        writing.result()
        if not is_first_host():
            return
        folder = self.folder / str(step)
        files = [name for name in SIDE_FILES if is_file(self.stored.model.file(name))]
        self.stored.model.copy_files(folder, files)
        write_config(folder, self.stored.config, "F32")
        write_json(folder / TRAIN_CONFIG, self.config.model_dump(mode="json"))
        write_manifest(folder, step, checksums, tensors, [*files, "config.json", TRAIN_CONFIG])
        (folder / UNFINISHED).unlink()
        write_whole(self._has_saved, b"")
        for old in self._steps()[self.config.checkpoint.keep :]:
            self._remove(self.folder / str(old))

    def restore(self, template_at: Callable[[int], State]) -> tuple[int, State] | None:
        """The newest checkpoint that passes its checksums, or None if the run has never saved one."""
        found, damaged, unfinished = None, [], []
        for step in self._steps():
            folder = self.folder / str(step)
            names = {name for name in list_names(folder) if not name.endswith(".partial")}
            if MANIFEST not in names and (UNFINISHED in names or not names):
                unfinished.append(folder)
                continue
            try:
                checksums = read_manifest(folder, step)["arrays"]
                found = step, arrays.load(folder / "state", template_at(step), checksums)
                break
            except Damaged as fault:
                warn(f"Checkpoint {folder} is damaged: {fault}.")
                damaged.append(folder)
        if not found and (damaged or is_file(self._has_saved)):
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged or gone, so the run cannot go on.",
                "Put back a good copy of one, or choose another output folder to start from step 0.",
            )
        wait_for_all_hosts()
        if is_first_host():
            self._tidy(damaged, unfinished)
        wait_for_all_hosts()
        return found

    def _tidy(self, damaged: list[UPath], unfinished: list[UPath]) -> None:
        for folder in unfinished:
            self._remove(folder)
        for folder in damaged:
            aside = folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}")
            move_tree(folder, aside)
            note(f"Moved {folder} aside, to {aside.name}.")

    def _steps(self) -> list[int]:
        return sorted((int(name) for name in list_names(self.folder) if name.isdecimal()), reverse=True)

    def _remove(self, folder: UPath) -> None:
        write_whole(folder / UNFINISHED, b"")
        for name in (MANIFEST, *list_names(folder) - {MANIFEST, UNFINISHED}):
            remove_tree(folder / name)
        remove_tree(folder)
