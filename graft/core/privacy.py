"""Keeps what is made from private files as private as they are. A bucket has its own access rules."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from upath import UPath

from graft.core.storage import is_local, nearest_folder

ANYONE = 0o7777  # the mask that takes no permission away


def allowed_mode(inputs: Iterable[str], out: UPath) -> int:
    """Returns a mask without the permissions of those who may not read every one of these files.

    A closed folder above a file makes it private too, unless `out` is in that folder as well.
    """
    if not is_local(out):
        return ANYONE
    nearest = Path(nearest_folder(out)).resolve()
    files = {Path(file).resolve() for file in inputs if os.path.exists(file)}
    folders = {folder for file in files for folder in file.parents} - {nearest, *nearest.parents}
    group, mask = nearest.stat().st_gid, ANYONE
    for path in files | folders:
        status = path.stat()
        by_group, by_others = (stat.S_IRGRP, stat.S_IROTH) if path in files else (stat.S_IXGRP, stat.S_IXOTH)
        if not status.st_mode & by_others:
            mask &= ~stat.S_IRWXO
            if not status.st_mode & by_group or status.st_gid != group:
                mask &= ~stat.S_IRWXG
    return mask


def restrict(path: UPath, mask: int) -> None:
    """Takes the permissions outside `mask` from a file, or from a folder and all in it. It follows no link inside."""
    if mask == ANYONE or not is_local(path):
        return
    top = os.path.realpath(path.path)
    inside = (os.path.join(folder, name) for folder, folders, files in os.walk(top) for name in folders + files)
    for name in (top, *inside):
        with suppress(OSError):  # some file systems have no modes, and a checkpoint may be pruned meanwhile
            status = os.lstat(name)
            if not stat.S_ISLNK(status.st_mode) and stat.S_IMODE(status.st_mode) & ~mask:
                os.chmod(name, status.st_mode & mask)
