"""`backend: slurm`: each attempt is a batch job named after its driver, which Slurm may run several times."""

import getpass
import os
import shlex
import time
from collections import deque
from pathlib import Path
from typing import ClassVar, NamedTuple

from upath import UPath

from graft.core.errors import InputError, JobError, Problems
from graft.core.progress import warn
from graft.core.storage import locate, nearest_folder
from graft.launch.clusters.backend import Driver, Report, State
from graft.launch.clusters.programs import run_program
from graft.launch.clusters.slurm.script import batch_script, output_option
from graft.launch.clusters.slurm.settings import SlurmSettings, seconds
from graft.launch.environment import for_scheduler

FIX = "Correct the cluster file. `sinfo` lists the partitions and their limits."
LOCAL_LOG_FOLDER = ".graft-slurm"  # in the working directory, if the home folder is read-only
_FAILED = {"BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_GONE = {"", "CANCELLED", "COMPLETED", *_FAILED}


class SlurmCluster(SlurmSettings):
    poll_seconds: ClassVar[float] = 2

    def host_count(self) -> int:
        return self.nodes

    @property
    def has_own_graft(self) -> bool:
        return self.python is not None

    def check(self, places: list[UPath]) -> None:
        with Problems() as problems:
            with problems.checking():
                self.check_places(places)
            if self.controller == "local":
                script = batch_script(self, Driver("graft-check", []))
                run_program(["sbatch", "--test-only"], FIX, script, for_scheduler(self.setup))
                self._check_time()

    def check_places(self, places: list[UPath]) -> None:
        if self.controller == "local" and not _is_writable(self._log_folder()):
            fix = "Set `log_folder` to a folder that the nodes see and you may write to."
            raise InputError(f"Slurm's output cannot be written to {self._log_folder()}.", fix)

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        return {f"{driver.id}.sh, for {shlex.join(self._sbatch(driver))}": batch_script(self, driver)}

    def submit(self, name: str, driver: Driver) -> None:
        self._log(driver).parent.mkdir(parents=True, exist_ok=True)
        run_program(self._sbatch(driver), FIX, batch_script(self, driver), for_scheduler(self.setup) | driver.secrets)
        self._log(driver).touch()  # Slurm forgets a job minutes after its end, so this file shows that there was one

    def driver_state(self, name: str, driver: Driver) -> Report:
        number, state, reason = _newest_job(driver)
        if state == "RUNNING":
            return Report(State.RUNNING, f"Slurm job {number} is running.")
        if state not in _GONE:
            why = "" if reason == "None" else f" ({reason})"
            return Report(State.WAITING, f"Slurm job {number} is {state.lower()}{why}.")
        if not self._log(driver).exists():
            return Report(State.ABSENT)
        if state == "CANCELLED":
            raise JobError(f"Slurm job {number} was cancelled outside graft.", "Run the same command to resume.")
        with self._log(driver).open(encoding="utf-8", errors="replace") as log:
            tail = "".join(deque(log, maxlen=20))
        return Report(State.ENDED, tail + (f"Slurm job {number} ended as {state}." if number else ""))

    def cancel(self, name: str, driver: Driver) -> None:
        while (job := _newest_job(driver)).state not in _GONE:
            if job.state != "COMPLETING":  # a job that has requeued itself comes back from this state
                run_program(["scancel", "--quiet", job.number], "Cancel it by hand.")
            time.sleep(1)
        self._log(driver).unlink(missing_ok=True)

    def _check_time(self) -> None:
        """Warns of a job too long for its partition, which Slurm accepts and never starts. A QOS may allow it."""
        for partition, limit in map(
            str.split, run_program(["sinfo", "--noheader", "--format=%P %l"], FIX).splitlines()
        ):
            chosen = partition.rstrip("*") == self.partition if self.partition else partition.endswith("*")
            if chosen and limit[0].isdigit() and seconds(self.time) > seconds(limit):
                warn(f"`time` is over the partition's limit of {limit}, so the job may never start. Lower it.")

    def _sbatch(self, driver: Driver) -> list[str]:
        return ["sbatch", "--export=ALL", f"--job-name={driver.id}", output_option(self._log(driver))]

    def _log(self, driver: Driver) -> Path:
        return self._log_folder() / f"{driver.id}.log"

    def _log_folder(self) -> Path:
        folder = Path(self.log_folder).expanduser().absolute()
        return (
            folder if "log_folder" in self.model_fields_set or _is_writable(folder) else Path.cwd() / LOCAL_LOG_FOLDER
        )


def _is_writable(folder: Path) -> bool:
    return os.access(nearest_folder(locate(folder)), os.W_OK)


class _SlurmJob(NamedTuple):
    number: str = ""
    state: str = ""
    reason: str = ""


def _newest_job(driver: Driver) -> _SlurmJob:
    """Returns this user's newest job of that name, with empty fields if Slurm knows of none."""
    mine = [f"--user={getpass.getuser()}", f"--name={driver.id}"]
    listed = run_program(
        ["squeue", "--noheader", "--all", "--states=all", "--sort=-i", "--format=%i|%T|%r", *mine], FIX
    )
    return _SlurmJob(*listed.partition("\n")[0].split("|", 2))
