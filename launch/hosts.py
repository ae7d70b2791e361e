"""`Hosts` on Ray. Ray starts with the first work, so bad input and finished jobs never wait for it."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graft.core.hosts import Host, Result, Task
from graft.launch.failures import raise_on_sigterm
from graft.launch.policy import Policy
from graft.launch.ray_cluster import JobSize, LocalCluster, RayCluster

if TYPE_CHECKING:
    from graft.launch.workers.supervisor import Supervisor


@contextmanager
def ray_hosts(
    count: int | None = None,
    cluster: RayCluster | None = None,
    policy: Policy | None = None,
    shared_paths: Sequence[str] = (),
) -> Iterator["RayHosts"]:
    """Provides `count` hosts on this machine (one by default), or on the nodes of `cluster` (all by default).

    Before a host gets work, it must see each of the `shared_paths` that this process sees.
    """
    with ExitStack() as cleanup:
        hosts = RayHosts(cluster or LocalCluster(), count, policy or Policy(), shared_paths, cleanup)
        for number in (signal.SIGTERM, signal.SIGINT):
            cleanup.callback(_set_handler, number, signal.getsignal(number))
        _set_handler(signal.SIGTERM, hosts.on_sigterm)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
            _set_handler(signal.SIGINT, hosts.on_ctrl_c)
        yield hosts


@dataclass
class RayHosts:
    cluster: RayCluster
    requested_count: int | None
    policy: Policy
    shared_paths: Sequence[str]
    cleanup: ExitStack
    supervisor: "Supervisor | None" = None

    @property
    def count(self) -> int:
        return self._size().count

    @property
    def cores(self) -> int:
        return self._size().cores

    def together(self, work: Callable[[Host], Result]) -> list[Result]:
        return self.start().together(work)

    def spread(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[tuple[int, Result]]:
        return self.start().spread(work, tasks) if len(tasks) else iter(())

    def start(self) -> "Supervisor":
        """Connects to Ray and reserves the hosts, unless that is done already."""
        if self.supervisor is None:
            layout = self.cleanup.enter_context(self.cluster.start(self.requested_count))
            _set_handler(signal.SIGTERM, self.on_sigterm)  # again, since Ray has installed a handler of its own
            from graft.launch.workers.group import WorkerGroup
            from graft.launch.workers.supervisor import Supervisor

            group = self.cleanup.enter_context(WorkerGroup(layout, self.policy.limits, self.shared_paths))
            self.supervisor = Supervisor(group, self.policy.retries)
        return self.supervisor

    def check_new_hosts(self, check: Callable[[], None]) -> None:
        """Has each host that joins or comes back from now on call `check` before its first work."""
        from graft.launch.workers.process import SerializedFn

        self.start().group.host_check = SerializedFn.of(check)

    @property
    def polled_at(self) -> float | None:
        """When this process last asked its workers for news, by `time.monotonic()`."""
        return self.supervisor.group.last_tick if self.supervisor else None

    def on_sigterm(self, *_: object) -> None:
        if not (self.supervisor and self.supervisor.request_stop()):
            raise_on_sigterm()

    def on_ctrl_c(self, *_: object) -> None:
        if self.supervisor is None:
            raise KeyboardInterrupt
        self.supervisor.on_ctrl_c()

    def _size(self) -> JobSize:
        return self.cluster.size(self.requested_count) or self.start().group.layout.size


def _set_handler(number: int, handler: Any) -> None:
    if threading.current_thread() is threading.main_thread() and handler is not None:  # None: one set outside Python
        signal.signal(number, handler)
