"""One driver, as the controller sees it: it gets a cluster, starts the driver, watches it, and cleans up."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from graft.core.errors import GraftError
from graft.core.progress import note
from graft.launch.clusters.backend import Backend, Driver, Progress, Report, State
from graft.launch.control.job_state import SILENT_SECONDS, DriverState, JobRecord, Outcome, is_stop_requested
from graft.launch.control.restart import request_restart
from graft.launch.failures import FailureKind
from graft.launch.polling import poll_until, retry_forever

FIRST_HEARTBEAT_SECONDS = 1800  # for a running driver's first heartbeat: a batch job does its setup first
RESTART_SECONDS = 600  # what a start is taken to cost, if this process has not seen one

# The deadline has come, and no driver on the cluster has exported the model.
CUT_SHORT = Outcome(
    state=FailureKind.DEADLINE,
    problems=[
        (
            "The job stopped unfinished, before its deadline. `graft export` makes a model of its newest checkpoint.",
            "To go on, change or remove `deadline` in the cluster file, and run the same command.",
        )
    ],
)
# What a driver reports with these is so, whatever has become of its cluster since.
_FINAL = ("finished", FailureKind.REFUSED, FailureKind.CHECK_FAILED, FailureKind.STOPPED, FailureKind.DEADLINE)


@dataclass
class Attempt:
    backend: Backend
    cluster_name: str
    job: JobRecord
    driver: Driver
    driver_for: Callable[[Report], Driver]  # the driver to start on a cluster that has just come up
    on_report: Callable[[Report], None]

    driver_state: DriverState | None = None  # once this driver has written one
    stopping: bool = False
    is_restarting: bool = False
    # These times are by this machine's clock, so that no two clocks need to agree.
    heartbeat_deadline: float | None = None
    heard_at: float = -math.inf
    set_up_at: float | None = None
    start_seconds: float | None = None  # from the end of the queue to steady progress

    @property
    def useful_seconds(self) -> float:
        return self.driver_state.useful_seconds if self.driver_state else 0

    def run(self) -> Outcome:
        outcome = None
        try:
            started = poll_until(self._try_to_start, self.backend.poll_seconds)
            outcome = started if isinstance(started, Outcome) else poll_until(self._poll, self.backend.poll_seconds)
            return outcome
        finally:
            if outcome is not CUT_SHORT or not self.backend.makes_clusters:  # else the whole cluster goes, at once
                retry_forever(lambda: self._clean_up(outcome))

    def _try_to_start(self) -> Outcome | bool | None:
        """Returns True once the driver is submitted, an outcome if it never will be, and else None."""
        self._read_state()
        if self.driver_state:  # an earlier controller started it
            return True
        if self.stopping:
            return Outcome.stopped()
        if self._is_wrapping_up():
            return CUT_SHORT
        self.set_up_at = self.set_up_at or time.monotonic()
        cluster = self.backend.up(self.cluster_name)
        if cluster.state == State.ENDED:
            return _cluster_lost(cluster)
        if cluster.queued:
            self.set_up_at = None
        if cluster.state != State.RUNNING:
            self.on_report(cluster)
            return None
        self.driver = self.driver_for(cluster)
        if self.backend.driver_state(self.cluster_name, self.driver).state == State.ABSENT:
            self.backend.submit(self.cluster_name, self.driver)
        return True

    def _poll(self) -> Outcome | None:
        """Returns the attempt's outcome, or None while it goes on."""
        report = self.backend.state(self.cluster_name)
        if report.state == State.RUNNING:
            report = self.backend.driver_state(self.cluster_name, self.driver)
        self._read_state()  # after asking the back end, since a driver stores its outcome before it exits
        stored = self.driver_state.outcome if self.driver_state else None
        silence = time.monotonic() - self.heard_at
        is_working = not stored and silence < min(SILENT_SECONDS, self.backend.limits.unreachable_seconds)
        if report.faulty and is_working:  # only the controller cannot reach the hosts
            report = Report(State.WAITING, report.detail)
        if report.state not in (State.RUNNING, State.WAITING):
            return self._explain_exit(stored, report)
        if time.time() >= self.backend.release_time:
            return stored if stored and stored.state in _FINAL else CUT_SHORT
        if report.state == State.RUNNING:
            self.on_report(Report(State.RUNNING))
            return self._watch(stored)
        self.heartbeat_deadline = None
        self.on_report(report)
        if stored and stored.retry_key is None:
            return stored
        if self.stopping and not (self.driver_state and self.driver_state.is_alive()):
            return Outcome.stopped()
        return CUT_SHORT if self._is_wrapping_up() and not is_working else None

    def _watch(self, stored: Outcome | None) -> Outcome | None:
        """Watches a driver whose process lives."""
        self.heartbeat_deadline = self.heartbeat_deadline or time.monotonic() + FIRST_HEARTBEAT_SECONDS
        if time.monotonic() > self.heartbeat_deadline:
            return stored or _driver_crashed(f"has been silent for over {SILENT_SECONDS} seconds.")
        if stored or self.stopping or self.is_restarting or self._is_wrapping_up():
            return None
        if reason := self.backend.improve(self.cluster_name, self._progress()):
            try:
                request_restart(self.job.path, self.job.attempt, reason)
            except GraftError as error:
                raise ConnectionError(error.cause) from None
            note(f"{reason} Asking the job to save.")
            self.is_restarting = True
        return None

    def _progress(self) -> Progress:
        """Only training and merges go on where they stood, so other work has no time left that a restart could cut."""
        position = self.driver_state.position if self.driver_state else None
        resumes = position and (position["unit"] == "steps" or self.job.command in ("merge", "search"))
        seconds = position["eta_seconds"] if position and resumes else None
        if seconds is not None:
            seconds = min(seconds, self.backend.release_time - time.time())
            if self.set_up_at and not self.start_seconds:
                self.start_seconds = time.monotonic() - self.set_up_at
        return Progress(seconds, self.start_seconds or RESTART_SECONDS)

    def _is_wrapping_up(self) -> bool:
        return time.time() >= self.backend.wrap_up_time

    def _explain_exit(self, stored: Outcome | None, driver: Report) -> Outcome:
        if stored and stored.state in _FINAL:
            return stored
        if self.stopping:
            return Outcome.stopped()
        cluster = self.backend.state(self.cluster_name)
        if cluster.state in (State.ENDED, State.ABSENT):
            return _cluster_lost(cluster)
        if stored and stored.state is not FailureKind.CRASHED:
            return stored
        if refusal := Outcome.find_in(driver.detail):
            return refusal
        output = "".join(f"\n    {line}" for line in driver.detail.splitlines())
        return _driver_crashed(f"died. Its last output:{output}" if output else "died.")

    def _clean_up(self, outcome: Outcome | None) -> None:
        state = self.backend.state(self.cluster_name).state
        if state == State.RUNNING:
            self.backend.cancel(self.cluster_name, self.driver)
        if state == State.ENDED:
            self.backend.drop_lost(self.cluster_name)
        elif outcome and outcome.state is FailureKind.BAD_HARDWARE:
            self.backend.drop_faulty(self.cluster_name, outcome.bad_nodes)

    def _read_state(self) -> None:
        try:
            state, self.stopping = DriverState.read(self.job.path), is_stop_requested(self.job.path)
        except GraftError as error:  # which would end the job, though the driver may be healthy
            raise ConnectionError(error.cause) from None
        if state and state.attempt == self.job.attempt and state != self.driver_state:
            self.driver_state, self.heard_at = state, time.monotonic()
            self.heartbeat_deadline = self.heard_at + SILENT_SECONDS


def _cluster_lost(cluster: Report) -> Outcome:
    if cluster.faulty:
        return Outcome.failure(FailureKind.BAD_HARDWARE, f"The hosts do not answer. {cluster.detail}")
    return Outcome.failure(FailureKind.INTERRUPTED, f"The cluster was lost. {cluster.detail}".strip())


def _driver_crashed(how: str) -> Outcome:
    return Outcome.failure(FailureKind.CRASHED, f"The driver {how}")
