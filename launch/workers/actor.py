"""The Ray actor of one host. The work runs in another process, so the actor can always report on it, and kill it."""

import fcntl
import os
import signal
import socket
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from ray.util import get_node_ip_address

from graft import __version__
from graft.core.errors import InputError
from graft.core.progress import Activity, Event
from graft.core.tpu_devices import describe_holders, wait_for_release
from graft.launch.environment import DEVICE_VARIABLES
from graft.launch.failures import Failure, FailureKind, classify_exit, fatal
from graft.launch.ssh.wheel import code_digest
from graft.launch.workers.process import Call, ForkServer, Heartbeat, SerializedFn, WorkerStatus

POLL_SECONDS = 0.25
TPU_LOCK_FILE = "/tmp/libtpu_lockfile"
KERNEL_COUNTERS = Path("/proc/vmstat")


@dataclass(frozen=True)
class RuntimeEnv:
    """What a worker inherits from the driver."""

    directory: str
    environment: dict[str, str]
    import_path: list[str] | None
    code: str | None  # the digest of its graft, if the worker may have another
    version: str = __version__


@dataclass(frozen=True)
class WorkerReady:
    address: str
    port: int  # a free one, in case this host is the coordinator

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


class HostActor:
    def __init__(self, host: int, runtime_env: RuntimeEnv, has_tpu: bool) -> None:
        self.host, self.runtime_env, self.has_tpu = host, runtime_env, has_tpu
        self.fork_server: ForkServer | None = None
        self.worker: WorkerHandle | None = None
        self.imports: list[str] = []
        for name in DEVICE_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(runtime_env.environment)
        with suppress(FileNotFoundError):  # a job that names only buckets does not need it
            os.chdir(runtime_env.directory)
        signal.signal(signal.SIGTERM, lambda *_: self.terminate())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # Ray's daemons may have it blocked

    def prepare(self, function: SerializedFn, shared_paths: list[str]) -> WorkerStatus:
        """Checks this host, starts a worker if there is none, and gives it the function."""
        address = get_node_ip_address()
        if error := self._check(shared_paths, f"Host {self.host} ({address})"):
            return WorkerStatus(outcome=fatal(self.host, error))
        self.worker = self.worker or self._start_worker()
        self.worker.send(function)
        with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
            return WorkerStatus(outcome=WorkerReady(address, free.getsockname()[1]))

    def run(self, call: Call) -> WorkerStatus:
        assert self.worker
        self.worker.send(call)
        return self.poll()

    def poll(self) -> WorkerStatus:
        assert self.worker
        return self._with_hardware_facts(self.worker.status(POLL_SECONDS), self.worker.pid)

    def terminate(self) -> None:
        if self.worker:
            self.worker.terminate()

    def kill_worker(self) -> WorkerStatus:
        """Kills the worker, and returns its last status once it has gone."""
        worker, self.worker = self.worker, None
        if not worker:
            return WorkerStatus()
        self.imports = worker.imports
        return self._with_hardware_facts(worker.kill(), worker.pid)

    def _with_hardware_facts(self, status: WorkerStatus, worker_pid: int | None) -> WorkerStatus:
        """Adds this host's address to a hardware failure, and the processes that hold its chips."""
        failure = status.outcome
        if not isinstance(failure, Failure) or failure.kind is not FailureKind.BAD_HARDWARE:
            return status
        holders = describe_holders(worker_pid)
        reason = failure.reason if holders in failure.reason else f"{failure.reason} {holders}"
        return replace(status, outcome=replace(failure, reason=reason, address=get_node_ip_address()))

    def _start_worker(self) -> "WorkerHandle":
        if not self.fork_server or self.fork_server.process.poll() is not None:
            self.fork_server = ForkServer(self.host, self.runtime_env.import_path or sys.path)
        if self.has_tpu:
            wait_for_release()
            clear_tpu_lock()
        return WorkerHandle(self.host, self.fork_server, self.imports)

    def _check(self, shared_paths: list[str], name: str) -> InputError | None:
        if self.runtime_env.version != __version__:
            cause = f"{name} has graft {__version__}, and the head node has {self.runtime_env.version}."
            return InputError(cause, "Install the same version on every node.")
        if self.runtime_env.code and self.runtime_env.code != code_digest():
            return InputError(
                f"{name} has other graft code than the head node.", "Install the same graft on every node."
            )
        if missing := [path for path in shared_paths if not os.path.exists(path)]:
            fix = "Keep the job's files in a bucket, or on a disk that every node has at the same path."
            return InputError(f"{name} cannot see {', '.join(missing[:5])}.", fix)
        return None


