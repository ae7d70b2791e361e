"""What happens after each step. Every host runs each hook, so that they act together."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
from upath import UPath

from graft.core.errors import Interrupted, JobError
from graft.core.progress import Bar, begin, note, warn
from graft.core.storage import Json
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.config import CheckpointConfig
from graft.trainer.devices import on_any_host
from graft.trainer.metrics import MetricsLog
from graft.trainer.train_step import TrainState

Hook = Callable[[int, TrainState, Json], None]  # of the step, the state after it, and its metrics


@dataclass
class LogMetrics:
    """Adds MFU and ETA to the step's metrics, then shows and logs them."""

    bar: Bar
    log: MetricsLog | None
    peak_tokens_per_second: float | None
    first: tuple[int, float] | None = None  # this attempt's first step, and when it ended

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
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
class StopWhenDiverged:
    """Stops the run after `limit` non-finite steps in a row."""

    limit: int
    checkpoints: CheckpointManager
    streak: list[int] = field(default_factory=list)

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if metrics["loss"] is not None:
            self.streak.clear()
        elif metrics["skipped"] == "non-finite":
            self.streak.append(step)
            warn(f"Step {step} has a non-finite loss or gradient, so it was skipped.")
        if len(self.streak) >= self.limit:
            begin("saving")
            self.checkpoints.wait_on_all_hosts()
            raise JobError(
                f"Steps {self.streak[0]} to {step} were all non-finite. The last good checkpoint is intact.",
                f"If the data is at fault, add `skip_steps: [[{self.streak[0]}, {step}]]`, or a wider span, and run "
                "again. Otherwise start a new run with a lower learning rate.",
            )


@dataclass
class SaveCheckpoint:
    """Saves every so many steps or minutes, at the end, and on SIGTERM."""

    config: CheckpointConfig
    checkpoints: CheckpointManager
    log: MetricsLog | None
    last_step: int
    got_sigterm: Callable[[], bool]
    saved_at: float = field(default_factory=time.monotonic)
    due: bool = False

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if not self.checkpoints.busy:
            self.checkpoints.wait()  # a failed save is reported now, not at the next one
        minutes, steps = self.config.every_minutes, self.config.every_steps
        late = minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes
        begin("waiting for the other hosts", brief=True)
        late, terminated = on_any_host(late, self.got_sigterm())
        self.due |= late or terminated or (steps is not None and step % steps == 0)
        # Weights that give non-finite steps may be ruined, and must not push good checkpoints out.
        if step == self.last_step or (self.due and metrics.get("skipped") != "non-finite"):
            begin("saving")
            if self.log:
                self.log.flush()
            self.checkpoints.save(step, state)
            self.saved_at, self.due = time.monotonic(), False
        if terminated and step < self.last_step:
            begin("saving")
            self.checkpoints.wait_on_all_hosts()
            saved = "" if self.due else ", which is saved"
            raise Interrupted(f"Stopped by SIGTERM after step {step}{saved}.", "Run the same command to resume.")


@dataclass
class Profile:
    """Traces up to three steps, after a first one that warms up."""

    folder: UPath
    first_step: int
    last_step: int

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if step == self.first_step < self.last_step:
            begin("profiling")
            jax.profiler.start_trace(str(self.folder))
        elif self.first_step < step == min(self.first_step + 3, self.last_step):
            begin("profiling")
            jax.profiler.stop_trace()
            note(f"Wrote a trace to {self.folder}. Open it with XProf or TensorBoard.")


@contextmanager
def catch_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether SIGTERM has come during the block."""
    received = threading.Event()
    # Only the main thread can handle signals, and a handler that was set outside Python could not be put back.
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is None:
        yield received.is_set
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received.is_set
    finally:
        signal.signal(signal.SIGTERM, previous)
