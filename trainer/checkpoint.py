"""A run's `checkpoints/<step>/` folders: saving in the background, pruning, and restoring the newest good one.

graft.weights.training describes the format, and reads it without JAX.
"""

import json
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.output import PRIVATE
from graft.core.progress import note, warn
from graft.core.redaction import redact_json
from graft.core.storage import (
    is_file,
    is_local,
    list_names,
    move_tree,
    remove_tree,
    translate_storage_errors,
    write_whole,
)
from graft.models.decoder import StoredDecoder
from graft.models.writing.cards import record_file
from graft.models.writing.folder import finish_folder
from graft.models.writing.side_files import json_file
from graft.trainer.array_names import from_arrays, tensor_names, to_arrays
from graft.trainer.card import card_at
from graft.trainer.config import TrainConfig
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.holds import held_steps
from graft.trainer.lora_run import LoraRun
from graft.trainer.model_io import CarriedFiles
from graft.trainer.orbax_arrays import load_arrays, save_arrays
from graft.trainer.run_state import RunState, is_kept, read_run_state
from graft.trainer.stages import TrainStage, is_milestone
from graft.trainer.train_step import TrainState
from graft.weights.training import MANIFEST, RUN_STATE, STATE, TRAIN_CONFIG, UNFINISHED, saved_steps
from graft.weights.training.manifest import Damaged, TensorNames, read_manifest, write_manifest
from graft.weights.training.saved import write_carried


