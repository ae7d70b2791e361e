"""The kinds of failure of a worker or a driver, and which of them are retried."""

import errno
import inspect
import os
import re
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from graft.core.errors import (
    BadHardware,
    CheckFailed,
    DeadlineReached,
    GraftError,
    InputError,
    Interrupted,
    JobError,
    Stopped,
    TransientError,
    interruption_behind,
)

IMPORT_POLL_SECONDS = 0.1
RESUME = "Run the same command to resume."
HARDWARE_FIX = "End any other program that holds the accelerators, or use other hosts."

# What JAX and its collectives print on a healthy host when another host has gone.
_PEER_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|JAX distributed service|CoordinationService|remote process exited"
)
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|std::bad_alloc")
# What libtpu and CUDA print when a chip is missing, held by another process, or faulty.
_BAD_HARDWARE = re.compile(
    r"TPU initialization failed|/dev/(vfio|accel)\S* .*busy|TPU is already in use|No jellyfish device found"
    r"|uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|DEVICE_UNAVAILABLE)"
)

RetryKey = Literal["preemptions", "crashes", "bad_hardware"]


class FailureKind(StrEnum):
    """Why work ended early, from the likeliest root cause to the least likely. A job's files store these values."""

    REFUSED = "refused"  # bad input
    FAILED = "failed"  # an error that a retry would meet again, such as a full disk
    CHECK_FAILED = "check_failed"  # the work is done, but its result did not pass a check
    STOPPED = "stopped"  # by the user
    DEADLINE = "deadline"  # stopped by the cluster file's `deadline`
    RESIZED = "resized"  # saved and stopped, because the controller wants the job on other nodes
    INTERRUPTED = "interrupted"  # by SIGTERM, or by the loss of the cluster
    LOST = "lost"  # a worker's node has gone
    BAD_HARDWARE = "bad_hardware"  # a host's accelerators are missing, busy or faulty
    FROZEN = "frozen"  # a worker has no heartbeat and uses no CPU
    STALLED = "stalled"  # a worker is alive but makes no progress
    DIED = "died"  # a worker's process has exited
    CRASHED = "crashed"  # an unexpected exception, a transient error, or a dead driver

    @classmethod
    def of(cls, error: BaseException) -> "FailureKind":
        if isinstance(error, DeadlineReached):
            return cls.DEADLINE
        if isinstance(error, BadHardware):
            return cls.BAD_HARDWARE
        if isinstance(error, KeyboardInterrupt | Stopped):
            return cls.STOPPED
        if isinstance(error, CheckFailed):
            return cls.CHECK_FAILED
        if isinstance(error, InputError):
            return cls.REFUSED
        if isinstance(error, Interrupted):
            return cls.INTERRUPTED
        if isinstance(error, GraftError) and not isinstance(error, TransientError):
            return cls.FAILED
        return cls.CRASHED

    @property
    def retry_key(self) -> RetryKey | None:
        """The key under `retries` that a restart counts against. None if this kind is never retried."""
        if self in (self.REFUSED, self.FAILED, self.CHECK_FAILED, self.STOPPED, self.DEADLINE, self.RESIZED):
            return None
        if self is self.BAD_HARDWARE:
            return "bad_hardware"
        return "preemptions" if self in (self.INTERRUPTED, self.LOST) else "crashes"


@dataclass(frozen=True)
class Failure:
    """What went wrong on one host."""

    host: int
    kind: FailureKind
    reason: str  # continues the words "Host N"
    error: GraftError | None = None  # to raise if the job ends here
    error_names_host: bool = False
    stderr_tail: list[str] = field(default_factory=list)
    fix: str = "Correct the cause."
    transient: bool = False  # the network failed, so a retry should wait first
    address: str = ""  # of a host with bad hardware

    def __str__(self) -> str:
        return f"Host {self.host} {self.reason}"

    @property
    def preempted(self) -> bool:
        return self.kind.retry_key == "preemptions"

    @property
    def is_secondary(self) -> bool:
        """Whether this host failed only because another one did."""
        output = " ".join([self.reason, *self.stderr_tail])
        return self.kind in (FailureKind.DIED, FailureKind.CRASHED) and bool(_PEER_GONE.search(output))


