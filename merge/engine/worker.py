"""One host's share of a merge. Both kinds of task can be run again after a failure."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from graft.core.storage import is_local
from graft.merge.engine import read_ahead
from graft.merge.engine.passes import Pass, PassResult
from graft.merge.engine.read_ahead import ReadAhead
from graft.merge.engine.reader import TileReader, prefetch
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tensors import TensorResult, copy_tensor, merge_tensor
from graft.merge.engine.tiling import Resources, choose_resources, tiling
from graft.weights.reader import Checkpoint
from graft.weights.writer import Writer

SYNC_BYTES = 8 << 20
UPLOADS_PER_TASK, LEAST_UPLOAD_BYTES = 8, 512 << 10  # nothing is fetched during a task's last upload, so it is small
TENSORS_AHEAD = 2  # whose remote inputs start to arrive while earlier ones are merged

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class MergeWorker:
    """Everything that a host needs to run a task. It is pickled and sent with each one."""

    checkpoints: Sequence[Checkpoint]
    writer: Writer
    seed: int
    absurd_ratio: float
    skip_bad: bool
    memory: int
    cores: int

    def merge_tensors(self, plans: list[TensorPlan]) -> list[TensorResult]:
        """Merges whole tensors. Their passes run back to back, so that later ones find the inputs in the cache."""
        results: list[TensorResult] = []
        unsynced, sync_bytes = 0, SYNC_BYTES
        if not is_local(self.writer.out):
            upload_bytes = sum(plan.output.nbytes for plan in plans) // UPLOADS_PER_TASK
            sync_bytes = min(SYNC_BYTES, max(LEAST_UPLOAD_BYTES, upload_bytes))
        with single_threaded_blas(), _pool(read_ahead.THREADS) as readers:
            work = ((plan, range(tiling(plan).parts)) for plan in plans if not plan.is_copied)
            ahead = ReadAhead(work, self.checkpoints, readers)
            groups = groupby(range(len(plans)), lambda i: self._concurrency(plans[i]))
            for (resources, at_once, is_split), alike in groups:
                with _pool(at_once) as tensors, _pool(resources.threads) as parts:
                    merge = partial(self._merge, parts if is_split else None, resources, ahead, plans)
                    for result in tensors.map(merge, alike):
                        results.append(result)
                        unsynced += plans[len(results) - 1].output.nbytes
                        if unsynced > sync_bytes:  # now, while the other threads work, so that little is left for last
                            self.writer.sync()
                            unsynced = 0
        self.writer.sync()
        return results

    def run_parts(self, task: tuple[TensorPlan, list[np.ndarray], range]) -> PassResult:
        """Runs one pass over some parts of a tensor that is split between tasks."""
        plan, totals, parts = task
        resources = choose_resources(plan, self.memory, self.cores, self.writer.out)
        prefetch(plan, self.checkpoints, tiling(plan).span(parts[0])[0], tiling(plan).span(parts[-1])[1])
        with single_threaded_blas(), _pool(resources.threads) as pool, _pool(read_ahead.THREADS) as readers:
            ahead = ReadAhead([(plan, parts)], self.checkpoints, readers)
            reader = TileReader(plan, self.checkpoints, resources)
            result = self._run(pool, ahead, reader, totals, parts)
        reader.require_unchanged()
        if not result.sums:
            self.writer.sync()
        return result

    def _concurrency(self, plan: TensorPlan) -> tuple[Resources, int, bool]:
        """Returns the resources, how many such tensors at once keep the threads busy, and whether they share each."""
        resources, parts = choose_resources(plan, self.memory, self.cores, self.writer.out), tiling(plan).parts
        if parts <= 1:
            return resources, resources.threads, False
        return resources, min(resources.threads + 1, math.ceil(4 * resources.threads / parts)), True

    def _merge(
        self, pool: Executor | None, resources: Resources, ahead: ReadAhead, plans: list[TensorPlan], index: int
    ) -> TensorResult:
        if any(checkpoint.remote_bytes for checkpoint in self.checkpoints):
            for soon in plans[index : index + 1 + TENSORS_AHEAD]:
                prefetch(soon, self.checkpoints, 0, soon.output.size)
        plan = plans[index].unpacked()
        if plan.is_copied:
            return copy_tensor(plan, self.checkpoints, self.writer)
        whole = TileReader(plan, self.checkpoints, resources)

        def run(current: TensorPlan, totals: list[np.ndarray]) -> PassResult:
            reader = whole if current is plan else TileReader(current, self.checkpoints, resources)
            return self._run(pool, ahead, reader, totals)

        result = merge_tensor(plan, run, self.absurd_ratio, self.skip_bad)
        whole.require_unchanged()
        return result

    def _run(
        self,
        pool: Executor | None,
        ahead: ReadAhead,
        reader: TileReader,
        totals: list[np.ndarray],
        parts: range | None = None,
    ) -> PassResult:
        this = Pass(reader, totals, self.writer, self.seed)

        def over(part: int) -> PassResult:
            if parts or this.is_first:  # a later pass over a whole tensor finds it in the cache
                ahead.wait_for(reader.plan, part)
            return this.over(part)

        if not pool:  # on one thread, the next pass finds the tensor still mapped
            return over(0)
        results = in_order(pool, over, parts or range(reader.tiling.parts), reader.resources.threads + 1)
        return PassResult.joined(results)


def single_threaded_blas() -> AbstractContextManager[object]:
    """Keeps BLAS from starting threads of its own beside the worker's."""
    return _thread_pools().limit(limits=1)


@cache  # finding the libraries takes milliseconds
def _thread_pools() -> Any:
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    from threadpoolctl import ThreadpoolController

    if not was_set:  # the import sets it, and a Python caller's environment must stay as it was
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    return ThreadpoolController()


@contextmanager
def _pool(threads: int) -> Iterator[Executor]:
    """A thread pool that drops its queue on an error or Ctrl-C."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """Like `pool.map`, but no more than `ahead` results wait in memory."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
