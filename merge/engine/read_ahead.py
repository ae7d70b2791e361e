"""Brings local inputs into the page cache shortly before they are merged, so that the disk works while the CPU does."""

import os
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import ClassVar

import psutil

from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import tiling
from graft.weights.dtypes import BITS
from graft.weights.reader import Checkpoint

if sys.platform == "linux":
    import resource

THREADS = 8  # an SSD needs several requests at once
MAX_LEAD_BYTES = 1 << 30
COLD_BLOCKS = 1024  # of 512 bytes, read from a disk since the last part. Writing causes a few


class ReadAhead:
    """Stays some way ahead of a task. It starts once the process has had to read from a disk, and only on Linux."""

    _blocks_read: ClassVar[int] = 0  # by this process, when a task last looked

    def __init__(self, work: Iterable[tuple[TensorPlan, range]], checkpoints: Sequence[Checkpoint], pool: Executor):
        """`work` gives the task's tensors in order, each with its parts."""
        self._parts = ((plan, part) for plan, parts in work for part in parts)
        self._checkpoints, self._pool, self._lock = checkpoints, pool, threading.Lock()
        self._lead = min(MAX_LEAD_BYTES, psutil.virtual_memory().available // 4)
        self._needed, self._requested, self._is_cold = 0.0, 0.0, False
        self._loading: dict[tuple[str, int], Future[None]] = {}

    def wait_for(self, plan: TensorPlan, part: int) -> None:
        """Returns when a part may be read. Page faults in a mapped block would read the disk more slowly."""
        with self._lock:
            self._needed += _part_bytes(plan)
            if sys.platform == "linux" and not self._is_cold:
                before, ReadAhead._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
                self._is_cold = self._blocks_read > before + COLD_BLOCKS
            while self._is_cold and self._requested < self._needed + self._lead and (work := next(self._parts, None)):
                self._requested += _part_bytes(work[0])
                if self._requested >= self._needed:
                    self._loading[work[0].output.name, work[1]] = self._pool.submit(self._load, *work)
            loading = self._loading.pop((plan.output.name, part), None)
        if loading:
            loading.result()

    def _load(self, plan: TensorPlan, part: int) -> None:
        """Sends a part to /dev/null, which copies nothing. Unlike `posix_fadvise`, it fills the cache's large pages."""
        start, stop = tiling(plan).span(part)
        with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:  # the merge itself reports any error
            for source in plan.sources:
                place = self._checkpoints[source.model].on_disk(source.tensor.name)
                if place and source.token_ids is None and (file := place[0].held_open()):
                    size = BITS[source.tensor.dtype] // 8
                    os.sendfile(null.fileno(), file.fileno(), place[1] + start * size, (stop - start) * size)


def _part_bytes(plan: TensorPlan) -> float:
    return plan.input_bytes / max(1, tiling(plan).parts)
