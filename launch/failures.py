"""What can go wrong on a host, and whether trying again can help."""

import errno
import re
import signal
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from graft.core.errors import GraftError, Interrupted, JobError, TransientError

RESUME = "Run the same command to resume."
# From the likeliest cause of the others to the least likely. A final failure is not retried.
KINDS = ("final", "preempted", "lost", "frozen", "stalled", "died", "raised")
# What JAX and its collectives say on a healthy host when another has gone.
_ECHO = re.compile(
    r"(closed|reset) by (remote )?peer|JAX distributed service|CoordinationService|remote process exited"
)
_NO_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|std::bad_alloc")


@dataclass(frozen=True)
class Failure:
    host: int
    kind: str
    reason: str
    error: GraftError | None = None  # what to raise if the job ends here
    last_words: list[str] = field(default_factory=list)
    mend: str = "Mend the cause."
    passing: bool = False  # the network is at fault, and time may mend it

    def __str__(self) -> str:
        return f"Host {self.host} {self.reason}"

    @property
    def preempted(self) -> bool:
        return self.kind in ("preempted", "lost")

    @property
    def is_echo(self) -> bool:
        return self.kind in ("died", "raised") and bool(_ECHO.search(" ".join([self.reason, *self.last_words])))


def diagnose(host: int, error: Exception) -> Failure:
    """Runs on the worker, so that only text and graft's own errors have to cross to the supervisor."""
    if isinstance(error, Interrupted):
        return Failure(host, "preempted", "saved and stopped.", error)
    if isinstance(error, TransientError):
        return Failure(host, "raised", f"failed: {error.cause}", mend="Check the connection.", passing=True)
    if isinstance(error, GraftError):
        return refusal(host, error)
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:1000]
    passing = isinstance(error, ConnectionError)  # a bucket that limits its rate says RESOURCE_EXHAUSTED too
    if isinstance(error, MemoryError) or (_NO_MEMORY.search(summary) and not passing):
        return out_of_memory(host, summary)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return refusal(host, JobError(f"Host {host}'s disk is full: {error}.", f"Make room. {RESUME}"))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    return Failure(host, "raised", f"raised {summary} ({where}).", passing=passing)


def autopsy(host: int, code: int, last_words: list[str], kernel_killed_some: bool) -> Failure:
    """Why a worker ended with that exit code, which is negative for a signal."""
    if code == -signal.SIGTERM:
        return notice(host)
    if code == -signal.SIGKILL and kernel_killed_some:
        return out_of_memory(host, "Linux killed its worker.")
    if code == -signal.SIGABRT and (line := next(filter(_NO_MEMORY.search, last_words), None)):
        return out_of_memory(host, line)
    how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
    return Failure(host, "died", f"died {how}.", last_words=last_words)


def notice(host: int) -> Failure:
    return Failure(host, "preempted", "got SIGTERM.")


def refusal(host: int, error: GraftError) -> Failure:
    return Failure(host, "final", "failed.", error)


def out_of_memory(host: int, detail: str) -> Failure:
    mend = "Use more hosts, a smaller batch or sequence length to train, or a lower --memory to merge."
    return refusal(host, JobError(f"Host {host} ran out of memory: {detail}", mend))


def first_cause(failures: list[Failure]) -> Failure:
    """When one host fails or gets a notice, its peers stop too, and theirs may be the first news."""
    return min(failures, key=lambda failure: (failure.is_echo, KINDS.index(failure.kind), failure.error is not None))


def stopped() -> Interrupted:
    return Interrupted("The job was stopped by SIGTERM.", RESUME)


def raise_stopped(*_: object) -> None:
    """A SIGTERM handler. The signal may be repeated, and must not break the cleaning up that the first one began."""
    error = sys.exception()
    while error and not isinstance(error, Interrupted):
        error = error.__context__
    if not error:
        raise stopped()