def classify_exception(host: int, error: Exception) -> Failure:
    """Describes an exception on the worker, so that only text and graft's own errors are sent to the supervisor."""
    kind = FailureKind.of(error)
    if isinstance(error, TransientError):
        return Failure(host, kind, f"failed: {error.cause}", fix="Check the connection.", transient=True)
    if isinstance(error, BadHardware):
        return Failure(host, kind, f"cannot use its accelerators: {error.cause}", fix=error.mend)
    if isinstance(error, GraftError):
        return Failure(host, kind, "saved and stopped." if kind is FailureKind.INTERRUPTED else "failed.", error)
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:1000]
    transient = isinstance(error, ConnectionError)  # a bucket that limits its rate says RESOURCE_EXHAUSTED too
    if isinstance(error, MemoryError) or (_OUT_OF_MEMORY.search(summary) and not transient):
        return out_of_memory(host, summary)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return fatal(host, JobError(f"Host {host}'s disk is full: {error}.", f"Free some space. {RESUME}"))
    if _BAD_HARDWARE.search(summary):
        return bad_hardware(host, summary)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    return Failure(host, kind, f"raised {summary} ({where}).", transient=transient)


def classify_exit(host: int, code: int, stderr_tail: list[str], oom_killer_ran: bool) -> Failure:
    """Describes why a worker exited with `code`, which is negative for a signal."""
    if code == -signal.SIGTERM:
        return preemption(host)
    if code == -signal.SIGKILL and oom_killer_ran:
        return out_of_memory(host, "Linux killed its worker.")
    if code == -signal.SIGABRT and (line := next(filter(_OUT_OF_MEMORY.search, stderr_tail), None)):
        return out_of_memory(host, line)
    if line := next(filter(_BAD_HARDWARE.search, stderr_tail), None):
        return bad_hardware(host, line)
    how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
    return Failure(host, FailureKind.DIED, f"died {how}.", stderr_tail=stderr_tail)


def preemption(host: int) -> Failure:
    return Failure(host, FailureKind.INTERRUPTED, "got SIGTERM.")


def bad_hardware(host: int, detail: str) -> Failure:
    reason = f"cannot use its accelerators: {detail.rstrip('.')}."
    return Failure(host, FailureKind.BAD_HARDWARE, reason, fix=HARDWARE_FIX)


def fatal(host: int, error: GraftError) -> Failure:
    """A failure that is not retried. The text of `error` must name the host."""
    return Failure(host, FailureKind.of(error), "failed.", error, error_names_host=True)


def out_of_memory(host: int, detail: str) -> Failure:
    fix = "Use more hosts, a smaller batch or sequence length to train, or a lower --memory to merge."
    return fatal(host, JobError(f"Host {host} ran out of memory: {detail}", fix))


def root_cause(failures: list[Failure]) -> Failure:
    """Picks the failure behind the others. When one host fails its peers stop too, and they may report first."""
    order = list(FailureKind)
    return min(failures, key=lambda each: (each.is_secondary, order.index(each.kind), each.error is not None))


def sigterm_error() -> Interrupted:
    return Interrupted("The job was stopped by SIGTERM.", RESUME)


def send_sigterm() -> None:
    """Sends SIGTERM to this process."""
    if sys.platform == "win32":  # where os.kill ends a process without calling its handler
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def raise_on_sigterm(*_: object) -> None:
    """A SIGTERM handler that raises Interrupted, unless the cleanup for an earlier SIGTERM is under way.

    It waits for an import to end, since a native module that is left half initialized may crash the process.
    """
    if interruption_behind(sys.exception()):
        return
    frames = traceback.walk_stack(inspect.currentframe())
    if not any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in frames):
        raise sigterm_error()
    again = threading.Timer(IMPORT_POLL_SECONDS, send_sigterm)
    again.daemon = True
    again.start()
