"""Makes it safe to map a file into memory, on Linux.

A process dies of SIGBUS if a file that it has mapped is cut short, as `cp` does to its target. With a read lease,
the system makes whoever opens the file for writing wait until the lease is released, or for 45 seconds.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from graft.weights.sources import OpenFile

if sys.platform == "linux":
    import fcntl

# The file systems that no other machine writes to, by their magic numbers: ext4, XFS, Btrfs, F2FS, tmpfs, overlayfs.
_LOCAL_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x01021994, 0x794C7630)


class Leases:
    """The leases of one process. Threads share them, and the last one to leave releases them all."""

    def __init__(self) -> None:
        self._lock, self._holders, self._is_wanted = threading.Lock(), 0, False
        self._granted: dict[OpenFile, bool] = {}

    @contextmanager
    def holding(self, files: Sequence[OpenFile]) -> Iterator[bool]:
        """Yields whether all the files are leased. A file is not if another user owns it, or it is open for writing.

        Before each use of a mapping, check that F_GETLEASE still gives F_RDLCK. If it does not, call `give_up`.
        """
        with self._lock:
            is_held = not self._is_wanted and all(map(self._lease, files))
            self._holders += is_held
            self._release_if_idle()
        try:
            yield is_held
        finally:
            with self._lock:
                self._holders -= is_held
                self._release_if_idle()

    def give_up(self) -> None:
        """Says that a writer is waiting. No thread joins the holders until they have all left."""
        with self._lock:
            self._is_wanted = True

    def _lease(self, file: OpenFile) -> bool:
        if file not in self._granted:
            self._granted[file] = False
            if sys.platform == "linux" and _is_on_this_machine(file):
                with suppress(OSError):
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored. The default would kill
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                    self._granted[file] = True
        return self._granted[file]

    def _release_if_idle(self) -> None:
        if not self._holders:
            for file in (file for file, is_granted in self._granted.items() if is_granted):
                with suppress(OSError):  # the system has taken it back
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            self._granted, self._is_wanted = {}, False


LEASES = Leases()


def _is_on_this_machine(file: OpenFile) -> bool:
    statfs = (ctypes.c_ulong * 32)()  # its first field is the type
    return ctypes.pythonapi.fstatfs(file.fileno(), statfs) == 0 and statfs[0] in _LOCAL_FILE_SYSTEMS
