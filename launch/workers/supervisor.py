"""Runs work on a worker group, and restarts it after a failure for as long as the retries allow."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graft.core.errors import BadHardware, Interrupted, JobError
from graft.core.hosts import Host, Result, Task
from graft.core.progress import Restart, emit, note, warn
from graft.launch.failures import RESUME, Failure, FailureKind, RetryKey, root_cause, sigterm_error
from graft.launch.policy import Retries
from graft.launch.workers.actor import WorkerReady
from graft.launch.workers.group import EventRelay, WorkerGroup
from graft.launch.workers.process import SerializedFn

GRACE_SECONDS = 1  # for the root cause of a peer's error to be reported
TIMEOUT_GROWTH, MAX_TIMEOUT_SCALE = 4, 16  # with each stall in a row, and in all
BUSY_DEVICE_PAUSE = 5  # seconds for another process to release the accelerators
NETWORK_PAUSES = (15, 60, 300)  # seconds for a network to recover: one pause for each of the default retries


class Supervisor:
    def __init__(self, group: WorkerGroup, retries: Retries) -> None:
        self.group, self.retries = group, retries
        self.hosts = range(group.layout.size.count)
        self.can_save = False
        self.stopping = False
        self.got_ctrl_c = False
        self.relay = EventRelay(every_host=False, warned=set())  # of the latest call

    def request_stop(self) -> bool:
        """Asks running work to save and stop, and returns whether it will. Safe in a signal handler."""
        self.stopping |= self.can_save
        return self.stopping

    def on_ctrl_c(self) -> None:
        """Asks running work to save and stop. If none can, or at the second call, it raises KeyboardInterrupt."""
        if self.got_ctrl_c or not self.request_stop():
            raise KeyboardInterrupt
        self.got_ctrl_c = True

    def together(self, work: Callable[[Host], Result]) -> list[Result]:
        """Runs `work` on all hosts at once. If one fails, all start again."""
        self.group.slices.check_whole()
        relay, function = self._new_relay(every_host=False), SerializedFn.of(work)
        budget = RestartBudget(self.retries, "Starting all hosts again", len(self.hosts))
        self.group.needs_every_host = True
        self.group.restore_layout()
        self.group.kill_workers(self.hosts, relay)  # JAX initializes once in a process
        while True:
            furthest = dict(relay.furthest)
            try:
                outcomes = self._attempt(function, budget.timeout_scale)
            finally:
                self.can_save = False
                late_failures = self.group.kill_workers(self.hosts, relay)
                relay.close_bars()
            failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]
            if self.stopping:
                raise self._stop_error(failures, late_failures)
            if not failures:
                return [outcomes[host] for host in self.hosts]
            if relay.furthest != furthest:
                budget.reset()
            budget.spend(root_cause(failures + late_failures))

    def spread(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[tuple[int, Result]]:
        """Gives each free host the next task, and yields (task index, result). Only a failed task starts again.

        The task of a lost host goes to another one. A host that comes back, or a node that joins, gets tasks too.
        """
        group, relay, function = self.group, self._new_relay(every_host=True), SerializedFn.of(work)
        group.needs_every_host = False
        pending = deque(range(len(tasks)))
        assigned = {host: pending.popleft() for host in self.hosts if pending and not group.is_lost(host)}
        budgets: dict[int | None, RestartBudget] = defaultdict(  # by task; None is for hosts that have none
            lambda: RestartBudget(self.retries, "Starting its task again", len(self.hosts))
        )

        def run_next(host: int) -> None:
            if host not in assigned and pending:
                assigned[host] = pending.popleft()
            if host in assigned:
                index, environment = assigned[host], group.slices.single_host_env()
                group.run(host, tasks[index], environment, budgets[index].timeout_scale, independent=True)

        try:
            while assigned or pending:
                for host in group.hosts() if pending else assigned:
                    if host not in group.calls:
                        group.prepare(host, function)
                for host, outcome in group.wait(relay):
                    if isinstance(outcome, WorkerReady):
                        run_next(host)
                    elif isinstance(outcome, Failure):
                        failure = root_cause([outcome, *group.kill_workers([host], relay)])
                        self._on_task_failure(failure, budgets[assigned.get(host)], host in assigned)
                        if host in assigned and group.is_lost(host):  # also if SIGTERM came first, and is the cause
                            pending.appendleft(assigned.pop(host))
                    else:
                        index = assigned.pop(host)
                        run_next(host)  # before the caller spends time on the result
                        yield index, outcome
        except (Exception, GeneratorExit):
            if relay is self.relay:
                group.kill_workers(assigned, relay)
            raise
        finally:
            relay.close_bars()

    def _on_task_failure(self, failure: Failure, budget: "RestartBudget", has_task: bool) -> None:
        """Counts a failure in `spread` against the budget, or leaves out a late host that is unfit."""
        host, is_lost = failure.host, failure.kind is FailureKind.LOST
        is_extra, is_refusal = host not in self.hosts, failure.kind.retry_key is None
        if (is_extra and (is_lost or not has_task)) or (is_refusal and self.group.can_leave_out(host)):
            # If the fault is the task's, another host will meet it too.
            warn(f"A node that joined late is left out. {failure.error.cause if failure.error else failure}")
            self.group.leave_out(host)
        elif has_task or not is_lost:
            budget.spend(failure)

    def _stop_error(self, failures: list[Failure], late_failures: list[Failure]) -> BaseException:
        """Returns what ends a job that was asked to stop, after saying whether it has saved."""
        if failures:
            cause = root_cause(failures + late_failures)
            if not cause.preempted and not cause.error:
                warn(f"The job may not have saved as it stopped. {cause}")
        error = next((failure.error for failure in failures if failure.error), None)
        if not self.got_ctrl_c or (error and not isinstance(error, Interrupted)):
            return error or sigterm_error()
        if error:
            note(f"{error.cause} {error.mend}")
        return KeyboardInterrupt()

    def _new_relay(self, every_host: bool) -> EventRelay:
        self.group.kill_workers(self.group.calls, self.relay)  # an earlier iterator may not have been closed
        self.relay = EventRelay(every_host, self.relay.warned)
        return self.relay

    def _attempt(self, function: SerializedFn, timeout_scale: float) -> dict[int, Any]:
        for host in self.hosts:
            self.group.prepare(host, function)
        ready = self._gather()
        if any(isinstance(outcome, Failure) for outcome in ready.values()):
            return ready
        count, first = len(self.hosts), ready[0]
        self.can_save = True
        for host in self.hosts:
            argument = Host(host, count, first.endpoint if count > 1 else None, ready[host].address)
            environment = self.group.slices.multislice_env(host, first.address)
            self.group.run(host, argument, environment, timeout_scale, independent=False)
        return self._gather()

    def _gather(self) -> dict[int, Any]:
        """Waits for every host's outcome. After a failure, returns those that have come in."""
        outcomes: dict[int, Any] = {}
        deadline, sigterm_sent = float("inf"), False
        while self.group.calls and time.monotonic() < deadline:
            if self.stopping and not sigterm_sent:
                again = " Press Ctrl-C again to end at once." if self.got_ctrl_c else ""
                note(f"Asking the hosts to save and stop.{again}")
                self.group.terminate()
                sigterm_sent = True
            for host, outcome in self.group.wait(self.relay):
                outcomes[host] = outcome
                if isinstance(outcome, Failure):
                    deadline = min(deadline, time.monotonic() + _seconds_for_peers(outcome))
        return outcomes


