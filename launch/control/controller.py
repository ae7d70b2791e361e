"""The controller: the process that takes a job through its parts, with as many clusters and drivers as that needs.

It reads a request on stdin, answers on stdout whether it has started, and then runs detached.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError, TransientError
from graft.core.lease import InUse, TakenOver, exit_on_lost_lease, hold
from graft.core.output import PRIVATE
from graft.core.process import own_process, survive_lost_terminal
from graft.core.progress import Event, Message, listen, note, warn
from graft.core.storage import Json, is_folder, locate
from graft.launch import environment
from graft.launch.clusters import HIDDEN_NOTIFY, backend_from
from graft.launch.clusters.backend import Backend, Driver, Report, State, Workload
from graft.launch.clusters.this_machine import ThisMachine
from graft.launch.control.attempt import CUT_SHORT, Attempt
from graft.launch.control.job_state import (
    ControllerRequest,
    ControllerState,
    JobRecord,
    Outcome,
    StateWriter,
    clear_stop_request,
    other_job_error,
    request_stop,
    unfinished_controller,
)
from graft.launch.control.log import LogLine
from graft.launch.control.notify import NotifyEvent, notify
from graft.launch.control.timeline import launch_timeline, marked
from graft.launch.failures import RESUME, FailureKind, RetryKey
from graft.launch.policy import Policy
from graft.launch.polling import poll_until, retry_forever
from graft.launch.ssh.wheel import code_digest

_ENTRY = ["-m", "graft.launch.control.detach"]
_END_EVENTS: dict[str, NotifyEvent] = {
    "finished": "finished",
    FailureKind.STOPPED: "stopped",
    FailureKind.DEADLINE: "deadline",
}

LeaseCheck = Callable[[], None]  # raises TakenOver once another controller has the job


class BucketGone(Exception):
    """The job's bucket was deleted, so nothing can be stored or reported. The cluster is still released."""


