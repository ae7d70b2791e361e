"""A list of arrays that keeps only its first items on the devices, and the others in a temporary file."""

import tempfile
from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import IO, Any, Self

import jax
import numpy as np
from jax import Array


@dataclass(frozen=True)
class _Stored:
    """Where this host's shards of an array are in the file."""

    like: jax.ShapeDtypeStruct
    offsets: dict[jax.Device, int]


class SpillingList(MutableSequence):
    """Each item is a tree of arrays. The file has no name, so it vanishes with the process."""

    def __init__(self, in_memory: int) -> None:
        self._in_memory, self._items = in_memory, list[Any]()
        self._file: IO[bytes] | None = None
        self._places: dict[tuple, int] = {}  # a shard takes the place of the one that it replaces
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return jax.tree.map(lambda leaf: self._load(leaf) if isinstance(leaf, _Stored) else leaf, self._items[index])

    def __setitem__(self, index: Any, item: Any) -> None:
        if index >= self._in_memory:
            leaves, structure = jax.tree.flatten(item)
            item = jax.tree.unflatten(structure, [self._store((index, n), leaf) for n, leaf in enumerate(leaves)])
        self._items[index] = item

    def __delitem__(self, index: Any) -> None:
        raise TypeError("items can only be appended and replaced")

    def insert(self, index: int, item: Any) -> None:
        assert index == len(self)
        self._items.append(None)
        self[index] = item

    def _store(self, key: tuple[int, int], array: Array) -> _Stored:
        self._file = self._file or tempfile.TemporaryFile(prefix="graft-")  # noqa: SIM115
        offsets = {}
        for shard in array.addressable_shards:
            data = np.asarray(shard.data).reshape(-1).view(np.uint8)
            offsets[shard.device] = self._places.setdefault((*key, shard.device, len(data)), self._end)
            self._end = max(self._end, offsets[shard.device] + len(data))
            self._file.seek(offsets[shard.device])
            self._file.write(data.data)
        return _Stored(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), offsets)

    def _load(self, stored: _Stored) -> Array:
        assert self._file
        like, shards = stored.like, []
        for device, offset in stored.offsets.items():
            shape = like.sharding.shard_shape(like.shape)
            self._file.seek(offset)
            data = self._file.read(int(np.prod(shape)) * like.dtype.itemsize)
            shards.append(jax.device_put(np.frombuffer(data, like.dtype).reshape(shape), device))
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