class WorkerHandle:
    """The actor's handle on a worker: it gathers the worker's messages and CPU time, and finds out why it exited."""

    def __init__(self, host: int, fork_server: ForkServer, imports: list[str]) -> None:
        self.host, self.fork_server, self.imports = host, fork_server, imports
        self.pid: int | None = None
        self.heartbeat = self.terminated = False
        self.outcome: object = None
        self.events: deque[Event | Activity] = deque()
        self.done = threading.Event()  # there is an outcome, or the worker has exited
        self.exit_failure: Failure | None = None
        self.oom_kills = deque([_count_oom_kills()], maxlen=10)  # at the latest heartbeats; older kills hit others
        self.stderr_start = os.fstat(2).st_size
        self.connection = fork_server.fork(imports)
        self.sender = ThreadPoolExecutor(1)  # a frozen worker reads nothing, and must not block the actor
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def send(self, message: object) -> None:
        self.sender.submit(self.connection.send, message)

    def status(self, timeout: float) -> WorkerStatus:
        """Returns what is new, after waiting up to `timeout` seconds for an outcome."""
        outcome = None
        if self.exit_failure or self.done.wait(timeout):
            self.done.clear()
            outcome, self.outcome = self.outcome or self.exit_failure, None
        heartbeat, self.heartbeat = self.heartbeat, False
        events = [self.events.popleft() for _ in range(len(self.events))]
        return WorkerStatus(events, heartbeat, self._cpu_seconds(), self.terminated, outcome)

    def terminate(self) -> None:
        self.terminated = True
        self._signal(signal.SIGTERM)

    def kill(self) -> WorkerStatus:
        """Kills the worker, and returns its last status once it has gone."""
        status = self.status(0)
        if self.pid:
            self._signal(signal.SIGKILL)
            self.fork_server.process.send_signal(signal.SIGCONT)  # in case it is the server that froze
        else:
            self.fork_server.process.kill()
        self.listener.join()
        self.sender.shutdown(cancel_futures=True)
        self.connection.close()
        return status

    def _signal(self, number: int) -> None:
        if self.pid and not self.exit_failure:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _listen(self) -> None:
        self.fork_server.wait_for_handover()
        with suppress(EOFError, OSError):
            while True:
                self._on_message(self.connection.recv())
        code = self.fork_server.exit_code()
        oom_killer_ran = _count_oom_kills() > self.oom_kills[0]
        self.exit_failure = classify_exit(self.host, code, _stderr_tail(self.stderr_start), oom_killer_ran)
        self.done.set()

    def _on_message(self, message: object) -> None:
        if isinstance(message, Heartbeat):
            is_first = self.pid is None
            self.pid, self.imports, self.heartbeat = message.pid, message.imported, True
            if is_first and self.terminated:  # SIGTERM came before there was a process to send it to
                self._signal(signal.SIGTERM)
            self.terminated |= message.terminated
            self.oom_kills.append(_count_oom_kills())
        elif isinstance(message, Event | Activity):
            self.events.append(message)
        else:
            self.outcome = message
            self.done.set()

    def _cpu_seconds(self) -> float:
        try:
            times = psutil.Process(self.pid or self.fork_server.process.pid).cpu_times()
        except psutil.Error:
            return 0
        return times.user + times.system


def clear_tpu_lock(path: str = TPU_LOCK_FILE) -> None:
    """Removes the libtpu lock file that a killed worker has left, unless a running process holds it."""
    with suppress(OSError), open(path, "rb+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)


def _count_oom_kills() -> int:
    """How many processes Linux has killed for lack of memory, also under a container's limit."""
    lines = KERNEL_COUNTERS.read_text(encoding="ascii").splitlines() if KERNEL_COUNTERS.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))


def _stderr_tail(start: int) -> list[str]:
    """The last lines of the stderr that a worker shares with its actor. Native code aborts without an exception."""
    if not os.path.isfile("/proc/self/fd/2"):
        return []
    with open("/proc/self/fd/2", encoding="utf-8", errors="replace") as file:
        file.seek(start)
        return list(deque((line.strip()[:300] for line in file if line.strip() and not line.startswith(":")), maxlen=8))
