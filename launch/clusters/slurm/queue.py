"""Asks Slurm about a job, as seldom as it can: each question loads the controller that the whole site shares."""

import getpass
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from graft.launch.clusters.programs import run_program
from graft.launch.clusters.slurm.script import ENDED

FIX = "Correct the cluster file. `sinfo` lists the partitions and their limits."
ASK_SECONDS = 30
_FAILED = {"BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
GONE = {"", "CANCELLED", "COMPLETED", *_FAILED}


class SlurmJob(NamedTuple):
    number: str = ""
    state: str = ""
    reason: str = ""


@dataclass(frozen=True)
class _Answer:
    job: SlurmJob
    asked_at: float
    log_size: int


_answers: dict[str, _Answer] = {}  # by the job's name


def newest_job(name: str) -> SlurmJob:
    """Returns this user's newest job of that name, with empty fields if Slurm knows of none."""
    _answers.pop(name, None)
    mine = [f"--user={getpass.getuser()}", f"--name={name}"]
    listed = run_program(
        ["squeue", "--noheader", "--all", "--states=all", "--sort=-i", "--format=%i|%T|%r", *mine], FIX
    )
    return SlurmJob(*listed.partition("\n")[0].split("|", 2))


def polled_job(name: str, log: Path) -> SlurmJob:
    """Like `newest_job`, but repeats a recent answer unless the job's log shows that it has started or ended."""
    (size, has_ended), last = _read_end(log), _answers.get(name)
    if last and last.job.state not in GONE and time.monotonic() - last.asked_at < ASK_SECONDS:
        has_news = has_ended if last.job.state in ("RUNNING", "COMPLETING") else size != last.log_size
        if not has_news:
            return last.job
    _answers[name] = _Answer(newest_job(name), time.monotonic(), size)
    return _answers[name].job


def _read_end(log: Path) -> tuple[int, bool]:
    """Returns the log's size, and whether it ends with the batch script's last line."""
    try:
        with log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - len(ENDED)))
            return size, file.read() == ENDED.encode()
    except OSError:
        return 0, False
