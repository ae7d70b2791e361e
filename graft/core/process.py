"""Tells graft's own processes from a Python caller's, which graft must neither end nor change."""

from collections.abc import Iterator
from contextlib import contextmanager

_owned = False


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
