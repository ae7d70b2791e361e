"""The controller: the process that takes a job through its parts, with as many clusters and drivers as that needs.

It reads a request on stdin, answers on stdout whether it has started, and then runs detached.
"""

import json
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError
from graft.core.lease import InUse, TakenOver, exit_on_lost_lease, hold
from graft.core.output import PRIVATE
from graft.core.process import own_process, survive_lost_terminal
from graft.core.progress import Event, Message, listen, note, warn
from graft.core.storage import Json, is_folder, locate
from graft.launch import environment
from graft.launch.clusters import backend_from
from graft.launch.clusters.backend import Backend, Driver, Report, State
from graft.launch.clusters.this_machine import ThisMachine
from graft.launch.control.job_state import (
    SILENT_SECONDS,
    ControllerRequest,
    ControllerState,
    DriverState,
    JobRecord,
    Outcome,
    StateWriter,
    clear_stop_request,
    is_stop_requested,
    other_job_error,
    request_stop,
    unfinished_controller,
)
from graft.launch.control.log import LogLine
from graft.launch.failures import RESUME, FailureKind, RetryKey
from graft.launch.polling import poll_until, retry_forever
from graft.launch.ssh.wheel import code_digest

FIRST_HEARTBEAT_SECONDS = 1800  # for a running driver's first heartbeat: a batch job does its setup first
_ENTRY = ["-m", "graft.launch.control.detach"]

LeaseCheck = Callable[[], None]  # raises TakenOver once another controller has the job


class BucketGone(Exception):
    """The job's bucket was deleted, so nothing can be stored or reported. The cluster is still released."""


