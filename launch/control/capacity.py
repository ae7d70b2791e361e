"""Checks that a job's training runs fit their devices, before anything is queued."""

from pathlib import Path

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import note
from graft.core.sizes import format_size
from graft.launch.control.job import Job
from graft.pipeline.commands import RunCommand
from graft.trainer.hardware import present_platform


def check_fits_target(job: Job, target: str) -> None:
    """Refuses a run whose mesh or memory does not fit the slice that a cluster file asks for."""
    runs = [] if job.hosts else job.unfinished_training_runs()
    with Problems() as problems:
        for config, out in runs:
            from graft.commands.plan import plan
            from graft.models.decoder import open_decoder
            from graft.models.lookup import open_model
            from graft.trainer.planning.estimates import MEMORY_ESTIMATE_MARGIN
            from graft.trainer.topology import parse_target

            if config.accelerator == "cpu" or "merge" in _earlier_commands(job, out):  # which may change its depth
                continue
            try:
                parse_target(target), open_decoder(open_model(config.model))
            except InputError:  # a chip without figures, or a model that the job's own check reports
                continue
            with problems.checking():
                planned = plan(config, target)
                needed, available = planned["bytes_per_chip"], planned["available_bytes_per_chip"]
                if needed > MEMORY_ESTIMATE_MARGIN * available:
                    cause = f"The run in {out} needs about {format_size(needed)} on each chip of the {target}"
                    problems.add(f"{cause}, which has {format_size(available)}.", " Or: ".join(planned["advice"]))


def check_fits_here(job: Job) -> None:
    """Refuses a run that this machine would refuse once it has started JAX."""
    for config, out in [] if job.hosts else job.unfinished_training_runs():
        from graft.commands.train import check_devices, check_here

        if isinstance(job.command, RunCommand) and config.accelerator not in (
            "auto",
            "cpu",
            present_platform(Path("/")),
        ):
            # `graft init` has people check such a recipe on a laptop, before they have a cluster file.
            note(
                f"`{out.name}` needs a {config.accelerator.upper()}, and this machine has none: run it with --cluster."
            )
        elif _earlier_commands(job, out):  # its model does not exist yet
            check_devices(config, THIS_PROCESS)
        else:
            check_here(config, out)


def _earlier_commands(job: Job, out: UPath) -> list[str]:
    """Lists the commands of the recipe's stages that lead to the model of the run in `out`."""
    if not isinstance(job.command, RunCommand):
        return []
    stage = job.command.recipe.stages[out.name]
    return [ancestor.command for ancestor in job.command.recipe.ancestors(stage, stage.parent)]
