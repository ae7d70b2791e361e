"""Reports a running job's progress in OUT, so that it can be watched, and stopped, from any machine."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError, interruption_behind
from graft.core.lease import exit_on_lost_lease
from graft.core.output import on_claim
from graft.core.process import command_started_at
from graft.core.progress import Event, filtered
from graft.core.storage import Json
from graft.core.time_account import accounted_by
from graft.launch.control.job_state import (
    ControllerState,
    DriverState,
    Outcome,
    StateWriter,
    clear_stop_request,
    is_stop_requested,
)
from graft.launch.control.restart import restart_reason
from graft.launch.control.tracker import ProgressTracker, last_driver
from graft.launch.failures import FailureKind, raise_on_sigterm, send_sigterm


class StatusReporter:
    """Runs a job's work in this process, and keeps `driver.json` and the log up to date."""

    def __init__(self, out: UPath, attempt: int = 0) -> None:
        """`attempt` comes from the controller, if the job has one."""
        self.out, self.attempt = out, attempt
        self.started_at = None if attempt else command_started_at()
        state = DriverState(attempt=attempt, out=str(out))
        self.writer = StateWriter(out, state)
        self.tracker = ProgressTracker(state, self.writer.log)
        self.asked_outcome: Outcome | None = None  # once `graft stop` or the controller has asked the work to end

    def run(self, work: Callable[[], Json]) -> Json:
        """Returns the result of `work`. Without a controller, nothing is written until the work claims the folder."""
        with (
            on_claim(self._on_claim),
            filtered(self._on_event),
            accounted_by(self.tracker.account),
            _raising_on_sigterm(),
        ):
            if self.attempt:
                self._start()
            try:
                result = work()
            except BaseException as error:
                interruption = interruption_behind(error)
                if interruption and (outcome := self.asked_outcome):
                    self._end(outcome)
                    raise outcome.error or error from None
                if interruption and isinstance(error, InputError):
                    self._end(Outcome.of(interruption))
                    raise interruption from None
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
        controller = ControllerState.read(self.out)
        if self.attempt and controller:
            self.writer.state.peer_format = controller.peer_format
        self.tracker.resume(last_driver(self.out), controller, self.started_at)
        with suppress(OSError):  # the heartbeat tries again
            self.writer.flush()
        self.writer.start(self._on_heartbeat)

    def _on_heartbeat(self) -> None:
        self.tracker.update_seconds()
        if self.attempt and is_replaced(self.out, self.attempt):
            exit_on_lost_lease(self.out)
        if is_stop_requested(self.out):
            self.asked_outcome = Outcome.stopped()
        elif self.attempt and not self.asked_outcome and (reason := restart_reason(self.out, self.attempt)):
            self.asked_outcome = Outcome.failure(FailureKind.RESIZED, reason)
        if self.asked_outcome:  # the signal is repeated, since a library or a finalizer may swallow the exception
            send_sigterm()

    def abort(self, outcome: Outcome) -> NoReturn:
        """Stores the outcome and ends the process, from another thread than that of the work."""
        self._end(outcome)
        print(outcome.error, file=sys.stderr, flush=True)
        os._exit(JobError.exit_code)

    def _end(self, outcome: Outcome) -> None:
        if self.writer.started:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # there is nothing left to stop
            self.writer.end(outcome, final=not self.attempt)
            self.tracker.update_seconds()
            with suppress(GraftError, OSError):
                self.writer.flush()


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