class Controller:
    """Keeps all that it knows in `state`, and stores that before it acts, so that it may be killed at any moment."""

    def __init__(self, state: ControllerState, check_lease: LeaseCheck | None) -> None:
        self.state, self.check_lease = state, check_lease
        self.request, self.out = state.request, state.request.job.path
        self.services: Collection[str] = ()
        self.writer = StateWriter(self.out, state)
        self.writer.flush()

    @classmethod
    def new(
        cls,
        request: ControllerRequest,
        attempt: int,
        check_lease: LeaseCheck | None = None,
        cluster_name: str | None = None,
    ) -> "Controller":
        state = ControllerState(request=request, part=request.parts[0], attempt=attempt, cluster_name=cluster_name)
        return cls(state, check_lease)

    @classmethod
    def adopt(cls, state: ControllerState, check_lease: LeaseCheck | None = None) -> "Controller":
        """Takes over the job of a controller that has died."""
        line = LogLine(f"The controller on {state.host} has died. A new one has adopted the job.", "warning")
        controller = cls(state, check_lease)
        controller.writer.log.add(line)
        return controller

    def run(self, services: Collection[str] = ()) -> None:
        """Sees the job to its end. Drivers on the cluster get the credentials of these `services`."""
        self.services = services
        listen(self._on_event)
        self.writer.start(self._on_heartbeat)
        try:
            outcome = self._run_parts()
        except Exception as error:
            outcome = Outcome.of(error)
            if not isinstance(error, GraftError):
                warn(traceback.format_exc())
        self.writer.end(outcome, final=True)
        self._store()

    def _run_parts(self) -> Outcome:
        parts = self.request.parts
        while True:
            part = self.state.part
            outcome = self._run_on_cluster() if part == "cluster" else self._run_attempts(ThisMachine(), "")
            if outcome.state != "finished" or part == parts[-1]:
                return outcome
            self._store(part=parts[parts.index(part) + 1], attempt=self.state.attempt + 1)

    def _run_on_cluster(self) -> Outcome:
        backend, persistent = _backend_of(self.request), self.request.persistent_cluster
        assert backend
        name = self.state.cluster_name
        if not name:
            existing = retry_forever(backend.names)
            name = persistent if persistent and persistent in existing else self.request.job.cluster_name
            self._store(cluster_name=name)
        try:
            return self._run_attempts(backend, name)
        finally:
            if name == persistent:
                note(f"The cluster {name} stays up, until `graft cluster down`.")
            elif backend.makes_clusters:
                self._show_wait(f"Releasing the cluster {name}.")
                retry_forever(partial(self._release, backend, name))

    def _run_attempts(self, backend: Backend, name: str) -> Outcome:
        while True:
            job = self.request.job.model_copy(update={"part": self.state.part, "attempt": self.state.attempt})
            driver = job.driver(*self._variables(backend)) if name else job.driver({}, {})
            attempt = Attempt(backend, name, driver, job, self._show_wait)
            outcome = attempt.run()
            if outcome.retry_key is None:
                return outcome
            self._spend_retry(outcome.retry_key, outcome.problems[0][0], attempt.useful_seconds)

    def _variables(self, backend: Backend) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the open and the secret variables of a driver on the cluster."""
        shown = environment.settings() | backend.driver_variables()
        if backend.has_own_graft:
            shown[environment.EXPECTED_CODE] = code_digest()
        hidden = {name: value for name, value in os.environ.items() if name.startswith(environment.HIDDEN_SETTING)}
        return shown, environment.secrets(self.services) | hidden

    def _spend_retry(self, key: RetryKey, cause: str, useful_seconds: float) -> None:
        """Counts one more retry, or raises if none is left. An attempt that made progress resets the counts."""
        state, backend = self.state, _backend_of(self.request)
        allowed = getattr((backend or ThisMachine()).retries, key)
        in_a_row = {} if useful_seconds > state.useful_seconds else state.retries_in_a_row
        count = in_a_row.get(key, 0) + 1
        if count > allowed:
            fix = f"Correct the cause. {RESUME}"
            if backend:
                fix += f" To allow more retries, raise `retries.{key}` in the cluster file."
            raise JobError(f"The job has used all {allowed} retries after {key}. {cause}", fix)
        warn(f"{cause}\nStarting again: retry {count} of {allowed} after {key}.")
        self._store(
            attempt=state.attempt + 1,
            retries_in_a_row=in_a_row | {key: count},
            useful_seconds=max(useful_seconds, state.useful_seconds),
            **{key: getattr(state, key) + 1},
        )

    def _release(self, backend: Backend, name: str) -> None:
        with suppress(GraftError):  # an unreachable bucket must not keep a cluster up
            self._exit_if_replaced()
        backend.down(name)

    def _on_heartbeat(self) -> None:
        self._exit_if_replaced()
        if ControllerState.read(self.out) is None:  # else the job would start over, and hold a cluster for nobody
            warn(f"{self.out} was deleted, so its job stops.")
            request_stop(self.out)

    def _exit_if_replaced(self) -> None:
        """Exits if another machine has adopted the job, as while a laptop slept. Its cluster has the same name."""
        try:
            if self.check_lease:
                self.check_lease()
        except TakenOver:
            exit_on_lost_lease(self.out)

    def _show_wait(self, reason: str | None) -> None:
        if reason and reason != self.state.waiting_for:
            note(reason)
        self.state.waiting_for = reason

    def _store(self, **changes: object) -> None:
        """Changes fields of the state all at once, since the heartbeat may store it at any time, and stores it."""
        self.state = self.writer.state = self.state.model_copy(update=changes)
        retry_forever(self._exit_if_replaced, (OSError, GraftError))
        retry_forever(self._flush, (OSError, GraftError))

    def _flush(self) -> None:
        try:
            self.writer.flush()
        except FileNotFoundError:  # only a bucket that was itself deleted takes no files
            raise BucketGone from None

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Message):
            self.writer.log.add(LogLine.of(event))


@dataclass
class Attempt:
    """One driver, as the controller sees it: it gets a cluster, starts the driver, watches it, and cleans up."""

    backend: Backend
    cluster_name: str
    driver: Driver
    job: JobRecord
    show_wait: Callable[[str | None], None]
    driver_state: DriverState | None = None  # once this driver has written one
    stopping: bool = False
    heartbeat_deadline: float | None = None  # by this machine's clock, so that no two clocks need to agree

    @property
    def useful_seconds(self) -> float:
        return self.driver_state.useful_seconds if self.driver_state else 0

    def run(self) -> Outcome:
        try:
            started = poll_until(self._try_to_start, self.backend.poll_seconds)
            return started if isinstance(started, Outcome) else poll_until(self._poll, self.backend.poll_seconds)
        finally:
            retry_forever(self._clean_up)
            self.show_wait(None)

    def _try_to_start(self) -> Outcome | bool | None:
        """Returns True once the driver is submitted, an outcome if it never will be, and else None."""
        self._read_state()
        if self.driver_state:  # an earlier controller started it
            return True
        if self.stopping:
            return Outcome.stopped()
        cluster = self.backend.up(self.cluster_name)
        if cluster.state == State.ENDED:
            return _cluster_lost(cluster)
        self.show_wait(cluster.detail or None)
        if cluster.state != State.RUNNING:
            return None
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
        if report.state == State.RUNNING:
            self.show_wait(None)
            self.heartbeat_deadline = self.heartbeat_deadline or time.monotonic() + FIRST_HEARTBEAT_SECONDS
            if time.monotonic() <= self.heartbeat_deadline:
                return None
            return stored or _driver_crashed(f"has been silent for over {SILENT_SECONDS} seconds.")
        self.heartbeat_deadline = None
        if report.state != State.WAITING:
            return self._explain_exit(stored, report)
        self.show_wait(report.detail or None)
        if stored and stored.retry_key is None:
            return stored
        if self.stopping and not (self.driver_state and self.driver_state.is_alive()):
            return Outcome.stopped()
        return None

    def _explain_exit(self, stored: Outcome | None, driver: Report) -> Outcome:
        if stored and stored.state in ("finished", FailureKind.REFUSED, FailureKind.CHECK_FAILED, FailureKind.STOPPED):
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

    def _clean_up(self) -> None:
        state = self.backend.state(self.cluster_name).state
        if state == State.RUNNING:
            self.backend.cancel(self.cluster_name, self.driver)
        elif state == State.ENDED:
            self.backend.down(self.cluster_name)

    def _read_state(self) -> None:
        try:
            state, self.stopping = DriverState.read(self.job.path), is_stop_requested(self.job.path)
        except GraftError as error:  # which would end the job, though the driver may be healthy
            raise ConnectionError(error.cause) from None
        if state and state.attempt == self.job.attempt and state != self.driver_state:
            self.driver_state, self.heartbeat_deadline = state, time.monotonic() + SILENT_SECONDS


def _cluster_lost(cluster: Report) -> Outcome:
    return Outcome.failure(FailureKind.INTERRUPTED, f"The cluster was lost. {cluster.detail}".strip())


def _driver_crashed(how: str) -> Outcome:
    return Outcome.failure(FailureKind.CRASHED, f"The driver {how}")


def _backend_of(request: ControllerRequest) -> Backend | None:
    # A controller that `graft stop` starts has no secret `setup`, and runs none.
    settings, _ = environment.restore_secrets(request.cluster_settings, os.environ)
    return backend_from(settings, "the cluster file") if settings else None


def start_controller(
    request: ControllerRequest, services: Collection[str], secret_settings: dict[str, str], here: bool = False
) -> None:
    """Starts a controller, and returns once it holds the job. It adopts an unfinished one. Secrets go by its stdin."""
    backend = _backend_of(request)
    given: Json = {"request": request.to_json(), "services": list(services), "variables": secret_settings}
    if backend and backend.controller != "local" and not here:
        from graft.launch.ssh.install import run_controller_on

        accounts = environment.secrets([*services, *backend.services])
        given |= {"variables": environment.settings() | accounts | secret_settings, "code": code_digest()}
        done = run_controller_on(backend.controller, backend.controller_extra, _ENTRY, json.dumps(given).encode())
    else:
        done = subprocess.run([sys.executable, "-P", *_ENTRY], input=json.dumps(given).encode(), capture_output=True)
    if not done.stdout.strip():
        stderr = environment.redact_secrets(done.stderr.decode(errors="replace").strip()[-1000:])
        raise JobError(f"The controller did not start: {stderr}", "Correct that, and run the same command again.")
    if error := Outcome.model_validate(json.loads(done.stdout.splitlines()[-1])).error:
        raise error


def main() -> None:
    survive_lost_terminal()
    given = json.load(sys.stdin)
    environment.set_variables(given["variables"])
    with own_process(), ExitStack() as leases:
        try:
            if "code" in given and given["code"] != code_digest():
                cause = f"The controller's machine, {socket.gethostname()}, has other graft code than this one."
                raise InputError(cause, "Install the same graft there, or name no Python in `controller`.")
            controller = _new_or_adopting_controller(ControllerRequest.model_validate(given["request"]), leases)
        except (GraftError, OSError) as error:
            return _answer(Outcome.of(error))
        _answer(Outcome(state="finished"))
        if controller:
            controller.run(given["services"])


def _new_or_adopting_controller(request: ControllerRequest, leases: ExitStack) -> Controller | None:
    """Returns the job's controller, or None if another process is that already, or the job has just ended."""
    out = request.job.path
    with suppress(OSError):
        os.chdir(request.job.directory)
    if not is_folder(out / PRIVATE):
        cause = f"The controller's machine, {socket.gethostname()}, cannot see {out}."
        raise InputError(cause, "Write to a bucket, or use `controller: local`.")
    check_lease, earlier = poll_until(partial(_try_to_hold, out, leases), retry_on=())
    if earlier and not earlier.outcome:
        if earlier.request.digest != request.digest:
            raise other_job_error(out)
        return Controller.adopt(earlier, check_lease) if check_lease else None
    if earlier and earlier.request.job.launched_at == request.job.launched_at:
        return None
    clear_stop_request(out)
    return Controller.new(request, earlier.attempt + 1 if earlier else 1, check_lease, _abandoned_cluster(request))


