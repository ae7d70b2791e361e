"""Refuses to train into a bucket that would bill a large amount of pruned checkpoints."""

from contextlib import suppress
from typing import TYPE_CHECKING

from upath import UPath

from graft.core.errors import InputError
from graft.core.output import read_record
from graft.core.sizes import format_size
from graft.launch.control.job import Job
from graft.launch.regions import KeptFiles

if TYPE_CHECKING:
    from graft.trainer.config import TrainConfig

MAX_PRUNED_BYTES = 10**12  # about 5 US dollars for a week of soft delete
MINUTES_PER_STEP = 1  # a slow step, since the real speed is known only on the cluster


def check_storage_cost(job: Job) -> None:
    """Refuses a large bill for deleted files, and warns of a small one."""
    runs = job.training_runs() if job.path.protocol == "gs" else []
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
    from graft.trainer.planning.estimates import checkpoint_bytes
    from graft.trainer.stages import last_step

    steps, checkpoint = last_step(config), config.checkpoint
    with suppress(InputError):  # which the job's own check reports
        if (read_record(out).get("result") or {}).get("steps") != steps:
            by_clock = checkpoint.every_minutes / MINUTES_PER_STEP if checkpoint.every_minutes else steps
            saves = steps // max(1, int(min(by_clock, checkpoint.every_steps or steps)))
            size = checkpoint_bytes(config, open_decoder(open_model(config.model)).architecture)
            return max(0, saves - checkpoint.keep) * size
    return 0
