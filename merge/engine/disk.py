"""Reads plain tensors of local files from inside the kernels, so that threads do not wait for each other's Python.

The files are read and not mapped. A mapped file that is cut short kills the process, and its pages count as memory.
A read that is small enough to stay in the CPU's cache costs little more.
"""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from graft.merge.engine.floats import F32, KINDS
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.methods.jit import kernel
from graft.weights.reader import Checkpoint
from graft.weights.sources import OpenFile

PREAD, DESCRIPTOR, OFFSET, KIND = range(4)  # the columns of `DiskInputs.places`


@dataclass(frozen=True)
class DiskInputs:
    """Where one tensor lies in each input."""

    files: list[OpenFile]
    places: np.ndarray  # int64 [inputs, 4]

    @staticmethod
    def of(plan: TensorPlan, checkpoints: Sequence[Checkpoint]) -> "DiskInputs | None":
        """Returns None unless each input's values lie in a local file, in the output's order."""
        if not _pread_address() or plan.remaps_tokens:
            return None
        files, places = [], []
        for source in plan.sources:
            place = checkpoints[source.model].on_disk(source.tensor.name)
            if not place or source.tensor.dtype not in KINDS or not (file := place[0].held_open()):
                return None
            files.append(file)
            places.append((_pread_address(), file.fileno(), place[1], KINDS[source.tensor.dtype]))
        return DiskInputs(files, np.array(places, np.int64))

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()


@cache
def _pread_address() -> int:
    """Returns 0 on Windows, which has no `pread`. Kernels call it by address, as a missing name would stop them all."""
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0 if hasattr(os, "pread") else 0


@intrinsic
def _pread(context: Any, address: Any, descriptor: Any, buffer: Any, size: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = ir.FunctionType(ir.IntType(64), [argument.type for argument in arguments[1:]])
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return numba.int64(numba.int64, numba.int32, numba.uint64, numba.int64, numba.int64), generate


@kernel
def read_row(place: np.ndarray, start: int, count: int, row: np.ndarray) -> bool:
    """Reads values of one input into `row` (uint16). Returns False if it fails: `Checkpoint` can then say why."""
    size = 4 if place[KIND] == F32 else 2
    if count * size > row.nbytes:
        return False
    offset = place[OFFSET] + start * size
    return _pread(place[PREAD], place[DESCRIPTOR], row.ctypes.data, count * size, offset) == count * size


@kernel
def read_rows(places: np.ndarray, start: int, count: int, block: np.ndarray) -> bool:
    """Reads the same values of each input into its row of `block`."""
    for i in range(len(places)):  # noqa: SIM110 (numba has no generator expressions)
        if not read_row(places[i], start, count, block[i]):
            return False
    return True
