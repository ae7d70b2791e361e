"""Keeps the devices busy: a step starts before the metrics of the one before it have been fetched."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from graft.core.progress import begin
from graft.trainer.data import Batch
from graft.trainer.train_step import StepMetrics, TrainState


@dataclass(frozen=True)
class StepResult:
    metrics: StepMetrics | None  # on the host. None for a step that was skipped
    seconds: float  # since the step before it ended, or since the devices were last left idle on purpose
    data_wait: float  # for how long this host's devices have waited for batches since the last result


@dataclass(frozen=True)
class _StartedStep:
    asked_at: float  # for its batch
    batch_at: float
    fetched: Future[tuple[StepMetrics | None, float]]


class StepQueue:
    """The steps of one stage that have started, and whose results have not been taken yet."""

    def __init__(self, train_step: Callable[..., tuple[TrainState, StepMetrics]], batches: Iterator[Batch]) -> None:
        self._train_step, self._batches = train_step, batches
        self._started: deque[_StartedStep] = deque()
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="metrics")
        self._free_at = 0.0  # when the devices could have begun the oldest step in the queue
        self._data_wait = 0.0
        self._is_warm = False

    def __len__(self) -> int:
        return len(self._started)

    def start(self, state: TrainState, learning_rate: float, skip: bool) -> TrainState:
        """Starts a step on the next batch, and returns the state that it will give. `state` is used up."""
        begin("reading data", brief=self._is_warm)
        asked_at = time.perf_counter()
        batch, batch_at, metrics = next(self._batches), time.perf_counter(), None
        if not self._started:
            self._free_at, self._data_wait = asked_at, batch_at - asked_at
        self._begin_activity()
        if not skip:
            state, metrics = self._train_step(state, batch, np.float32(learning_rate))
        self._started.append(_StartedStep(asked_at, batch_at, self._fetcher.submit(_fetch, metrics)))
        return state

    def finish(self) -> StepResult:
        """Waits for the oldest step."""
        self._begin_activity()
        metrics, ended_at = self._started.popleft().fetched.result()
        if self._started:  # reading the next batch has cost nothing for as long as this step ran
            self._data_wait += max(0, self._started[0].batch_at - max(self._started[0].asked_at, ended_at))
        result = StepResult(metrics, ended_at - self._free_at, self._data_wait)
        self._free_at, self._data_wait = ended_at, 0
        self._is_warm |= metrics is not None
        return result

    def close(self) -> None:
        self._fetcher.shutdown(wait=False, cancel_futures=True)  # a step may be waiting for a host that has gone

    def _begin_activity(self) -> None:
        begin("taking a step" if self._is_warm else "taking a first step", brief=self._is_warm)


def _fetch(metrics: StepMetrics | None) -> tuple[StepMetrics | None, float]:
    return jax.device_get(metrics), time.perf_counter()


class MaxOverHosts:
    """Takes the maximum of some numbers over all hosts after each step. Every host makes the same calls.

    The exchange runs on the devices, behind the step that is under way. So its result is given by the next call.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._devices, self._one_row_each = mesh.size, NamedSharding(mesh, P(mesh.axis_names))
        self._max = jax.jit(partial(jnp.max, axis=0), out_shardings=NamedSharding(mesh, P()))
        self._pending: deque[jax.Array] = deque()

    def __call__(self, *values: float, wait: bool) -> list[float]:
        """Returns the sum of the results that no call has given yet. With `wait`, this call's is among them."""
        if jax.process_count() == 1:
            return list(values)
        begin("waiting for the other hosts", brief=True)
        row, total = np.array([values], np.float32), np.zeros(len(values))
        rows = jax.make_array_from_callback((self._devices, len(values)), self._one_row_each, lambda _: row)
        self._pending.append(self._max(rows))
        while len(self._pending) > (0 if wait else 1):
            total += jax.device_get(self._pending.popleft())
        return total.tolist()
