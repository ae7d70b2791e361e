"""A checkpoint's Orbax arrays, through TensorStore, the library that Orbax itself stores them with."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore
from upath import UPath

from graft.core.errors import InputError
from graft.core.retry import http_status, is_transient
from graft.core.storage import is_local
from graft.weights.training import STATE

CHUNK_BYTES = 32 * 2**20  # a chunk is read whole, so this bounds a reader's memory
POSITION_MULTIPLIER, MIX_MULTIPLIERS = 0x9E3779B1, (0x85EBCA6B, 0xC2B2AE35)  # of the checksum
_CACHE_BYTES = 128 * 2**20
_SUMMED_AT_ONCE = 1 << 15  # few enough to stay in the CPU's cache

# TensorStore gives the status of a failure only in its text. These say nothing about the checkpoint itself.
_DENIED = re.compile("PERMISSION_DENIED|UNAUTHENTICATED")
_EXHAUSTED = "RESOURCE_EXHAUSTED"

Array = tensorstore.TensorStore


class ArrayStore:
    """The arrays of one checkpoint. It relies on Orbax's layout, which tests/trainer/test_format.py pins."""

    def __init__(self, checkpoint: UPath) -> None:
        folder = checkpoint / STATE / "state"
        if is_local(folder):
            self._base = {"driver": "file", "path": f"{folder.path}/"}
        elif folder.protocol == "gs":
            self._base = {"driver": "gcs", "bucket": folder.drive, "path": f"{folder.path.partition('/')[2]}/"}
        else:
            raise InputError(
                f"A training checkpoint cannot be stored at {checkpoint}.", "Use a disk or a gs:// bucket."
            )
        self._context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    def open(self, name: str) -> Array:
        spec = self._spec(name) | {"recheck_cached_data": "open"}
        return tensorstore.open(spec, read=True, context=self._context).result()

    def create(self, name: str, like: Array, chunk: tuple[int, ...]) -> Array:
        spec = self._spec(name) | {"store_data_equal_to_fill_value": True}  # Orbax takes a missing chunk for damage
        layout = tensorstore.ChunkLayout(chunk_shape=chunk)
        return tensorstore.open(spec, create=True, dtype=like.dtype, shape=like.shape, chunk_layout=layout).result()

    def _spec(self, name: str) -> dict[str, Any]:
        return {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": self._base, "path": f"{name}/"}}


def is_damage(error: BaseException) -> bool:
    """Whether a failed read is the checkpoint's fault, and not the network's, the machine's or a lack of access."""
    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    system = isinstance(error, OSError | MemoryError) and not missing
    client = type(error).__module__.startswith(("gcsfs", "aiohttp", "google.auth"))
    if is_transient(error) or system or client or is_denied(error) or _EXHAUSTED in str(error):
        return False
    return error.__cause__ is None or is_damage(error.__cause__)


def is_denied(error: BaseException) -> bool:
    """Whether a read failed for lack of access, which another attempt would not change."""
    denied = isinstance(error, PermissionError) or http_status(error) in (401, 403) or _DENIED.search(str(error))
    return bool(denied) or (error.__cause__ is not None and is_denied(error.__cause__))


def chunk_shape(shape: tuple[int, ...], hosts: int = 1, limit: int = CHUNK_BYTES) -> tuple[int, ...]:
    """Returns a chunk of whole rows of one matrix: a host's share of them, or an even part of that."""
    if len(shape) < 2:
        return shape
    share = -(-shape[-2] // hosts)
    parts = -(-share // max(1, limit // (4 * shape[-1])))  # values take four bytes
    return (*[1] * (len(shape) - 2), -(-share // parts), shape[-1])


def chunk_slices(shape: tuple[int, ...], chunk: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Yields the index of each chunk, in row-major order."""
    for corner in np.ndindex(*(-(-size // step) for size, step in zip(shape, chunk, strict=True))):
        yield tuple(
            slice(i * step, min(size, (i + 1) * step)) for i, step, size in zip(corner, chunk, shape, strict=True)
        )


def checksum(array: Array) -> int:
    """Sums what the trainer sums on its devices: mix(bits + position * odd constant), modulo 2^32."""
    total = position = 0
    steps = np.arange(_SUMMED_AT_ONCE, dtype=np.uint32) * np.uint32(POSITION_MULTIPLIER)
    for index in chunk_slices(array.shape, chunk_shape(array.shape)):
        bits = array[index].read().result().reshape(-1).view(np.uint32)
        for start in range(0, len(bits), _SUMMED_AT_ONCE):
            word = bits[start : start + _SUMMED_AT_ONCE]
            word += steps[: len(word)]
            word += np.uint32((position + start) * POSITION_MULTIPLIER % 2**32)
            for multiplier in MIX_MULTIPLIERS:
                word ^= word >> 16
                word *= np.uint32(multiplier)
            total += int(np.sum(word ^ (word >> 16), dtype=np.uint32))
        position += len(bits)
    return total % 2**32