class RestartBudget:
    """Counts the failures in a row of one task, or of one run on all hosts."""

    def __init__(self, retries: Retries, action: str, host_count: int) -> None:
        self.retries, self.action, self.host_count = retries, action, host_count
        self.failures: list[Failure] = []
        self.timeout_scale = 1  # what stalled may only have been slow, so the next attempt gets longer

    def reset(self) -> None:
        self.failures.clear()

    def spend(self, failure: Failure) -> None:
        """Announces the restart, or raises the error that ends the job."""
        key = _restart_key(failure)
        if key is None:
            assert failure.error
            if self.host_count > 1 and not failure.error_names_host:
                failure.error.cause = f"Host {failure.host}: {failure.error.cause}"
            raise failure.error
        repeated = any(each.kind is FailureKind.CRASHED and each.reason == failure.reason for each in self.failures)
        self.failures.append(failure)
        streak = [each for each in self.failures if _restart_key(each) == key]
        allowed = getattr(self.retries, key)
        if len(streak) > allowed:
            raise _out_of_retries(streak)
        if failure.kind is FailureKind.STALLED:
            stalls = sum(each.kind is FailureKind.STALLED for each in streak)
            self.timeout_scale = min(TIMEOUT_GROWTH**stalls, MAX_TIMEOUT_SCALE)
        what = f"Host {failure.host} had the same error." if repeated else str(failure)
        count = f"{'preemption' if failure.preempted else 'crash'} {len(streak)} of the {allowed} allowed in a row"
        emit(Restart(f"{what} {self.action} ({count}).", kind=failure.kind, host=failure.host))
        if failure.transient:
            pause = NETWORK_PAUSES[min(len(streak), len(NETWORK_PAUSES)) - 1]
            note(f"Waiting {pause} s for the network first.")
            time.sleep(pause)
        elif failure.kind is FailureKind.BAD_HARDWARE:
            time.sleep(BUSY_DEVICE_PAUSE)


def _restart_key(failure: Failure) -> RetryKey | None:
    """The key under `retries` for a restart on the same hosts. `bad_hardware` counts how often they are replaced."""
    return "crashes" if failure.kind is FailureKind.BAD_HARDWARE else failure.kind.retry_key


def _out_of_retries(streak: list[Failure]) -> JobError:
    first, last = streak[0], streak[-1]
    if last.kind is FailureKind.BAD_HARDWARE:
        addresses = sorted({each.address for each in streak if each.address})
        return BadHardware(str(last), f"{last.fix} {RESUME}", addresses)
    verb = "was preempted" if first.preempted else "failed"
    times = f" {len(streak)} times in a row" if len(streak) > 1 else ""
    cause = f"The job {verb}{times}. {first}"
    if first.stderr_tail:
        cause += " Its last output:" + "".join(f"\n    {line}" for line in first.stderr_tail)
    fix = "To try more often, raise `retries.preemptions` in the cluster file." if first.preempted else first.fix
    return JobError(cause, f"{fix} {RESUME}")


def _seconds_for_peers(failure: Failure) -> float:
    """How long to wait for the other hosts' outcomes after this failure."""
    if failure.kind is FailureKind.INTERRUPTED and failure.error:  # it has saved, and they may still be saving
        return float("inf")
    return GRACE_SECONDS if failure.kind is FailureKind.CRASHED or failure.is_secondary else 0
