"""Refuses to train into a bucket that would bill a large amount of pruned checkpoints."""

from statistics import median
from typing import TYPE_CHECKING

from upath import UPath

from graft.core.errors import InputError
from graft.core.sizes import format_size
from graft.launch.control.capacity import Runs
from graft.launch.control.job import Job
from graft.launch.regions import KeptFiles

if TYPE_CHECKING:
    from graft.trainer.planning.run import PlannedRun

MAX_PRUNED_BYTES = 10**12  # about 5 US dollars for a week of soft delete
SLOW_FLOPS = 5e13  # per second: one data-centre GPU, poorly used. It stands in until a run has logged its speed


def check_storage_cost(job: Job, runs: Runs | None = None) -> None:
    """Refuses a large bill for deleted files, and warns of a small one. `runs` are the job's, if they are known."""
    if job.path.protocol != "gs":
        return
    if runs is None:
        runs = {name: run for name, run in job.command.training_runs(job.out).items() if run}
    kept = KeptFiles.of(job.path) if runs else None
    if kept is None:
        return
    pruned = sum(_pruned_bytes(run, job.path / name if name else job.path) for name, run in runs.items())
    if pruned > MAX_PRUNED_BYTES:
        raise InputError(
            f"{kept.cause} This job may prune {format_size(pruned)} of them.",
            f"Run `{kept.command}`. Or save less often, with `checkpoint.every_minutes` and `checkpoint.every_steps`.",
        )
    kept.warn()


def _pruned_bytes(run: "PlannedRun", out: UPath) -> int:
    from graft.trainer.planning.estimates import flops_per_token
    from graft.trainer.planning.storage import checkpoint_bytes
    from graft.trainer.resume import RunHistory

    config, checkpoint, steps = run.config, run.config.checkpoint, run.steps_left
    speeds = [line["tokens_per_second"] for line in RunHistory(out).metrics if line.get("tokens_per_second")]
    speed = median(speeds) if speeds else SLOW_FLOPS / flops_per_token(run.arch, config.sequence_length)
    minutes = steps * config.tokens_per_step / speed / 60
    by_clock = minutes / checkpoint.every_minutes if checkpoint.every_minutes else 0
    by_steps = steps / checkpoint.every_steps if checkpoint.every_steps else 0
    saves = int(min(steps, max(by_clock, by_steps)))
    return max(0, saves - checkpoint.keep) * checkpoint_bytes(run)