def _abandoned_cluster(request: ControllerRequest) -> str | None:
    """Returns the cluster that a dead controller left up before its folder was moved. Nothing else would release it."""
    earlier = ControllerState.read_stored(request.job.path)
    if not earlier or earlier.outcome or earlier.is_alive():
        return None
    with suppress(GraftError):
        is_copy = ControllerState.read_stored(locate(earlier.folder)) is not None  # then the cluster is the original's
        if not is_copy and earlier.request.cluster_settings == request.cluster_settings:
            return earlier.cluster_name
    return None


def _try_to_hold(out: UPath, leases: ExitStack) -> tuple[LeaseCheck | None, ControllerState | None] | None:
    """Tries to take the controller's lease. Returns its check, if it got it, and the last controller's state.

    Returns None while another controller is starting or ending.
    """
    try:
        check_lease = leases.enter_context(hold(out / PRIVATE / "controller"))
    except InUse:
        running = unfinished_controller(out)
        return (None, running) if running else None
    return check_lease or (lambda: None), ControllerState.read(out)


def _answer(outcome: Outcome) -> None:
    """Prints the outcome of starting, and closes the streams, for which the starting process waits."""
    with suppress(OSError):
        print(json.dumps(outcome.to_json()), flush=True)
    devnull = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(devnull, stream)


if __name__ == "__main__":
    main()
