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
from graft.launch.ssh.facts import own_facts

LEAST_DISK, LEAST_MEMORY = 5 * 10**9, 2 * 10**9  # about what the quickstart takes


def examine(out: UPath | None = None) -> Json:
    problems = Problems()
    facts: Json = {"installed": True, "versions": own_facts(), "devices": [], "writable": None}
    with findings_of(problems):
        facts["devices"] = find_devices()
    facts |= {"free_memory": _free_memory(problems), "free_disk": _free_disk(out, problems)}
    facts["credentials"] = find_credentials(problems)
    if out is not None:
        with findings_of(problems):
            _try_writing(out)
            facts["writable"] = str(out)
    return facts | {"findings": [{"cause": error.cause, "mend": error.mend} for error in problems.errors.values()]}


@contextmanager
def findings_of(problems: Problems) -> Iterator[None]:
    """What a job would wait out, or fail on, is a finding here like any other."""
    try:
        with problems.checking():
            yield
    except (JobError, OSError) as error:
        cause = error.cause if isinstance(error, JobError) else f"{str(error).rstrip('.')}."
        problems.add(cause, "Check the connection and your login, then run this again.")


def _free_memory(problems: Problems) -> int:
    if (free := psutil.virtual_memory().available) < LEAST_MEMORY:
        problems.add(f"Only {format_size(free)} of memory is free.", "End other programs, or use a larger machine.")
    return free


def _free_disk(out: UPath | None, problems: Problems) -> dict[str, int]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = {HF_HUB_CACHE: "set HF_HOME to", tempfile.gettempdir(): "set TMPDIR to"}
    if out is None or is_local(out):
        folders[os.getcwd() if out is None else out.path] = "write to"
    free = {folder: shutil.disk_usage(nearest_folder(locate(folder))).free for folder in folders}
    for folder, change in folders.items():
        if free[folder] < LEAST_DISK:
            cause = f"The disk of {folder} has only {format_size(free[folder])} free."
            problems.add(cause, f"Make room, or {change} a folder on a larger disk.")
    return free


def _try_writing(out: UPath) -> None:
    """Leaves nothing, not even the folder. A job must also be able to delete: it prunes its checkpoints."""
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
