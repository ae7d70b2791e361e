"""What one machine has, and what is wrong with it. Run on a cluster's host, it prints that as JSON. Usage: [OUT]"""

import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from upath import UPath

from graft.core.errors import InputError, JobError, Problems
from graft.core.sizes import format_size
from graft.core.storage import Json, is_bucket, is_local, locate, nearest_folder, translate_storage_errors, write_whole
from graft.launch.doctor.credentials import find_credentials
from graft.launch.doctor.devices import find_devices
from graft.launch.ssh.facts import host_info

MIN_DISK_BYTES, MIN_MEMORY_BYTES = 5 * 10**9, 2 * 10**9  # about what the quickstart takes


def examine(out: UPath | None = None) -> Json:
    problems = Problems()
    info: Json = {"installed": True, "versions": host_info(), "devices": [], "writable": None}
    with findings_of(problems):
        info["devices"] = find_devices()
    info |= {"free_memory": _free_memory(problems), "free_disk": _free_disk(out, problems)}
    info["credentials"] = find_credentials(problems)
    if out is not None:
        with findings_of(problems):
            _try_writing(out)
            info["writable"] = str(out)
    return info | {"findings": [{"cause": error.cause, "mend": error.mend} for error in problems.errors.values()]}


@contextmanager
def findings_of(problems: Problems) -> Iterator[None]:
    """Records any error as a finding, also one that a job would wait out."""
    try:
        with problems.checking():
            yield
    except (JobError, OSError) as error:
        cause = error.cause if isinstance(error, JobError) else f"{str(error).rstrip('.')}."
        problems.add(cause, "Check the connection and your login, then run this again.")


def _free_memory(problems: Problems) -> int:
    free = psutil.virtual_memory().available
    if free < MIN_MEMORY_BYTES:
        problems.add(f"Only {format_size(free)} of memory is free.", "End other programs, or use a larger machine.")
    return free


def _free_disk(out: UPath | None, problems: Problems) -> dict[str, int]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = {HF_HUB_CACHE: "set HF_HOME to", tempfile.gettempdir(): "set TMPDIR to"}
    if out is None or is_local(out):
        folders[os.getcwd() if out is None else out.path] = "write to"
    free = {folder: shutil.disk_usage(nearest_folder(locate(folder))).free for folder in folders}
    for folder, change in folders.items():
        if free[folder] < MIN_DISK_BYTES:
            cause = f"The disk of {folder} has only {format_size(free[folder])} free."
            problems.add(cause, f"Free some space, or {change} a folder on a larger disk.")
    return free


def _try_writing(out: UPath) -> None:
    """Writes and deletes a file, as a job that prunes checkpoints must. Leaves nothing, not even the folder."""
    if is_local(out):
        try:
            tempfile.TemporaryFile(dir=nearest_folder(out)).close()
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}.", "Choose another folder.") from None
    elif is_bucket(out):
        probe = out / ".graft" / f"doctor-{uuid.uuid4().hex}"
        try:
            write_whole(probe, b"")
        except FileNotFoundError:
            raise InputError(f"The bucket {out.drive} does not exist.", "Check its name, or create it.") from None
        with translate_storage_errors(probe):
            probe.fs.rm_file(probe.path)
    else:
        raise InputError(f"graft cannot write to {out}.", "Choose a folder, gs://BUCKET/ or s3://BUCKET/.")


if __name__ == "__main__":
    print(json.dumps(examine(*map(locate, sys.argv[1:]))))
