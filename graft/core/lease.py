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
from graft.core.progress import note
from graft.core.storage import Json, is_file, is_local, list_names, translate_storage_errors, write_json

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 45.0


class InUse(InputError):
    """Another launch holds the folder."""


class TakenOver(JobError):
    """Another launch has the lease that this one held."""


def hold(private: UPath) -> AbstractContextManager[Callable[[], None] | None]:
    """Holds the folder around `private`. A lease can be lost, so it yields a function that raises if it was."""
    return _lock(private) if is_local(private) else _lease(private)


def give_way(folder: UPath) -> NoReturn:
    """Ends this process, and so its workers, at once. To save first would be to write into another's folder."""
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
    """Attempt N holds `leases/N`, which only one launch can create, and rewrites it to show that it lives."""
    from filelock import FileLock

    number = max((int(name) for name in list_names(private / "leases") if name.isdecimal()), default=0)
    if number:
        _await_expiry(private, private / "leases" / str(number))
    path, lease = private / "leases" / str(number + 1), {"holder": uuid.uuid4().hex, "renewals": 0}
    successor, witness, ended = path.with_name(str(number + 2)), _witness(lease), threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if ended.wait(RENEW_SECONDS):
                return
            with suppress(GraftError, OSError):  # while the bucket is out of reach, nothing else is written either
                if is_file(successor):
                    give_way(private.parent)
                write_json(path, {**lease, "renewals": count})

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        with FileLock(witness):
            _create(private, path, lease)
            renewer.start()
            try:
                yield partial(_confirm, private, successor)
            finally:
                ended.set()
                renewer.join()
                with suppress(GraftError, OSError):  # then it expires
                    write_json(path, {**lease, "released": True})
    finally:
        witness.unlink(missing_ok=True)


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
    """Watches for a renewal, so that no two clocks need agree."""
    from filelock import FileLock, Timeout

    lease = _read(path)
    if lease.get("released"):
        return
    if (witness := _witness(lease)).exists():
        try:
            FileLock(witness).acquire(timeout=0).lock.release()
        except Timeout:
            raise _in_use(private) from None
        witness.unlink(missing_ok=True)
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


def _witness(lease: Json) -> Path:
    """A file that the holder keeps locked, so that a launch on the same machine need not wait."""
    return Path(tempfile.gettempdir()) / f"graft-lease-{uuid.UUID(lease['holder']).hex}"


def _in_use(private: UPath) -> InUse:
    return InUse(f"Another graft is writing to {private.parent}.", "Wait for it, or end it with `graft stop`.")


def _taken_over(folder: UPath) -> TakenOver:
    return TakenOver(f"Another graft has taken over {folder}.", "Let that one finish.")
