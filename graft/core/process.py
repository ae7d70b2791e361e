"""Tells graft's own processes from a Python caller's, which graft must neither end nor change."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from graft.core.redaction import redact

_owned = False
_IMPORTED_AT = time.time()


@contextmanager
def own_process() -> Iterator[None]:
    """Declares that this process is graft's: the command line, a controller, a driver or a worker.

    In the block, a lost lease ends the process at once, and commands may tune settings of the whole process.
    """
    import logging

    global _owned
    gcsfs_log, silence = logging.getLogger("gcsfs"), logging.NullHandler()
    gcsfs_log.addHandler(silence)  # else it prints tracebacks of errors that graft explains
    before, _owned = _owned, True
    try:
        yield
    finally:
        _owned = before
        gcsfs_log.removeHandler(silence)


def is_own_process() -> bool:
    return _owned


def command_started_at() -> float:
    """Returns when the command began: with its process, or just now if a Python program has called it."""
    return _IMPORTED_AT if _owned else time.time()


class _TolerantStream:
    """Stands for stdout or stderr. It redacts what is written, and drops what cannot be written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 (it lives as long as the process)
        self.has_failed = False

    def write(self, text: str) -> int:
        with self._tolerating():
            self._stream.write(redact(text) if isinstance(text, str) else text)  # typer tries bytes, to tell its kind
        return len(text)

    def flush(self) -> None:
        with self._tolerating():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.has_failed = True


def survive_lost_terminal() -> None:
    """Lets this process go on if its terminal or pipe is closed, or the disk of its log is full."""
    if not isinstance(sys.stdout, _TolerantStream):
        sys.stdout, sys.stderr = _TolerantStream(sys.stdout), _TolerantStream(sys.stderr)
    if hasattr(signal, "SIGHUP"):  # child processes inherit this
        with suppress(ValueError):  # in a thread
            signal.signal(signal.SIGHUP, signal.SIG_IGN)


def is_stdout_lost() -> bool:
    """Tells whether writing to stdout has failed, so that a command which only prints should end."""
    return isinstance(sys.stdout, _TolerantStream) and sys.stdout.has_failed
