"""Python runs this as each process of the release starts, Ray workers and detached processes included.

It logs which graft the process imports, and takes the snapshots that a test asks for.
"""

import json
import os
import shutil
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

SNAPSHOTS = json.loads(os.environ["RELEASE_SNAPSHOTS"])


class ImportLogger:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "graft":
            line = {"command": " ".join(sys.orig_argv), "origin": PathFinder.find_spec(name).origin}
            with open(os.environ["RELEASE_IMPORT_LOG"], "a", encoding="utf-8") as log:
                log.write(json.dumps(line) + "\n")


def take_snapshots(event, arguments):
    """The release writes each record by renaming a temporary file, so a rename marks an exact point in a job."""
    if event != "os.rename":
        return
    for snapshot in SNAPSHOTS:
        if os.path.abspath(arguments[1]) == snapshot["before"]:
            snapshot["count"] -= 1
            if snapshot["count"] == 0:
                copy_folder(snapshot["folder"], Path(snapshot["copy"]))
                if snapshot["pause"]:
                    wait_for_sigterm()


def copy_folder(folder, copy):
    """The copy gets its name when it is complete. Temporary files of other threads may vanish, and are left out."""
    shutil.copytree(folder, copy.with_suffix(".copying"), ignore=shutil.ignore_patterns(".*.partial"))
    copy.with_suffix(".copying").rename(copy)


def wait_for_sigterm():
    received = []
    handler = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    deadline = time.monotonic() + 600  # so that no job outlives a test run that was killed
    while not received and time.monotonic() < deadline:
        time.sleep(0.05)
    signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)


sys.meta_path.insert(0, ImportLogger)
if SNAPSHOTS:
    sys.addaudithook(take_snapshots)
