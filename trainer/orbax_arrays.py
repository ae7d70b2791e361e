"""Saves and loads sharded arrays with Orbax, with checksums and within the host's memory."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec
import jax
import jax.numpy as jnp
from etils import epath
from jax import Array
from orbax.checkpoint import v1 as orbax
from upath import UPath

from graft.core.bucket_folders import is_empty_folder
from graft.core.errors import interruption_behind
from graft.core.storage import is_file, is_local, locate
from graft.trainer.devices import on_any_host
from graft.trainer.hardware import host_memory
from graft.weights.training.arrays import CHUNK_BYTES, MIX_MULTIPLIERS, POSITION_MULTIPLIER, is_damage, is_denied
from graft.weights.training.manifest import Damaged
from graft.weights.training.saved import access_error

UNLIMITED_COPIES = 3  # with no limit, a save can take this many times the host's share (google/orbax#1640)


class MemoryLimits(NamedTuple):
    """How much a save may hold in host memory at once. None is no limit."""

    write_bytes: int | None = None  # for the buffers of writes
    transfer_bytes: int | None = None  # for copies from the devices


def memory_limits(arrays: dict[str, Array], host_memory: int) -> MemoryLimits:
    """Chooses the limits of a save. Either one slows it, so each is set only if the host needs it."""
    by_index = [{str(shard.index): shard.data.nbytes for shard in each.addressable_shards} for each in arrays.values()]
    sizes = [size for shards in by_index for size in shards.values()]
    limit = max(host_memory // 4, max(sizes) + 1)  # Orbax refuses a shard that is not below the limit
    return MemoryLimits(
        write_bytes=limit if UNLIMITED_COPIES * sum(sizes) > host_memory else None,
        transfer_bytes=limit if 2 * sum(sizes) > host_memory else None,
    )


def save_arrays(folder: UPath, arrays: dict[str, Array]) -> tuple[dict[str, int], Any]:
    """Starts an Orbax save, and returns once the arrays are off the devices: their checksums, and a future."""
    limits = memory_limits(arrays, host_memory())
    sums = {name: int(total) for name, total in checksums(arrays).items()}
    context = _orbax_context(folder)
    context.asynchronous.timeout_secs = 24 * 3600  # a slow link to a bucket takes more than Orbax's 20 minutes
    context.array.saving.use_compression = False  # floats barely shrink
    context.array.saving.scoped_storage_options_creator = _storage_options
    context.memory.write_concurrent_bytes, context.memory.transfer_concurrent_bytes = limits
    with context:
        writing = orbax.save_async(str(folder), arrays)
    if limits.transfer_bytes:  # Orbax copies each group of arrays only when the one before is written
        with suppress(Exception):  # the caller gets it from the future
            writing.result()
    return sums, writing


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
        if interruption := interruption_behind(error):
            raise interruption from None
        failure = error
    reason = " ".join(str(failure).split())[:300] if failure else "another host failed"
    flags = (True, is_denied(failure), not is_damage(failure)) if failure else (False, False, False)
    failed, denied, worth_retrying = on_any_host(*flags)
    if denied:
        raise access_error(folder, reason)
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


class _OrbaxPath(type(epath.Path())):  # type: ignore[misc]
    """A path that sees files and folders as graft does."""

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        """Never reads the path's own name as a pattern. Orbax would miss its files under a name such as `[2026]`."""
        return epath.Path(glob.escape(os.fspath(self))).glob(pattern)

    def exists(self) -> bool:
        """Overlooks an empty folder in a bucket. One that an earlier save has left would make Orbax refuse to save."""
        path = locate(os.fspath(self))
        return super().exists() and not (is_empty_folder(path) and not is_file(path))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        super().mkdir(mode, parents, exist_ok or is_empty_folder(locate(os.fspath(self))))


def _orbax_context(folder: UPath) -> orbax.Context:
    if not is_local(folder):  # Orbax caches listings, and graft has moved and removed folders without it
        fsspec.filesystem("gcs").invalidate_cache()
    context = orbax.Context()
    context.file_options.path_class = _OrbaxPath
    return context


def _storage_options(_: Any, array: Any) -> Any:
    """Splits stacks of matrices first along their stack axes, so that one tensor can be read without the rest."""
    options = orbax.options.ArrayOptions.Saving.StorageOptions
    return options(chunk_byte_size=CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)) or None)
