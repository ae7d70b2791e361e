"""A run's `checkpoints/<step>/` folders: saving in the background, pruning, and restoring the newest good one.

graft.weights.training describes the format, and reads it without JAX.
"""

import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
import jax
import jax.numpy as jnp
from jax import Array
from orbax.checkpoint import v1 as orbax
from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.output import PRIVATE
from graft.core.progress import note, warn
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
from graft.models.writing.folder import finish_folder
from graft.models.writing.side_files import Files, json_file
from graft.trainer.array_names import from_arrays, tensor_names, to_arrays
from graft.trainer.config import TrainConfig
from graft.trainer.devices import is_first_host, on_any_host, wait_for_all_hosts
from graft.trainer.train_step import TrainState
from graft.weights.training import MANIFEST, STATE, TRAIN_CONFIG, UNFINISHED, saved_steps
from graft.weights.training.arrays import CHUNK_BYTES, MIX_MULTIPLIERS, POSITION_MULTIPLIER, is_damage
from graft.weights.training.manifest import Damaged, TensorNames, read_manifest, write_manifest
from graft.weights.training.saved import write_carried


class CheckpointManager:
    """Saves and restores a run's checkpoints. Every host calls each method; only the first writes the small files."""

    def __init__(self, folder: UPath, config: TrainConfig, decoder: StoredDecoder, side_files: Files) -> None:
        self.folder, self.config, self.decoder, self.side_files = folder, config, decoder, side_files
        self._has_saved = folder.parent / PRIVATE / "has-saved"
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is off the devices. It is written in the background."""
        self.wait()
        folder = self.folder / str(step)
        if is_first_host():
            write_whole(folder / UNFINISHED, b"")
        wait_for_all_hosts()
        sums, writing = save_arrays(folder / STATE, to_arrays(state))
        self._saving = self._background.submit(self._commit, step, sums, tensor_names(state, self.decoder), writing)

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

    def restore(self, abstract_state_at: Callable[[int], TrainState]) -> tuple[int, TrainState] | None:
        """Returns the newest checkpoint that passes its checksums, or None if the run has never saved one."""
        found, damaged, unfinished = None, [], []
        for step in saved_steps(self.folder):
            folder = self.folder / str(step)
            names = {name for name in list_names(folder) if not name.endswith(".partial")}
            if MANIFEST not in names and (UNFINISHED in names or not names):
                unfinished.append(folder)
                continue
            try:
                manifest, abstract_state = read_manifest(folder, step), abstract_state_at(step)
                arrays = load_arrays(folder / STATE, to_arrays(abstract_state), manifest.arrays)
                found = step, from_arrays(arrays, abstract_state)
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
            self._clean_up(damaged, unfinished)
        wait_for_all_hosts()
        return found

    def _commit(self, step: int, sums: dict[str, int], tensors: dict[str, TensorNames], writing: Any) -> None:
        folder, decoder = self.folder / str(step), self.decoder
        if not is_first_host():
            writing.result()
            return
        try:
            carried = write_carried(folder, decoder.model.weights, decoder.carried_tensors)
        finally:
            writing.result()
        files = finish_folder(folder, [], self.side_files, decoder.config.with_dtype("F32"))
        write_whole(folder / TRAIN_CONFIG, json_file(self.config.model_dump(mode="json")))
        write_manifest(folder, step, sums, tensors, carried, [*files, TRAIN_CONFIG])
        (folder / UNFINISHED).unlink()
        write_whole(self._has_saved, b"")
        for old in saved_steps(self.folder)[self.config.checkpoint.keep :]:
            self._remove(self.folder / str(old))

    def _clean_up(self, damaged: list[UPath], unfinished: list[UPath]) -> None:
        for folder in unfinished:
            self._remove(folder)
        for folder in damaged:
            aside = folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}")
            move_tree(folder, aside)
            note(f"Moved {folder} aside, to {aside.name}.")

    def _remove(self, folder: UPath) -> None:
        write_whole(folder / UNFINISHED, b"")
        for name in (MANIFEST, *list_names(folder) - {MANIFEST, UNFINISHED}):
            remove_tree(folder / name)
        remove_tree(folder)


def save_arrays(folder: UPath, arrays: dict[str, Array]) -> tuple[dict[str, int], Any]:
    """Starts an Orbax save. Returns the arrays' checksums, and a future for the writing."""
    sums = {name: int(total) for name, total in checksums(arrays).items()}
    context = _orbax_context(folder)
    context.asynchronous.timeout_secs = 24 * 3600  # a slow link to a bucket takes more than Orbax's 20 minutes
    context.array.saving.use_compression = False  # floats barely shrink
    context.array.saving.scoped_storage_options_creator = _storage_options
    with context:
        return sums, orbax.save_async(str(folder), arrays)


def load_arrays(folder: UPath, abstract: dict[str, Any], expected_sums: dict[str, int]) -> dict[str, Array]:
    """Loads arrays and verifies their checksums. Every host calls this, and all get the arrays or all raise."""
    failure = None
    context = _orbax_context(folder)  # without Orbax's barrier, at which the others would wait for a host that failed
    this_host = orbax.multihost.process_index()  # not jax.process_index(), which on a TPU follows the slice's wiring
    context.multiprocessing.active_processes = {this_host}
    context.multiprocessing.primary_host = this_host
    try:
        with context:
            arrays = orbax.load(str(folder), abstract)
    except Exception as error:
        failure = error
    reason = " ".join(str(failure).split())[:300] if failure else "another host failed"
    failed, worth_retrying = on_any_host(failure is not None, failure is not None and not is_damage(failure))
    if worth_retrying:
        raise ConnectionError(f"{folder} could not be read just now: {reason}")
    if failed:
        raise Damaged(f"its arrays cannot be read ({reason})")
    for name, total in checksums(arrays).items():
        if int(total) != expected_sums.get(name):
            raise Damaged(f"{name} fails its checksum")
    return arrays


@jax.jit
def checksums(arrays: dict[str, Array]) -> dict[str, Array]:
    """Computes the checksums of sharded arrays. Each device sums its own shard, and any mesh gives the same total."""
    return jax.tree.map(_checksum, arrays)


def _checksum(array: Array) -> Array:
    """Sums mix(bits + position * odd constant) modulo 2^32. mix is one to one, so any single change shows."""
    position = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        position = position * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    word = jax.lax.bitcast_convert_type(array, jnp.uint32) + position * jnp.uint32(POSITION_MULTIPLIER)
    for multiplier in MIX_MULTIPLIERS:
        word = (word ^ (word >> 16)) * jnp.uint32(multiplier)
    return jnp.sum(word ^ (word >> 16), dtype=jnp.uint32)


def _orbax_context(folder: UPath) -> orbax.Context:
    if not is_local(folder):  # Orbax caches listings, and graft has moved and removed folders without it
        fsspec.filesystem("gcs").invalidate_cache()
    return orbax.Context()


def _storage_options(_: Any, array: Any) -> Any:
    """Splits stacks of matrices first along their stack axes, so that one tensor can be read without the rest."""
    options = orbax.options.ArrayOptions.Saving.StorageOptions
    return options(chunk_byte_size=CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)) or None)
