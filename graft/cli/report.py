"""`graft report`."""

from typing import Annotated

import typer

from graft.cli.common import JsonOption, QuietOption, print_json
from graft.cli.jobs import JobArgument


def report(
    folder: JobArgument,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="FILE", help="The page to write. Default: DIR/report.html.")
    ] = None,
    others: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="RUN", help="Draw another training run on the same charts. Repeatable."),
    ] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a recipe's or a run's report, also while it runs.

    \b
    Examples:
      graft report runs/quickstart
      graft report gs://my-bucket/korean -o korean.html
      graft report runs/cooldown --with runs/other-cooldown
    """
    from graft.core.time_account import TimeAccount
    from graft.launch.control.status import job_folder, status
    from graft.pipeline.report import report

    path = job_folder(folder)
    job = status(path)
    account = TimeAccount(job["time"], job["lost_steps"]) if job["time"] else None
    result = report(path, out, others or (), job["state"], account)
    if as_json:
        print_json(result)
    else:
        if verdict := result["verdict"]:
            print(verdict["headline"], *verdict["details"], sep="\n  ", end="\n\n")
        print(f"Report: {result['report']}")
