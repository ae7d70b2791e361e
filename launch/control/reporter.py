"""Reports a running job's progress in OUT, so that it can be watched, and stopped, from any machine."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from upath import UPath

from graft.core.errors import GraftError
from graft.core.lease import exit_on_lost_lease
from graft.core.output import on_claim
from graft.core.progress import Display, Event, Lines, Message, Position, Restart, filtered
from graft.core.storage import Json
from graft.launch.control.job_state import (
    ControllerState,
    DriverState,
    Outcome,
    StateWriter,
    clear_stop_request,
    is_stop_requested,
)
from graft.launch.control.log import LogLine, LogWriter
from graft.launch.failures import follows_interruption, raise_on_sigterm, send_sigterm
from graft.pipeline.events import StageBegins


class StatusReporter:
    """Runs a job's work in this process, and keeps `driver.json` and the log up to date."""

    def __init__(self, out: UPath, attempt: int = 0, launched_at: float | None = None) -> None:
        """`attempt` and `launched_at` come from the controller, if the job has one."""
        self.out, self.attempt, self.launched_at = out, attempt, launched_at
        state = DriverState(attempt=attempt, out=str(out))
        self.writer = StateWriter(out, state)
        self.tracker = ProgressTracker(state, self.writer.log)
        self.stopping = False

    def run(self, work: Callable[[], Json]) -> Json:
        """Returns the result of `work`. Without a controller, nothing is written until the work claims the folder."""
        with on_claim(self._on_claim), filtered(self._on_event), _raising_on_sigterm():
            if self.attempt:
                self._start()
            try:
                result = work()
            except BaseException as error:
                if self.stopping and follows_interruption(error):
                    outcome = Outcome.stopped()
                    self._end(outcome)
                    raise outcome.error or error from None
                self._end(Outcome.of(error))
                raise
            self._end(Outcome(state="finished", result=result))
            return result

    def _on_claim(self, path: UPath) -> None:
        if not self.writer.started and str(path) == str(self.out):
            clear_stop_request(path)
            self._start()

    def _on_event(self, event: Event) -> bool:
        self.tracker.on_event(event)
        return True

    def _start(self) -> None:
        self.tracker.resume(DriverState.read(self.out), self.launched_at or time.time())
        with suppress(OSError):  # the heartbeat tries again
            self.writer.flush()
        self.writer.start(self._on_heartbeat)

    def _on_heartbeat(self) -> None:
        self.tracker.update_seconds()
        if self.attempt and is_replaced(self.out, self.attempt):
            exit_on_lost_lease(self.out)
        if self.stopping or is_stop_requested(self.out):
            self.stopping = True  # the signal is repeated, since a library or a finalizer may swallow the exception
            send_sigterm()

    def _end(self, outcome: Outcome) -> None:
        if self.writer.started:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # there is nothing left to stop
            self.writer.end(outcome, final=not self.attempt)
            self.tracker.update_seconds()
            with suppress(GraftError, OSError):
                self.writer.flush()


class ProgressTracker:
    """Turns a job's events into its log, and into the figures that `graft status` shows.

    Time is useful while some progress bar gets further than it has been in this attempt or an earlier one.
    """

    def __init__(self, state: DriverState, log: LogWriter) -> None:
        self.state, self._log = state, log
        self._bars = Display(Lines(lambda text: log.add(LogLine(text))))
        self._open_bars: list[str] = []
        self._last_advance = self._started = time.monotonic()
        self._earlier_seconds = 0.0
        self._warming_up = False

    def resume(self, earlier: DriverState | None, launched_at: float) -> None:
        """Continues the counts of an earlier driver, if there was one."""
        state = self.state
        if earlier is None:
            earlier = DriverState()
        elif not earlier.outcome or earlier.outcome.state != "finished":
            state.restarts += 1
        if state.step is None:
            state.step, state.steps, state.loss = earlier.step, earlier.steps, earlier.loss
        state.restarts += earlier.restarts
        state.useful_seconds += earlier.useful_seconds
        state.furthest = dict(earlier.furthest)
        self._earlier_seconds, self._started = earlier.seconds_until_now(launched_at), time.monotonic()
        self.update_seconds()

    def update_seconds(self) -> None:
        self.state.seconds = self._earlier_seconds + time.monotonic() - self._started

    def on_event(self, event: Event) -> None:
        if isinstance(event, Position):
            self._bars.show(event)
            self._count_useful_time(event)
            self._update_position(event)
        elif isinstance(event, Message):
            self._log.add(LogLine.of(event))
        if isinstance(event, Restart):
            self.state.restarts += 1
        elif isinstance(event, StageBegins):
            self.state.stage, self.state.position = event.name, None

    def _count_useful_time(self, position: Position) -> None:
        state, now = self.state, time.monotonic()
        key = f"{state.stage}/{position.label}"
        furthest = dict(state.furthest)  # a copy, as the heartbeat's thread reads the state
        if position.label not in self._open_bars:
            self._open_bars.append(position.label)
            self._warming_up = position.unit == "steps"  # the first step compiles
        elif not position.closed:
            if position.done > furthest.get(key, 0):
                furthest[key] = position.done
                if not self._warming_up:
                    state.useful_seconds += now - self._last_advance
            self._warming_up = False
        elif position.done >= position.total:  # a later bar of this name is other work
            furthest.pop(key, None)
        state.furthest = furthest
        if not position.closed:
            self._last_advance = now

    def _update_position(self, position: Position) -> None:
        if position.label == self._open_bars[0]:  # the other bars are parts of this one
            self.state.position = {
                "label": position.label,
                "done": position.done,
                "total": position.total,
                "unit": position.unit,
                "eta_seconds": self._bars.seconds_left(position.label),
            }
        if position.unit == "steps":
            self.state.steps, self.state.step = int(position.total), int(position.done)
            loss = position.metrics.get("loss")
            if loss is not None and math.isfinite(loss):  # JSON has no NaN
                self.state.loss = float(loss)
        if position.closed:
            self._open_bars.remove(position.label)


def is_replaced(out: UPath, attempt: int) -> bool:
    """Whether the controller has given this attempt up, as it does when it loses contact with a cluster."""
    controller = ControllerState.read(out)
    return controller is None or controller.outcome is not None or controller.attempt != attempt


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise Interrupted. Work that can save first installs a handler of its own."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, raise_on_sigterm)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
