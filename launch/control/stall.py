"""Ends a driver whose own work has stalled, so that it holds no cluster without limit. Workers have their own watch."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graft.core.progress import Activity, Event, Position, filtered
from graft.launch.control.job_state import Outcome
from graft.launch.failures import RESUME
from graft.launch.hosts import RayHosts
from graft.launch.policy import Limits
from graft.launch.workers.process import WorkerStatus
from graft.launch.workers.watchdog import Watchdog

TICK_SECONDS = 2.0
_WORKING = Activity("working")


@contextmanager
def watch_driver(hosts: RayHosts, limits: Limits, abort: Callable[[Outcome], object]) -> Iterator[None]:
    """Calls `abort` from a thread if the block neither advances a progress bar nor polls its workers for too long."""
    # The driver also waits for nodes and for the network, and those waits have limits of their own.
    quiet_seconds = max(limits.quiet_seconds, Limits().quiet_seconds)
    watchdog = Watchdog(0, limits.model_copy(update={"quiet_seconds": quiet_seconds}), 1, independent=True)
    advanced, ended = threading.Event(), threading.Event()

    def on_event(event: Event) -> bool:
        if isinstance(event, Position):
            advanced.set()
        return True

    def watch() -> None:
        polled_at = hosts.polled_at
        while not ended.wait(TICK_SECONDS):
            has_progress, polled_at = advanced.is_set() or hosts.polled_at != polled_at, hosts.polled_at
            advanced.clear()
            watchdog.tick(TICK_SECONDS)
            watchdog.on_status(WorkerStatus([_WORKING] if has_progress else [], True, time.process_time()))
            if failure := watchdog.stalled():
                cause, fix = f"The driver {failure.reason}", f"{failure.fix} {RESUME}"
                abort(Outcome(state=failure.kind, problems=[(cause, fix)]))
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        with filtered(on_event):
            yield
    finally:
        ended.set()
