"""What happens after each step. Every host runs each hook, so that they act together."""

import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import jax
from upath import UPath

from graft.core.errors import Interrupted
from graft.core.process import is_own_process
from graft.core.progress import Bar, begin, note, spending
from graft.core.storage import Json
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.config import CheckpointConfig
from graft.trainer.metrics import MetricsLog
from graft.trainer.run_state import RunState
from graft.trainer.step_queue import MaxOverHosts
from graft.trainer.train_step import TrainState

# Running ahead makes a stop wait for up to two more steps. After a longer step than this it would gain next to nothing,
# and the save could miss a preemption's notice.
LONG_STEP_SECONDS = 10
_RESUME = "Run the same command to resume."


class Hook(Protocol):
    def needs_state(self, step: int) -> bool:
        """Whether the next step must wait for this hook. If none says so, `state` is already that of the next step."""

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None: ...


@dataclass
class LogMetrics:
    """Adds the time, MFU and ETA to the step's metrics, then shows and logs them."""

    bar: Bar
    log: MetricsLog | None
    peak_tokens_per_second: float | None
    first: tuple[int, float] | None = None  # this attempt's first step, and when it ended

    def needs_state(self, step: int) -> bool:
        return False

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        metrics["time"] = round(time.time(), 3)
        self.first = self.first or (step, time.monotonic())
        first_step, since = self.first
        if step > first_step:  # by the clock, so that saving and scoring count
            metrics["eta_seconds"] = round((self.bar.total - step) * (time.monotonic() - since) / (step - first_step))
        detail = ""
        if metrics["loss"] is not None:
            speed = metrics["tokens_per_second"]
            detail = f"loss {metrics['loss']:.3f}, {speed:,.0f} tokens/s"
            if self.peak_tokens_per_second:
                metrics["mfu"] = speed / self.peak_tokens_per_second
                detail += f", MFU {metrics['mfu']:.1%}"
        shown = {key: metrics[key] for key in ("loss", "tokens_per_second", "mfu") if metrics.get(key) is not None}
        self.bar.advance(1, detail, metrics=shown)
        if self.log:
            self.log.write(metrics)


@dataclass
class SaveCheckpoint:
    """Saves every so many steps or minutes, at the end, and before it stops for a signal."""

    config: CheckpointConfig
    checkpoints: CheckpointManager
    log: MetricsLog | None
    last_step: int  # of the segment
    ends_run: bool
    is_milestone: Callable[[int], bool]
    signals: Collection[int]  # those that have come
    on_any_host: MaxOverHosts
    saved_at: float = field(default_factory=time.monotonic)
    due: bool = False
    stopping: bool = False
    has_long_steps: bool = False

    def needs_state(self, step: int) -> bool:
        return self.due or self.has_long_steps or self._is_scheduled(step)

    def __call__(self, run: RunState, state: TrainState | None, step_seconds: float) -> None:
        """`state` is None if the next step has started. Then a save or a stop that falls due comes after that one."""
        if not self.checkpoints.busy:
            self.checkpoints.wait()  # a failed save is reported now, not at the next one
            self.checkpoints.prune(run.health.healthy_step)
        step, minutes = run.step, self.config.every_minutes
        is_late = minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes
        flags = is_late, bool(self.signals), step_seconds > LONG_STEP_SECONDS
        late, stopping, self.has_long_steps = map(bool, self.on_any_host(*flags, wait=state is not None))
        self.stopping |= stopping
        self.due |= late or stopping or self._is_scheduled(step)
        if state is None:
            return
        # Weights that give non-finite steps may be ruined, and would be no place to resume from.
        if step == self.last_step or (self.due and not run.health.non_finite_streak):
            self._save(run, state)
        if self.stopping and not (self.ends_run and step == self.last_step):
            self._stop(step)

    def _is_scheduled(self, step: int) -> bool:
        every = self.config.every_steps
        return step == self.last_step or self.is_milestone(step) or (every is not None and step % every == 0)

    def _save(self, run: RunState, state: TrainState) -> None:
        if signal.SIGINT in self.signals:
            note(f"Saving step {run.step}. Press Ctrl-C again to stop at once.")
        with spending("save"):
            begin("saving")
            if self.log:
                self.log.flush()
            self.checkpoints.save(run, state)
        self.saved_at, self.due = time.monotonic(), False

    def _stop(self, step: int) -> None:
        with spending("save"):
            begin("saving")
            self.checkpoints.wait_on_all_hosts()
        cause = f"Stopped after step {step}{'' if self.due else ', which is saved'}."
        if signal.SIGINT not in self.signals:
            raise Interrupted(cause, _RESUME)
        note(f"{cause} {_RESUME}")
        raise KeyboardInterrupt


@dataclass
class Profile:
    """Traces up to three steps, after a first one that warms up."""

    folder: UPath
    first_step: int
    last_step: int

    def needs_state(self, step: int) -> bool:
        return step in (self.first_step, self.first_step + 3)

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if step == self.first_step < self.last_step:
            begin("profiling")
            jax.profiler.start_trace(str(self.folder))
        elif self.first_step < step == min(self.first_step + 3, self.last_step):
            begin("profiling")
            jax.profiler.stop_trace()
            note(f"Wrote a trace to {self.folder}. Open it with XProf or TensorBoard.")


@contextmanager
def catch_stop_signals() -> Iterator[Collection[int]]:
    """Holds back SIGTERM and the first Ctrl-C during a block, and yields the set of those that have come."""
    received: set[int] = set()
    # Only the main thread can handle signals, and a handler that was set outside Python could not be put back.
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) is not None}
    if previous.get(signal.SIGINT) is signal.SIG_IGN:  # as for a background job
        del previous[signal.SIGINT]

    def handle(number: int, frame: object) -> None:
        received.add(number)
        if number == signal.SIGINT:  # Python's own handler would wait for a save that is under way
            signal.signal(number, signal.SIG_DFL if is_own_process() else previous[signal.SIGINT])

    with ExitStack() as stack:
        for number in previous:
            stack.callback(signal.signal, number, signal.signal(number, handle))
        yield received
    if signal.SIGINT in received:  # during the last step, which is saved
        raise KeyboardInterrupt
