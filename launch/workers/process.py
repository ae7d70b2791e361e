"""A host's worker process, and the fork server that starts it. Neither imports Ray.

JAX initializes once in a process, so each training attempt needs a new worker. A forked one need not import JAX again.
"""

import ctypes
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from graft.core.process import own_process, survive_lost_terminal
from graft.core.progress import Activity, Event, listen, watch
from graft.launch.failures import classify_exception

HEARTBEAT_SECONDS = 0.5
# These take seconds to import and start no device. Once a worker has used one, the fork server imports it too.
PRELOADED_MODULES = ("graft.trainer.train", "tensorboardX", "graft.merge.engine.worker")

PR_SET_PDEATHSIG, PR_SET_NAME = 1, 15
_MACOS_MAY_FORK = {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}  # or looking up the proxy settings aborts a worker


@dataclass(frozen=True)
class SerializedFn:
    """A function to run. Only the worker unpickles it, since that has the variables that libraries read on import."""

    pickled: bytes

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "SerializedFn":
        return cls(cloudpickle.dumps(function))


@dataclass(frozen=True)
class Call:
    """One call of the function that the worker got last."""

    argument: bytes
    environment: dict[str, str]
    check: SerializedFn | None = None  # to call first, with no argument


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    imported: list[str]  # those of PRELOADED_MODULES that the worker has imported
    terminated: bool  # SIGTERM has come since the last heartbeat, and the work has a handler for it


@dataclass(frozen=True)
class WorkerStatus:
    """What has happened on a host since it was last polled."""

    events: list[Event | Activity] = field(default_factory=list)
    heartbeat: bool = False
    cpu_seconds: float = 0  # since the worker started
    terminated: bool = False  # this worker has had SIGTERM
    outcome: object = None  # a pickled result, a `Failure` or a `WorkerReady`


class ForkServer:
    """The actor's handle on a fork server. Create it on the main thread: the server dies with the thread that did."""

    def __init__(self, host: int, import_path: list[str]) -> None:
        self.channel, server_end = Pipe()
        with server_end:
            code = f"from {__name__} import run_fork_server; run_fork_server({host}, {server_end.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                env=os.environ | _MACOS_MAY_FORK | {"PYTHONPATH": os.pathsep.join(import_path)},
            )

    def fork(self, imports: Collection[str]) -> Connection:
        """Asks for a new worker, and returns the connection to it at once. Call `wait_for_handover` next."""
        connection, self._worker_end = Pipe()
        with suppress(OSError), _as_socket(self.channel) as channel:  # if the server has died, the connection ends
            self.channel.send(imports)
            socket.send_fds(channel, [b"\0"], [self._worker_end.fileno()])
        return connection

    def wait_for_handover(self) -> None:
        """Closes this process's copy of the worker's end once the server has it. On macOS, any sooner may lose it."""
        with self._worker_end, suppress(EOFError, OSError):
            self.channel.recv()

    def exit_code(self) -> int:
        """Waits for the worker to exit. The code is negative for a signal."""
        try:
            return self.channel.recv()
        except (EOFError, OSError):
            return self.process.wait()


def run_fork_server(host: int, descriptor: int) -> None:
    """Forks one worker at a time, and reports its exit code, until the actor has gone."""
    _die_with_parent(b"graft-forker")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a SIGTERM to the whole machine must leave the worker time to save
    channel = Connection(descriptor)
    with suppress(EOFError):
        while True:
            pid = _fork_worker(host, channel)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # whatever the worker had started
            channel.send(code)


def _fork_worker(host: int, channel: Connection) -> int:
    imports, server_pid = channel.recv(), os.getpid()
    with _as_socket(channel) as channel_socket:
        _, [descriptor], _, _ = socket.recv_fds(channel_socket, 1, 1)
    channel.send("received")
    with Connection(descriptor) as connection:
        for module in imports:
            importlib.import_module(module)
        pid = os.fork()
        if pid == 0:
            channel.close()
            _run_worker(host, connection, server_pid)
    return pid


def _run_worker(host: int, connection: Connection, server_pid: int) -> None:
    """Turns the forked process into a worker. Never returns."""
    try:
        os.setpgid(0, 0)
        os.set_inheritable(connection.fileno(), False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _die_with_parent(b"graft-worker")
        if os.getppid() == server_pid:
            survive_lost_terminal()
            with own_process():
                _serve(host, connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(host: int, connection: Connection) -> None:
    """Answers each `Call` with its pickled result or a `Failure`. It runs on the main thread, as signal handlers do."""
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    listen(send)
    watch(send)
    _start_heartbeat(send)
    while True:
        message = connection.recv()
        if isinstance(message, SerializedFn):
            load_function = cache(partial(pickle.loads, message.pickled))
        else:
            send(_run_call(host, load_function, message))


def _run_call(host: int, load_function: Callable[[], Any], call: Call) -> object:
    try:
        os.environ.update(call.environment)
        if call.check:
            pickle.loads(call.check.pickled)()
        function = load_function()
        return cloudpickle.dumps(function(pickle.loads(call.argument)))
    except Exception as error:
        return classify_exception(host, error)


def _start_heartbeat(send: Callable[[Heartbeat], None]) -> None:
    """Starts the heartbeat thread. The wake-up pipe tells it of a signal even while native code runs."""
    signals, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)

    def beat() -> None:
        received = b""
        try:
            while True:
                imported = [name for name in PRELOADED_MODULES if name in sys.modules]
                send(Heartbeat(os.getpid(), imported, signal.SIGTERM in received))
                readable, _, _ = select.select([signals], [], [], HEARTBEAT_SECONDS)
                received = os.read(signals, 64) if readable else b""
        finally:
            os._exit(1)  # the actor has gone

    threading.Thread(target=beat, daemon=True).start()


def _die_with_parent(name: bytes) -> None:
    """Has Linux kill this process when its parent dies, even if it is frozen, and sets the name that `ps` shows."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        ctypes.CDLL(None).prctl(PR_SET_NAME, name)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