class CheckpointManager:
    """Saves and restores a run's checkpoints. Every host calls each method; only the first writes the small files."""

    def __init__(
        self,
        folder: UPath,
        config: TrainConfig,
        decoder: StoredDecoder,
        carried: CarriedFiles,
        lora: LoraRun | None = None,
    ) -> None:
        self.folder, self.config, self.decoder, self.carried, self.lora = folder, config, decoder, carried, lora
        self._has_saved = folder.parent / PRIVATE / "has-saved"
        self._background = ThreadPoolExecutor(1)
        self._stages: list[TrainStage] = []  # as of the last save
        self._milestones: set[int] = set()
        self._saving: Future[None] | None = None
        self._unproven: int | None = None  # the newest checkpoint's step, until a normal loss has followed it

    def save(self, run: RunState, state: TrainState) -> None:
        """Returns once the state is off the devices. It is written in the background, if host memory can hold it."""
        self.wait()
        folder, self._stages = self.folder / str(run.step), run.plan(self.config)
        if is_first_host():
            write_whole(folder / UNFINISHED, b"")
        wait_for_all_hosts()
        sums, writing = save_arrays(folder / STATE, to_arrays(state))
        names = tensor_names(state, self.decoder, self.lora.table if self.lora else None)
        self._saving = self._background.submit(self._commit, run, sums, names, writing)
        self._unproven = run.step

    def prune(self, healthy_step: int) -> None:
        """Lets go of the checkpoint that was held back as the last healthy one, once the newest is healthy too."""
        if is_first_host() and self._unproven is not None and self._unproven <= healthy_step:
            self.wait()
            self._saving, self._unproven = self._background.submit(self._prune, healthy_step), None

    def discard_after(self, healthy_step: int) -> None:
        """Moves later checkpoints aside, so that no attempt resumes from weights that have diverged."""
        self.wait_on_all_hosts()
        if is_first_host():
            for step in saved_steps(self.folder):
                if step > healthy_step:
                    self._move_aside(self.folder / str(step), "diverged")
            if not saved_steps(self.folder):
                remove_tree(self._has_saved)
        wait_for_all_hosts()

    @property
    def busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def wait(self) -> None:
        """Waits for the last save to complete, or raises what stopped it."""
        saving, self._saving = self._saving, None
        try:
            if saving:
                with translate_storage_errors(self.folder):
                    saving.result()
        except (OSError, ValueError) as error:
            cause = f"A checkpoint could not be written to {self.folder}: {str(error)[:300]}"
            raise JobError(cause, "Check its free space and access, then run the same command to resume.") from None

    def wait_on_all_hosts(self) -> None:
        """Waits until every host may stop. The first one still has the manifest to write when the others are done."""
        self.wait()
        wait_for_all_hosts()

    def restore(self, abstract_state_at: Callable[[RunState], TrainState]) -> tuple[RunState, TrainState] | None:
        """Returns the newest checkpoint that passes its checksums, or None if the run has never saved one."""
        found, damaged, unfinished = None, [], []
        for step in saved_steps(self.folder):
            folder = self.folder / str(step)
            names = {name for name in list_names(folder) if not name.endswith(".partial")}
            if MANIFEST not in names and (UNFINISHED in names or not names):
                unfinished.append(folder)
                continue
            try:
                manifest = read_manifest(folder, step)
                run = read_run_state(folder, manifest)
                if self.lora:
                    self.lora.check_checkpoint(folder)
                abstract_state = abstract_state_at(run)
                arrays = load_arrays(folder / STATE, to_arrays(abstract_state), manifest.arrays)
                found = self._trusted_if_copied(run), from_arrays(arrays, abstract_state)
                break
            except Damaged as fault:
                warn(f"Checkpoint {folder} is damaged: {fault}.")
                damaged.append(folder)
        if not found and (damaged or is_file(self._has_saved)):
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged or gone, so the run cannot resume.",
                "Put back a good copy of one, or choose another output folder to start from step 0.",
            )
        wait_for_all_hosts()
        if is_first_host():
            for folder in unfinished:
                _remove(folder)
            for folder in damaged:
                self._move_aside(folder, "damaged")
        wait_for_all_hosts()
        return found

    def _trusted_if_copied(self, run: RunState) -> RunState:
        """Takes a checkpoint that was copied in alone as healthy, since the run has nothing earlier to go back to."""
        if is_file(self._has_saved) or saved_steps(self.folder)[-1] <= run.health.healthy_step:
            return run
        return replace(run, health=replace(run.health, healthy_step=run.step))

    def _commit(self, run: RunState, sums: dict[str, int], tensors: dict[str, TensorNames], writing: Any) -> None:
        folder, decoder = self.folder / str(run.step), self.decoder
        if not is_first_host():
            writing.result()
            return
        try:
            carried = {} if self.lora else write_carried(folder, self.carried.tensors, decoder.carried_tensors)
        finally:
            writing.result()
        side_files = self.carried.side_files | record_file(card_at(self.carried.card, run))
        if self.lora:  # with no config.json, nothing takes it for a whole model
            files = finish_folder(folder, [], side_files | self.lora.checkpoint_files)
        else:
            files = finish_folder(folder, [], side_files, decoder.config.with_dtype("F32"))
        write_whole(folder / TRAIN_CONFIG, json_file(redact_json(self.config.model_dump(mode="json"))))
        write_whole(folder / RUN_STATE, json.dumps(run.to_json()).encode())
        write_manifest(folder, run.step, sums, tensors, carried, [*files, TRAIN_CONFIG, RUN_STATE])
        (folder / UNFINISHED).unlink()
        write_whole(self._has_saved, b"")
        self._prune(run.health.healthy_step)

    def _prune(self, healthy_step: int) -> None:
        """Keeps the newest checkpoints, the last healthy one, the milestones, and those that are being read."""
        steps = saved_steps(self.folder)
        complete = [step for step in steps if is_file(self.folder / str(step) / MANIFEST)]
        oldest_kept = min(complete[: self.config.checkpoint.keep], default=0)
        last_healthy = next((step for step in complete if step <= healthy_step), None)
        old = {step for step in steps if step < oldest_kept and step != last_healthy} - self._milestones
        self._milestones |= {step for step in old if is_milestone(step, self.config.checkpoint, self._stages)}
        self._milestones |= {step for step in old - self._milestones if _was_milestone(self.folder / str(step))}
        for step in sorted(old - self._milestones - (held_steps(self.folder.parent) if old else set())):
            _remove(self.folder / str(step))

    def _move_aside(self, folder: UPath, reason: str) -> None:
        aside = folder.with_name(f"{folder.name}.{reason}-{uuid.uuid4().hex[:6]}")
        move_tree(folder, aside)
        note(f"Moved {folder} aside, to {aside.name}.")


def _was_milestone(folder: UPath) -> bool:
    try:
        return is_kept(folder, read_run_state(folder, read_manifest(folder)))
    except Damaged:
        return False


def _remove(folder: UPath) -> None:
    """Removes a checkpoint, manifest first. Of a link to another run's checkpoint it removes only the link."""
    if not (is_local(folder) and folder.is_symlink()):
        write_whole(folder / UNFINISHED, b"")
        for name in (MANIFEST, *list_names(folder) - {MANIFEST, UNFINISHED}):
            remove_tree(folder / name)
    remove_tree(folder)
