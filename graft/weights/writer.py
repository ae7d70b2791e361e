"""Writes safetensors files: lays out shards from names, shapes and types, then fills them block by block."""

import heapq
import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np
from upath import UPath

from graft.core.storage import (
    is_file,
    is_local,
    locate,
    refuse_linked_folders,
    remove_tree,
    replace_file,
    translate_storage_errors,
    unshare,
    write_json,
)
from graft.weights.dtypes import BITS, cast
from graft.weights.header import Tensor, lay_out
from graft.weights.remote.parts import BucketFiles

DEFAULT_SHARD_SIZE = 5_000_000_000


class Writer:
    """Writes the shards of one set of tensors.

    One host calls `create`; any thread of any host may then `write`, in any order; one host calls `finish`.
    Every value must be written, and each copy of the writer must `sync` after its last write. No shard has its name
    until `finish`. What was synced survives a restart with the same layout.
    """

    def __init__(
        self,
        out: UPath,
        tensors: Iterable[Tensor],
        max_shard_size: int = DEFAULT_SHARD_SIZE,
        count: int | None = None,
        stem: str = "model",
        metadata: dict[str, str] | None = None,
    ) -> None:
        self.out, self.index = locate(out), f"{stem}.safetensors.index.json"
        groups = by_count(list(tensors), count) if count else by_size(tensors, max_shard_size)
        numbers = [f"-{i + 1:05d}-of-{len(groups):05d}" for i in range(len(groups))] if len(groups) > 1 else [""]
        self.shards = {
            f"{stem}{number}.safetensors": lay_out(group, metadata or {})
            for number, group in zip(numbers, groups, strict=True)
        }
        self.shard_of = {tensor: name for name, (_, header) in self.shards.items() for tensor in header.tensors}
        sizes = {name: header.file_size for name, (_, header) in self.shards.items()}
        self._files = (DiskFiles if is_local(self.out) else BucketFiles)(self.out, sizes)

    def can_resume(self) -> bool:
        """Tells whether the files of an earlier attempt are still there. Ask before `create`."""
        return all(map(self._is_there, self.shards))

    def _is_there(self, name: str) -> bool:
        if not is_file(final := self.out / name):
            return self._files.has_begun(name)
        with translate_storage_errors(final):
            return final.stat().st_size == self.shards[name][1].file_size

    def create(self) -> None:
        remove_tree(self.out / self.index)
        self._files.create()
        for name, (start, _) in self.shards.items():
            self._files.write(name, 0, memoryview(start))
        self.sync()

    def write(self, name: str, start: int, values: np.ndarray) -> None:
        """Puts `values`, cast to the tensor's type, at position `start` of the flattened tensor."""
        tensor = self.shards[self.shard_of[name]][1].tensors[name]
        if not 0 <= start <= tensor.size - values.size:
            raise IndexError(f"{name} has no room for values {start} to {start + values.size}")
        self.write_bytes(name, start, cast(values, tensor.dtype, name).ravel().view(np.uint8))

    def write_bytes(self, name: str, start: int, data: np.ndarray) -> None:
        """Writes the bytes of values in the tensor's own type, which may be a packed one."""
        self._files.write(*self.place(name, start), data.data)

    def place(self, name: str, start: int) -> tuple[str, int]:
        """Returns the shard and the offset of a tensor's value."""
        shard = self.shard_of[name]
        header = self.shards[shard][1]
        return shard, header.offsets[name] + start * BITS[header.tensors[name].dtype] // 8

    def sync(self) -> None:
        """Makes what this copy wrote survive a power cut. Call it before recording work as done."""
        self._files.sync()

    def finish(self) -> None:
        self.sync()
        self._files.finish()
        if len(self.shards) > 1:
            total = sum(tensor.nbytes for _, header in self.shards.values() for tensor in header.tensors.values())
            weight_map = dict(sorted(self.shard_of.items()))
            write_json(self.out / self.index, {"metadata": {"total_size": total}, "weight_map": weight_map})

    def discard(self) -> None:
        """Removes the unfinished shards."""
        self._files.discard()


def by_size(tensors: Iterable[Tensor], max_shard_size: int) -> list[list[Tensor]]:
    """Fills shards in order, and never cuts a tensor. An oversized tensor gets a shard of its own."""
    groups: list[list[Tensor]] = [[]]
    used = 0
    for tensor in tensors:
        if groups[-1] and used + tensor.nbytes > max_shard_size:
            groups.append([])
            used = 0
        groups[-1].append(tensor)
        used += tensor.nbytes
    return groups


def by_count(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """Splits tensors into `count` shards of about equal size: greedily, largest first, and then rebalanced."""
    sizes = [tensor.nbytes for tensor in tensors]
    groups: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, 0, shard) for shard in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, held, shard = lightest[0]
        groups[shard].append(index)
        heapq.heapreplace(lightest, (load + sizes[index], held + 1, shard))
    while _rebalance(groups, sizes):
        pass
    return [[tensors[index] for index in group] for group in sorted(map(sorted, groups))]


def _rebalance(groups: list[list[int]], sizes: list[int]) -> bool:
    """Moves or swaps one tensor to make the largest shard smaller. Returns whether that was possible."""
    loads = [sum(sizes[index] for index in group) for group in groups]
    most = max(loads)
    heaviest = groups[loads.index(most)]
    offered = {sizes[index]: index for index in heaviest}.values()  # models have few distinct sizes
    for load, group in sorted(zip(loads, groups, strict=True)):
        for given in offered:
            if 0 < sizes[given] < most - load:
                heaviest.remove(given)
                group.append(given)
                return True
        for given, taken in itertools.product(offered, {sizes[index]: index for index in group}.values()):
            if 0 < sizes[given] - sizes[taken] < most - load:
                heaviest[heaviest.index(given)], group[group.index(taken)] = taken, given
                return True
    return False


class DiskFiles:
    """Files of known sizes that are filled in place, under `.partial` names."""

    def __init__(self, out: UPath, sizes: dict[str, int]) -> None:
        self.out, self.sizes = out, sizes
        self.partial = {name: (out / f"{name}.partial").path for name in sizes}

    def has_begun(self, name: str) -> bool:
        return os.path.isfile(self.partial[name]) and os.path.getsize(self.partial[name]) == self.sizes[name]

    def create(self) -> None:
        refuse_linked_folders(self.out / "shard")
        self.out.mkdir(parents=True, exist_ok=True)
        for name, size in self.sizes.items():
            if (self.out / name).exists():  # an earlier attempt got as far as `finish`
                replace_file((self.out / name).path, self.partial[name])
            unshare(locate(self.partial[name]))
            with open(self.partial[name], "ab") as file:
                file.truncate(size)

    def write(self, name: str, offset: int, data: memoryview) -> None:
        with open(self.partial[name], "r+b") as file:
            file.seek(offset)
            file.write(data)

    def discard(self) -> None:
        for partial in self.partial.values():
            remove_tree(locate(partial))

    def sync(self) -> None:
        for partial in self.partial.values():
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):  # reusing these pages is faster than finding more, and evicts no input
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        for name, partial in self.partial.items():
            replace_file(partial, (self.out / name).path)
