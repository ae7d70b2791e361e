"""A TPU host's chips as the system shows them. Only one process at a time can hold a chip."""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

DEVICE_FOLDER = Path("/dev")
RELEASE_SECONDS = 10  # the kernel takes a few seconds to release the chips of a killed process
_VFIO, _ACCEL = "vfio/[0-9]*", "accel[0-9]*"  # from v5e on, and up to v4


def wait_for_release() -> None:
    """Waits, for a few seconds at most, until the chips are free. libtpu tries to open them only once."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while any(map(_is_busy, DEVICE_FOLDER.glob(_VFIO))) and time.monotonic() < deadline:
        time.sleep(0.25)


def describe_holders(worker_pid: int | None) -> str:
    """Returns a sentence that names the other processes which hold a chip, or "" if this user can see none."""
    devices = {str(device) for pattern in (_VFIO, _ACCEL) for device in DEVICE_FOLDER.glob(pattern)}
    holders = [
        f"process {process.pid} ({process.info['name']}) of {process.info['username']}"
        for process in (psutil.process_iter(["name", "username"]) if devices else ())
        if process.pid != worker_pid and devices & _open_files(process.pid)
    ]
    return f"The chips are held by {' and '.join(holders)}." if holders else ""


def _is_busy(device: Path) -> bool:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def _open_files(pid: int) -> set[str]:
    """The paths that a process has open. psutil lists only regular files."""
    paths = set()
    with suppress(OSError):
        for descriptor in os.scandir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                paths.add(os.readlink(descriptor))
    return paths
