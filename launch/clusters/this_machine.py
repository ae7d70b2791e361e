"""The controller's own machine as a back end: for `--detach`, and for the work before and after a cluster's."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from graft.launch.clusters.backend import Backend, Driver, Report, State


class ThisMachine(Backend):
    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        return {}

    def submit(self, name: str, driver: Driver) -> None:
        with open(_output(driver), "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            subprocess.Popen(
                [sys.executable, "-P", *driver.arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def driver_state(self, name: str, driver: Driver) -> Report:
        if _processes(driver):
            return Report(State.RUNNING)
        if not _output(driver).exists():
            return Report(State.ABSENT)
        lines = _output(driver).read_text(encoding="utf-8", errors="replace").splitlines()
        return Report(State.ENDED, "\n".join(lines[-8:]))

    def cancel(self, name: str, driver: Driver) -> None:
        for process in _processes(driver):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _output(driver).unlink(missing_ok=True)


def _processes(driver: Driver) -> list[psutil.Process]:
    """Finds a driver by its arguments, which no other has. A recorded pid could be missing, or reused."""
    return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[2:] == driver.arguments]


def _output(driver: Driver) -> Path:
    return Path(tempfile.gettempdir(), f"{driver.id}-{os.getuid()}.log")
