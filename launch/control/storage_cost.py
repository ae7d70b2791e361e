"""Refuses to train into a bucket that would bill a large amount of pruned checkpoints."""

from contextlib import suppress
from statistics import median
from typing import TYPE_CHECKING

from upath import UPath

from graft.core.errors import InputError
from graft.core.sizes import format_size
from graft.launch.control.job import Job
from graft.launch.regions import KeptFiles

if TYPE_CHECKING:
    from graft.trainer.config import TrainConfig

MAX_PRUNED_BYTES = 10**12  # about 5 US dollars for a week of soft delete
SLOW_FLOPS = 5e13  # per second: one data-centre GPU, poorly used. It stands in until a run has logged its speed


def check_storage_cost(job: Job) -> None:
    """Refuses a large bill for deleted files, and warns of a small one."""
    runs = job.unfinished_training_runs() if job.path.protocol == "gs" else []
    kept = KeptFiles.of(job.path) if runs else None
    if kept is None:
        return
    pruned = sum(_pruned_bytes(config, out) for config, out in runs)
    if pruned > MAX_PRUNED_BYTES:
        raise InputError(
            f"{kept.cause} This job may prune {format_size(pruned)} of them.",
            f"Run `{kept.command}`. Or save less often, with `checkpoint.every_minutes` and `checkpoint.every_steps`.",
        )
    kept.warn()


def _pruned_bytes(config: "TrainConfig", out: UPath) -> int:
    from graft.models.decoder import open_decoder
    from graft.models.lookup import open_model
    from graft.trainer.planning.estimates import checkpoint_bytes, flops_per_token
    from graft.trainer.resume import RunHistory
    from graft.trainer.stages import last_step

    with suppress(InputError):  # which the job's own check reports
        history, checkpoint = RunHistory(out), config.checkpoint
        arch = open_decoder(open_model(config.model)).architecture
        steps = last_step(config) - (int(history.newest_checkpoint.name) if history.newest_checkpoint else 0)
        speeds = [line["tokens_per_second"] for line in history.metrics if line.get("tokens_per_second")]
        speed = median(speeds) if speeds else SLOW_FLOPS / flops_per_token(arch, config.sequence_length)
        by_clock = (
            steps * config.tokens_per_step / speed / 60 / checkpoint.every_minutes if checkpoint.every_minutes else 0
        )
        by_steps = steps / checkpoint.every_steps if checkpoint.every_steps else 0
        saves = int(min(steps, max(by_clock, by_steps)))
        return max(0, saves - checkpoint.keep) * checkpoint_bytes(config, arch)
    return 0
