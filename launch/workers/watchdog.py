"""Tells a frozen or stalled worker from a slow one."""

from collections import defaultdict, deque

from graft.core.progress import Activity, Message
from graft.launch.failures import Failure, FailureKind
from graft.launch.policy import Limits
from graft.launch.workers.process import WorkerStatus

SLACK = 10  # a wait may be this many times as long as the longest recent one in the same activity
BUSY_CPU_SECONDS, BUSY_WITHIN_SECONDS = 0.1, 5  # a process that only waits uses far less
BUSY_GROWTH = 4  # the most that stalls in a row multiply `busy_seconds` by


class Watchdog:
    """Times one host's call. Time passes only in `tick`, so a supervisor that was itself suspended blames no worker."""

    def __init__(self, host: int, limits: Limits, timeout_scale: float, independent: bool) -> None:
        """`timeout_scale` multiplies the progress timeouts. An `independent` task gets longer while it is busy."""
        self.host, self.limits, self.timeout_scale, self.independent = host, limits, timeout_scale, independent
        self.activity = Activity("working" if independent else "starting")
        self.activities_begun = 0
        self.recent_waits: dict[str, deque[float]] = defaultdict(lambda: deque([0.0], maxlen=50))
        self.since_answer = self.since_alive = self.since_progress = self.since_cpu = 0.0
        self.since_work = 0.0  # since progress, or since an independent task used the CPU
        self.cpu_seconds = 0.0

    def tick(self, seconds: float) -> None:
        self.since_answer += seconds
        self.since_alive += seconds
        self.since_progress += seconds
        self.since_work += seconds
        self.since_cpu += seconds

    def on_status(self, status: WorkerStatus) -> None:
        self.since_answer = 0
        busy = self._is_busy(status.cpu_seconds)
        if status.heartbeat or busy:  # native code may hold the GIL, and so stop the heartbeat, for a long time
            self.since_alive = 0
        if busy and self.independent:  # a host that waits for its peers may spin
            self.since_work = 0
        for event in status.events:
            if not isinstance(event, Message):
                self.recent_waits[self.activity.name].append(self.since_work)
                self.since_progress = self.since_work = 0
            if isinstance(event, Activity):
                self.activity = event
                self.activities_begun += 1

    def frozen(self) -> Failure | None:
        if self.since_alive - self.since_answer <= self.limits.frozen_seconds:
            return None
        return Failure(self.host, FailureKind.FROZEN, f"froze: it sent no heartbeat for {self.since_alive:.0f} s.")

    def stalled(self) -> Failure | None:
        key = "step_seconds" if self.activity.brief else "quiet_seconds"
        longest_recent = max(self.recent_waits[self.activity.name])
        timeout = self.timeout_scale * max(getattr(self.limits, key), SLACK * longest_recent)
        if self.since_work - self.since_answer <= timeout:
            key, busy_timeout = "busy_seconds", min(self.timeout_scale, BUSY_GROWTH) * self.limits.busy_seconds
            if self.since_progress - self.since_answer <= max(timeout, busy_timeout):
                return None
        reason = f"stalled: it made no progress for {self.since_progress:.0f} s while {self.activity.name}."
        fix = f"If it is only slow, raise `limits.{key}` in the cluster file."
        return Failure(self.host, FailureKind.STALLED, reason, fix=fix)

    def _is_busy(self, cpu_seconds: float) -> bool:
        if abs(cpu_seconds - self.cpu_seconds) < BUSY_CPU_SECONDS:
            return False
        busy = self.since_cpu < BUSY_WITHIN_SECONDS
        self.cpu_seconds, self.since_cpu = cpu_seconds, 0
        return busy


def find_timeouts(watchdogs: list[Watchdog]) -> list[Failure]:
    """Finds the hosts that are frozen or stalled.

    Hosts that work together wait for each other. So all must have stalled, and the one furthest behind is named.
    """
    if frozen := [failure for each in watchdogs if (failure := each.frozen())]:
        return frozen
    behind_first = sorted(watchdogs, key=lambda each: each.activities_begun)
    stalled = [failure for each in behind_first if (failure := each.stalled())]
    if all(each.independent for each in watchdogs):
        return stalled
    return stalled[:1] if len(stalled) == len(watchdogs) else []
