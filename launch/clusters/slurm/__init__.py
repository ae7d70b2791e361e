"""`backend: slurm`: each attempt is a batch job named after its driver, which Slurm may run several times."""

import os
import re
import shlex
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from upath import UPath

from graft.core.errors import InputError, JobError, Problems
from graft.core.progress import warn
from graft.core.storage import locate, nearest_folder
from graft.launch.clusters.backend import Driver, Report, Shape, State
from graft.launch.clusters.programs import run_program
from graft.launch.clusters.slurm.cuda import toolkit_folders
from graft.launch.clusters.slurm.queue import FIX, GONE, newest_job, polled_job
from graft.launch.clusters.slurm.script import ENDED, STARTED, batch_script, output_option
from graft.launch.clusters.slurm.settings import SlurmSettings, seconds
from graft.launch.environment import for_scheduler
from graft.launch.polling import PollInterval

LOCAL_LOG_FOLDER = ".graft-slurm"  # in the working directory, if the home folder is read-only


class SlurmCluster(SlurmSettings):
    poll_seconds: ClassVar[float] = 2  # most polls read only the job's log
    is_login_node: ClassVar[bool] = True

    def shapes(self) -> list[Shape]:
        gpus = self.gpus_per_node or None  # without that key, `options` or the site may still give some
        return [Shape(self.target(), self.nodes, "gpu" if gpus else None, self.memory, gpus_per_host=gpus)]

    def usable_shapes(self, out: UPath) -> list[Shape]:
        [shape] = self.shapes()
        if self.controller == "local" and not self.memory and not any("mem" in name for name in self.options):
            with suppress(InputError):  # `check` reports a missing Slurm, or a wrong partition
                shape = replace(shape, host_memory=self._memory_by_default())
        return [shape]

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
        if self.gpus_per_node and (toolkit_folders() or re.search(r"\b(module|ml)\b.*\bcuda", self.setup, re.I)):
            warn(
                "The job gets a CUDA toolkit through `setup` or LD_LIBRARY_PATH. It needs none: graft's `cuda` extra "
                "brings CUDA's libraries, and graft uses those first."
            )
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
        number, state, reason = polled_job(driver.id, self._log(driver))
        if state == "RUNNING":
            return Report(State.RUNNING, f"Slurm job {number} is running.")
        if state not in GONE:
            why = "" if reason == "None" else f" ({reason})"
            return Report(State.WAITING, f"Slurm job {number} is {state.lower()}{why}.", queued=state == "PENDING")
        if not self._log(driver).exists():
            return Report(State.ABSENT)
        if state == "CANCELLED":
            raise JobError(f"Slurm job {number} was cancelled outside graft.", "Run the same command to resume.")
        with self._log(driver).open(encoding="utf-8", errors="replace") as log:
            tail = "".join(deque(log, maxlen=22)).replace(STARTED, "").replace(ENDED, "")
        return Report(State.ENDED, tail + (f"Slurm job {number} ended as {state}." if number else ""))

    def cancel(self, name: str, driver: Driver) -> None:
        interval = PollInterval(1)
        while (job := newest_job(driver.id)).state not in GONE:
            if job.state != "COMPLETING":  # a job that has requeued itself comes back from this state
                run_program(["scancel", "--quiet", job.number], "Cancel it by hand.")
            interval.wait()
        self._log(driver).unlink(missing_ok=True)

    def _memory_by_default(self) -> int | None:
        """Returns the most memory that a node gives a job which asks for none, if Slurm's settings say."""
        partitions = run_program(["scontrol", "--oneliner", "show", "partition"], FIX).splitlines()
        wanted = f"PartitionName={self.partition}" if self.partition else "Default=YES"
        if not (partition := next((line for line in partitions if wanted in line.split()), None)):
            return None
        if self.cpus_per_node is None:
            name = partition.split()[0].partition("=")[2]
            sizes = run_program(["sinfo", "--noheader", "--exact", "--format=%m", f"--partition={name}"], FIX)
            largest = max(map(int, re.findall(r"\d+", sizes)), default=0)
            return largest * 2**20 if largest > 1 else None  # 1 is Slurm's default, for a site that counts no memory
        site = run_program(["scontrol", "show", "config"], FIX)
        if "DefMemPerGPU=" in partition or re.search(r"DefMemPerGPU\s*=\s*[1-9]", site):
            return None
        return _default_memory(partition, self.cpus_per_node) or _default_memory(site, self.cpus_per_node)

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


def _default_memory(settings: str, cpus: int) -> int | None:
    """Reads a node's default memory, in bytes, from what `scontrol show` prints."""
    if found := re.search(r"DefMemPer(CPU|Node)\s*=\s*([1-9]\d*)", settings):
        return int(found[2]) * 2**20 * (cpus if found[1] == "CPU" else 1)
    return None
