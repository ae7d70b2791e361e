"""Keeps two launches from writing to one folder: a lock on a disk, and a lease in a bucket."""

import errno
import itertools
import json
import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError, TransientError
from graft.core.process import is_own_process
from graft.core.progress import checking, note
from graft.core.storage import Json, is_file, is_local, list_names, translate_storage_errors, write_json

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 45.0


class InUse(InputError):
    """Another launch holds the folder."""


class TakenOver(JobError):
    """Another launch has the lease that this one held."""


def hold(private: UPath) -> AbstractContextManager[Callable[[], None] | None]:
    """Holds the folder that contains `private`. In a bucket, it yields a function that raises if the lease is lost.

    A lost lease ends graft's own process at once. In any other, the next progress report raises `TakenOver`.
    """
    return _lock(private) if is_local(private) else _lease(private)


def exit_on_lost_lease(folder: UPath) -> NoReturn:
    """Ends this process, and so its workers, at once. Saving first would write into another launch's folder.

    Only graft's own processes may use it: the command line, a controller or a driver.
    """
    with suppress(OSError):
        print(f"error: {_taken_over(folder)}", file=sys.stderr, flush=True)
    os._exit(JobError.exit_code)


@contextmanager
def _lock(private: UPath) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        private.mkdir(parents=True, exist_ok=True)
        lock = FileLock((private / "lock").path).acquire(timeout=0)
    except Timeout:
        raise _in_use(private) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"{private.parent} cannot be written: {error.strerror}.", "Choose another folder.") from None
    with lock:
        yield


@contextmanager
def _lease(private: UPath) -> Iterator[Callable[[], None]]:
    """Holds `leases/N` for attempt N. Only one launch can create that file, and it rewrites it as a heartbeat."""
    from filelock import FileLock

    number = max((int(name) for name in list_names(private / "leases") if name.isdecimal()), default=0)
    if number:
        _await_expiry(private, private / "leases" / str(number))
    path, lease = private / "leases" / str(number + 1), {"holder": uuid.uuid4().hex, "renewals": 0}
    successor, local_lock = path.with_name(str(number + 2)), _local_lock(lease)
    ended, lost = threading.Event(), threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if ended.wait(RENEW_SECONDS):
                return
            with suppress(GraftError, OSError):  # while the bucket is unreachable, nothing else is written either
                if is_file(successor):
                    lost.set()
                    if is_own_process():
                        exit_on_lost_lease(private.parent)
                    return
                write_json(path, {**lease, "renewals": count})

    def raise_if_lost() -> None:
        if lost.is_set():
            raise _taken_over(private.parent)

    renewer = threading.Thread(target=renew, name="graft-lease", daemon=True)
    try:
        with FileLock(local_lock):
            _create(private, path, lease)
            renewer.start()
            try:
                with checking(raise_if_lost):
                    yield partial(_confirm, private, successor)
            finally:
                ended.set()
                renewer.join()
                with suppress(GraftError, OSError):  # then it expires
                    write_json(path, {**lease, "released": True})
    finally:
        local_lock.unlink(missing_ok=True)


def _create(private: UPath, path: UPath, lease: Json) -> None:
    try:
        with translate_storage_errors(path):
            path.fs.pipe_file(path.path, json.dumps(lease).encode(), mode="create")
    except (FileExistsError, TransientError):  # s3fs knows only AWS's own wording of "it exists"
        if not is_file(path):
            raise
        if _read(path) != lease:  # else our own request was repeated
            raise _in_use(private) from None


def _await_expiry(private: UPath, path: UPath) -> None:
    """Waits until the lease is released or expires. It watches for a renewal, so clocks need not agree."""
    from filelock import FileLock, Timeout

    lease = _read(path)
    if lease.get("released"):
        return
    local_lock = _local_lock(lease)
    if local_lock.exists():
        try:
            FileLock(local_lock).acquire(timeout=0).lock.release()
        except Timeout:
            raise _in_use(private) from None
        local_lock.unlink(missing_ok=True)
        return
    note(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether another machine still writes to {private.parent}.")
    deadline = time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 5)
        if (latest := _read(path)).get("released"):
            return
        if latest != lease:
            raise _in_use(private)


def _confirm(private: UPath, successor: UPath) -> None:
    if is_file(successor):
        raise _taken_over(private.parent)


def _read(path: UPath) -> Json:
    with translate_storage_errors(path):
        return json.loads(path.fs.cat_file(path.path))


def _local_lock(lease: Json) -> Path:
    """Returns the file that the holder keeps locked, so that a launch on the same machine need not wait."""
    return Path(tempfile.gettempdir()) / f"graft-lease-{uuid.UUID(lease['holder']).hex}"


def _in_use(private: UPath) -> InUse:
    return InUse(f"Another graft is writing to {private.parent}.", "Wait for it, or end it with `graft stop`.")


def _taken_over(folder: UPath) -> TakenOver:
    return TakenOver(f"Another graft has taken over {folder}.", "Let that one finish.")