class Controller:
    """Keeps all that it knows in `state`, and stores that before it acts, so that it may be killed at any moment."""

    def __init__(self, state: ControllerState, check_lease: LeaseCheck | None) -> None:
        self.state, self.check_lease = state, check_lease
        self.request, self.out = state.request, state.request.job.path
        self.services: Collection[str] = ()
        self.ran_at: float | None = time.monotonic()  # when a driver last ran; None once `notify` has told of the wait
        self.notifications: list[threading.Thread] = []
        self.writer = StateWriter(self.out, state)
        self.writer.flush()

    @classmethod
    def new(
        cls,
        request: ControllerRequest,
        attempt: int,
        check_lease: LeaseCheck | None = None,
        cluster_name: str | None = None,
        earlier: ControllerState | None = None,
    ) -> "Controller":
        timeline, ended_at = (earlier.timeline, earlier.updated_at) if earlier else ([], 0)
        state = ControllerState(request=request, part=request.parts[0], attempt=attempt, cluster_name=cluster_name)
        state.timeline = launch_timeline(timeline, ended_at, request.job.launched_at)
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
        self.state.waiting_for = None
        self.writer.end(outcome, final=True)
        try:
            self._store()
        finally:
            message = f"The job in {self.out} has ended. {outcome.error}" if outcome.error else None
            self._notify(_END_EVENTS.get(outcome.state, "failed"), message or f"The job in {self.out} has finished.")

    def wait_for_notifications(self) -> None:
        """Waits for `notify` commands, and logs those that failed. The job's lease need not be held."""
        for thread in self.notifications:
            thread.join()
        with suppress(GraftError, OSError):
            self.writer.log.flush()

    def _run_parts(self) -> Outcome:
        parts = self.request.parts
        while True:
            part = self.state.part
            outcome = self._run_on_cluster() if part == "cluster" else self._run_attempts(ThisMachine(), "")
            if outcome.state != "finished" or part == parts[-1]:
                return outcome
            self._next_attempt(part=parts[parts.index(part) + 1])

    def _run_on_cluster(self) -> Outcome:
        backend, persistent = _backend_of(self.request), self.request.persistent_cluster
        assert backend
        name = self.state.cluster_name
        if not name:
            existing = retry_forever(backend.names)
            name = persistent if persistent and persistent in existing else self.request.job.cluster_name
            self._store(cluster_name=name)
        try:
            outcome = self._run_attempts(backend, name)
        finally:
            if name == persistent and time.time() < backend.wrap_up_time:
                note(f"The cluster {name} stays up, until `graft cluster down`.")
            elif backend.makes_clusters:
                self._show_wait(f"Releasing the cluster {name}.")
                retry_forever(partial(self._release, backend, name))
        if outcome is CUT_SHORT and not backend.is_login_node:
            self._next_attempt()
            return self._run_attempts(ThisMachine(), "")  # a driver that starts so late only exports
        return outcome

    def _run_attempts(self, backend: Backend, name: str) -> Outcome:
        while True:
            self.state.timeline = [*self.state.timeline, (time.time(), "setup")]
            retry_forever(partial(backend.assign, name, self._workload(name)), (OSError, TransientError))
            driver_for = partial(self._driver_for, backend, name)
            attempt = Attempt(backend, name, self._job(), self._driver(backend, name), driver_for, self._on_report)
            outcome = attempt.run()
            self._show_wait(None)
            if outcome.state is FailureKind.RESIZED:
                self._next_attempt()
            elif outcome.retry_key:
                self._spend_retry(outcome.retry_key, outcome.problems[0][0], attempt.useful_seconds)
            else:
                return outcome

    def _workload(self, name: str) -> Workload:
        job, is_persistent = self.request.job, name == self.request.persistent_cluster
        members = tuple(self.state.members)
        is_merge = job.command in ("merge", "search")
        return Workload(self.out, self.request.hours, is_merge, job.hosts, members, is_persistent)

    def _job(self) -> JobRecord:
        state, job = self.state, self.request.job
        changes: Json = {"part": state.part, "attempt": state.attempt, "nodes": state.nodes or job.nodes}
        if (backend := _backend_of(self.request)) and backend.deadline:
            changes["policy"] = backend.model_dump(include=set(Policy.model_fields))
        return job.model_copy(update=changes)

    def _driver(self, backend: Backend, name: str) -> Driver:
        return self._job().driver(*self._variables(backend)) if name else self._job().driver({}, {})

    def _driver_for(self, backend: Backend, name: str, cluster: Report) -> Driver:
        """Returns the driver for a cluster that has come up, once the state says which hosts it gets."""
        self._show_wait(cluster.detail or None)
        if cluster.members:
            self._store(members=list(cluster.members), nodes=cluster.hosts)
        return self._driver(backend, name)

    def _next_attempt(self, **changes: object) -> None:
        self._store(attempt=self.state.attempt + 1, members=[], nodes=None, **changes)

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
        after = key.replace("_", " ")
        if count > allowed:
            fix = f"Correct the cause. {RESUME}"
            if backend:
                fix += f" To allow more retries, raise `retries.{key}` in the cluster file."
            raise JobError(f"The job has used all {allowed} retries after {after}. {cause}", fix)
        warn(f"{cause}\nStarting again: retry {count} of {allowed} after {after}.")
        self._next_attempt(
            retries_in_a_row=in_a_row | {key: count},
            useful_seconds=max(useful_seconds, state.useful_seconds),
            **{key: getattr(state, key) + 1},
        )

    def _release(self, backend: Backend, name: str) -> None:
        with suppress(GraftError):  # an unreachable bucket must not keep a cluster up
            self._exit_if_replaced()
        backend.down(name)

    def _on_heartbeat(self) -> None:
        self._notify_of_long_wait()  # first, since the bucket may be what the job waits for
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

    def _notify_of_long_wait(self) -> None:
        seconds = Policy(**self.request.job.policy).limits.notify_seconds
        if self.ran_at is not None and time.monotonic() - self.ran_at >= seconds:
            self.ran_at, reason = None, self.state.waiting_for or "See `graft logs`."
            self._notify("waiting", f"The job in {self.out} has waited for {seconds / 60:.0f} minutes. {reason}")

    def _notify(self, event: NotifyEvent, message: str) -> None:
        if command := os.environ.get(HIDDEN_NOTIFY):
            self.notifications.append(notify(command, event, str(self.out), message))

    def _on_report(self, report: Report) -> None:
        self._show_wait(report.detail or None)
        self.state.timeline = marked(self.state.timeline, "queue" if report.queued else "setup")
        if report.state == State.RUNNING:
            self.ran_at = time.monotonic()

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


def _backend_of(request: ControllerRequest) -> Backend | None:
    # A controller that `graft stop` starts has no secret `setup`, and runs none.
    settings, _ = environment.restore_secrets(request.cluster_settings, os.environ)
    return backend_from(settings, "the cluster file").for_launch(request.job.launched_at) if settings else None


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
            leases.close()  # so that a slow `notify` command delays no new job
            controller.wait_for_notifications()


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
    return Controller.new(
        request, earlier.attempt + 1 if earlier else 1, check_lease, _abandoned_cluster(request), earlier
    )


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
