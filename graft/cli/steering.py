"""`graft branch` and `graft average`."""

from typing import Annotated

import typer

from graft.cli.common import (
    ClusterOption,
    DetachOption,
    HostsOption,
    JsonOption,
    OutArgument,
    QuietOption,
    SetOption,
    print_json,
)
from graft.cli.dry_run import check_job
from graft.cli.jobs import start_job
from graft.cli.training import AmendOption, print_dry_run, print_trained


def branch(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A run's checkpoint, or an export with optimizer state.")
    ],
    out: OutArgument,
    cooldown: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Take this many more steps, decaying the rate to zero.")
    ] = None,
    amend: AmendOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the branch, and write nothing.")] = False,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train on from a checkpoint, in a new folder.

    The branch has the checkpoint's settings, optimizer state and place in the data. --set changes its settings.

    \b
    Examples:
      graft branch runs/trained/checkpoints/8000 runs/cooled --cooldown 1000
      graft branch runs/trained/checkpoints/8000 runs/slower --set optimizer.learning_rate=1e-4
    """
    from graft.commands.branch import BranchConfig, started, train_config
    from graft.core.config import validate
    from graft.launch.control.job import Job
    from graft.pipeline.commands import TrainCommand

    asked = validate(BranchConfig, {"model": checkpoint, "cooldown": cooldown}, "graft branch")
    config = train_config(asked, out, overrides or ())
    if dry_run:
        check_job(Job(TrainCommand(config, amend=amend), out, hosts=hosts), cluster, as_json, print_dry_run, None)
    else:
        with started(asked, config, out, detach) as is_amendment:
            command = TrainCommand(config, amend=is_amendment or amend)
            start_job(Job(command, out, hosts=hosts), cluster, detach, as_json, print_trained)


def average(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The output folder of a training run, which may go on.")],
    out: OutArgument,
    last: Annotated[
        int | None, typer.Option(metavar="N", help="How many checkpoints. Default: as many as the run keeps.")
    ] = None,
    weights: Annotated[
        str, typer.Option(metavar="KIND", help="equal (the default), or decay to stand in for a 1 - sqrt(t) decay.")
    ] = "equal",
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="bf16, f16 or f32. Default: that of the run's model.")
    ] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the mean of a run's last checkpoints as a model.

    \b
    Example:
      graft average runs/trained runs/averaged --last 5
    """
    from graft.commands.average import AverageConfig, average
    from graft.core.config import validate

    settings = {"run": run, "last": last, "weights": weights, "dtype": dtype}
    result = average(validate(AverageConfig, settings, "graft average"), out)
    if as_json:
        print_json(result)
    else:
        print(f"Averaged steps {', '.join(map(str, result['steps']))}. The model is {result['model']}")
