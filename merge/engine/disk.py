"""Fetches a block of every input from local files in one call, so that threads do not wait for each other's Python.

Where it is safe, the block is mapped from the page cache and not copied. Each thread maps over its previous block,
because mapped pages count as memory.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from graft.merge.engine.floats import F32, KINDS
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.methods.jit import kernel
from graft.weights.reader import Checkpoint
from graft.weights.sources import OpenFile

_DESCRIPTOR, _OFFSET, _VALUE_BYTES = range(3)  # the columns of `DiskInputs.places`
_PREAD, _MMAP, _MADVISE, _FCNTL = range(4)  # in `_c_functions`
# Linux's numbers. Blocks are mapped only under a lease, which no other system has.
_PROT_READ, _MAP_SHARED, _MAP_PRIVATE, _MAP_FIXED, _MAP_ANONYMOUS = 1, 1, 2, 0x10, 0x20
_MADV_POPULATE_READ, _F_GETLEASE, _F_RDLCK = 22, 1025, 0

_windows = threading.local()


class Block(NamedTuple):
    """The same values of each input, as they are stored. Those of input i begin at `halves[i, shifts[i]]`."""

    halves: np.ndarray  # uint16
    shifts: np.ndarray


@dataclass(frozen=True, eq=False)
class DiskInputs:
    """Where one tensor lies in each input."""

    files: list[OpenFile]
    places: np.ndarray  # int64 [inputs, 3]

    @staticmethod
    def of(plan: TensorPlan, checkpoints: Sequence[Checkpoint]) -> "DiskInputs | None":
        """Returns None unless each input's values lie in a local file, in the output's order."""
        if not hasattr(os, "pread") or plan.remaps_tokens:
            return None
        files, places = [], []
        for source in plan.sources:
            place, kind = checkpoints[source.model].on_disk(source.tensor.name), KINDS.get(source.tensor.dtype)
            if not place or kind is None or not (file := place[0].held_open()):
                return None
            files.append(file)
            places.append((file.fileno(), place[1], 4 if kind == F32 else 2))
        return DiskInputs(files, np.array(places, np.int64))

    def read(self, start: int, count: int, halves: np.ndarray) -> bool:
        """Copies values into the rows of `halves`. Returns False if that fails: `Checkpoint` can then say why."""
        return _read(_c_functions(), self.places, start, count, halves)

    def map(self, start: int, count: int) -> Block | None:
        """Maps values until this thread's next call. The files must be leased. Returns None if that fails."""
        width = (count * int(self.places[:, _VALUE_BYTES].max()) // mmap.PAGESIZE + 2) * mmap.PAGESIZE // 2
        size = len(self.files) * width
        if len(getattr(_windows, "room", ())) < size:
            _windows.room = np.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), np.uint16)
        block = Block(_windows.room[:size].reshape(-1, width), np.empty(len(self.files), np.int64))
        is_mapped, _windows.held = getattr(_windows, "held", None) == (self, start, count), None  # by the last pass
        if not _map(_c_functions(), self.places, start, count, mmap.PAGESIZE, is_mapped, *block):
            return None
        _windows.held = self, start, count
        return block

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()


@cache
def _c_functions() -> np.ndarray:
    """Kernels call these by address, since a name that the system lacks would keep them from loading."""
    functions = (getattr(ctypes.CDLL(None), name) for name in ("pread", "mmap", "madvise", "fcntl"))
    return np.array([ctypes.cast(function, ctypes.c_void_p).value for function in functions], np.int64)


def _call_signature(context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(arguments))
        words = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return numba.int64(numba.int64, numba.types.UniTuple(numba.int64, len(arguments))), generate


_call: Any = intrinsic(_call_signature)  # calls a C function whose arguments and result are integers or pointers


@kernel
def _read(functions: np.ndarray, places: np.ndarray, start: int, count: int, halves: np.ndarray) -> bool:
    for i in range(len(places)):
        size, offset = count * places[i, _VALUE_BYTES], places[i, _OFFSET] + start * places[i, _VALUE_BYTES]
        arguments = places[i, _DESCRIPTOR], np.int64(halves[i].ctypes.data), size, offset
        if size > halves[i].nbytes or _call(functions[_PREAD], arguments) != size:
            return False
    return True


@kernel
def _map(
    functions: np.ndarray,
    places: np.ndarray,
    start: int,
    count: int,
    page: int,
    is_mapped: bool,
    halves: np.ndarray,
    shifts: np.ndarray,
) -> bool:
    for i in range(len(places)):
        offset, address = places[i, _OFFSET] + start * places[i, _VALUE_BYTES], np.int64(halves[i].ctypes.data)
        skip, descriptor = offset % page, places[i, _DESCRIPTOR]
        size, shifts[i] = skip + count * places[i, _VALUE_BYTES], skip // 2
        if skip % places[i, _VALUE_BYTES]:
            return False
        if is_mapped:
            continue
        window = address, size, _PROT_READ
        of_file = _MAP_SHARED | _MAP_FIXED, descriptor, offset - skip
        if _call(functions[_MMAP], (*window, *of_file)) != address:
            _call(functions[_MMAP], (*window, _MAP_PRIVATE | _MAP_ANONYMOUS | _MAP_FIXED, -1, 0))  # leaves no hole
            return False
        if np.int32(_call(functions[_MADVISE], (address, size, _MADV_POPULATE_READ))):  # a disk's error shows here
            return False
    for i in range(len(places)):  # last, since a slow disk may have outlasted a writer's wait
        if np.int32(_call(functions[_FCNTL], (places[i, _DESCRIPTOR], _F_GETLEASE))) != _F_RDLCK:
            return False
    return True
