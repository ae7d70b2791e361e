"""`backend: slurm`: each attempt is a batch job named after its driver, which Slurm may run several times."""

import getpass
import shlex
import time
from collections import deque
from pathlib import Path
from typing import ClassVar, NamedTuple

from upath import UPath

from graft.core.errors import JobError
from graft.core.progress import warn
from graft.launch.clusters.backend import Driver, Report, State
from graft.launch.clusters.programs import run_program
from graft.launch.clusters.slurm.script import batch_script, output_option
from graft.launch.clusters.slurm.settings import SlurmSettings, seconds

FIX = "Correct the cluster file. `sinfo` lists the partitions and their limits."
_FAILED = {"BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_GONE = {"", "CANCELLED", "COMPLETED", *_FAILED}


class SlurmCluster(SlurmSettings):
    poll_seconds: ClassVar[float] = 2

    def host_count(self) -> int:
        return self.nodes

    def check(self, places: list[UPath]) -> None:
        if self.controller == "local":
            run_program(["sbatch", "--test-only"], FIX, batch_script(self, Driver("graft-check", [])))
            self._check_time()

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        return {f"{driver.id}.sh, for {shlex.join(self._sbatch(driver))}": batch_script(self, driver)}

    def submit(self, name: str, driver: Driver) -> None:
        self._log(driver).parent.mkdir(parents=True, exist_ok=True)
        run_program(self._sbatch(driver), FIX, batch_script(self, driver), driver.secrets)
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
        return Path(self.log_folder).expanduser().absolute() / f"{driver.id}.log"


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
