"""Starts the job of `run`, `train` or `merge`, and has the commands for one: status, logs, wait, stop, move."""

import shlex
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from graft.cli.common import JsonOption, QuietOption, Result, print_json
from graft.core.errors import JobError
from graft.core.process import is_stdout_lost
from graft.core.progress import amount, note
from graft.core.sizes import format_size

if TYPE_CHECKING:
    from graft.launch.control.job import Job

Printer = Callable[[Result], None]
JobArgument = Annotated[str, typer.Argument(metavar="DIR", help="The job's output folder or bucket URL.")]


def start_job(job: "Job", cluster: str | None, detach: bool, as_json: bool, print_result: Printer) -> Result | None:
    """Runs the job, and prints and returns its result. Or starts it, and says how to watch it."""
    from graft.launch.clusters import ClusterFile
    from graft.launch.control.status import status
    from graft.launch.control.submit import launch, run_here

    if cluster is None and not detach:
        result: Result | None = run_here(job)
    else:
        result = launch(job, None if cluster is None else ClusterFile.read(cluster), wait=not detach)
    if as_json:
        print_json(status(job.path) if result is None else result)
    elif result is not None:
        print_result(result)
    else:
        folder = shlex.quote(job.out)
        print("The job has started, and keeps running if this terminal closes. The same command attaches to it.")
        print(f"  graft status {folder}\n  graft logs {folder} --follow\n  graft stop {folder}")
    return result


def status(folder: JobArgument, as_json: JsonOption = False) -> None:
    """Show a job's progress, scores, speed and use of time.

    \b
    Example:
      graft status runs/quickstart
    """
    from graft.launch.control.status import job_folder, latest_metrics, status

    out = job_folder(folder)
    job = status(out) | latest_metrics(out)
    if as_json:
        print_json(job)
    else:
        _print_status(job)


def _print_status(job: Result) -> None:
    from graft.core.time_account import TimeAccount, format_duration

    print(f"graft {job['command']} in {job['folder']}: {job['state']}")
    if job["detail"]:
        print(job["detail"])
    lines, position = {"Stage": job["stage"]}, job["position"]
    if position and position["unit"] != "steps":
        lines["Progress"] = f"{position['label']}, {amount(position['done'], position['total'], position['unit'])}"
    if job["step"] is not None:
        lines["Step"] = f"{job['step']:,} of {job['steps']:,}"
    if job["loss"] is not None:
        lines["Loss"] = f"{job['loss']:.3f}"
    if scores := {key: value for key, value in (job["scores"] or {}).items() if "/" in key and value is not None}:
        shown = (
            f"{key.partition('/')[2]} {value:.3f} {key.partition('/')[0].replace('_', ' ')}"
            for key, value in scores.items()
        )
        lines["Held out"] = f"{', '.join(shown)}, at step {job['scores']['step']:,}"
    if job["tokens_per_second"]:
        lines["Speed"] = f"{job['tokens_per_second']:,.0f} tokens/s"
    if job["eta_seconds"] is not None:
        lines["ETA"] = timedelta(seconds=job["eta_seconds"])
    lines["Restarts"] = job["restarts"]
    if job["lost_steps"]:
        lines["Lost steps"] = f"{job['lost_steps']:,}"
    if job["seconds"]:
        rows = TimeAccount(job["time"], job["lost_steps"]).rows()
        lines["Time"] = f"{format_duration(job['seconds'])}, {job['useful_share']:.0%} of it useful"
        lines["Time"] += "".join(f"\n  {title:<10}{duration} {share:>4}" for title, duration, share in rows)
    lines["Cluster"] = job["cluster"]
    for role in ("controller", "driver"):
        if job[role]:
            lines[role.title()] = f"process {job[role]['pid']} on {job[role]['host']}"
    for title, value in lines.items():
        if value is not None:
            print(f"{title + ':':<12}{value}")


def logs(
    folder: JobArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    quiet: QuietOption = False,
) -> None:
    """Print a job's log, from all of its attempts.

    \b
    Example:
      graft logs runs/quickstart --follow
    """
    from graft.launch.control.status import job_folder
    from graft.launch.control.submit import log_lines

    for line in log_lines(job_folder(folder), follow):
        if not quiet or line.kind != "note":
            print(line, flush=True)
        if is_stdout_lost():
            return


def wait(folder: JobArgument, quiet: QuietOption = False, as_json: JsonOption = False) -> None:
    """Wait until a job ends, and exit with its code.

    \b
    Example:
      graft wait gs://my-bucket/korean
    """
    from graft.launch.control.job_state import Outcome
    from graft.launch.control.status import job_folder, status, wait_for_outcome

    out = job_folder(folder)
    outcome = wait_for_outcome(out)
    if as_json:
        print_json(status(out))
    if outcome == Outcome.of(KeyboardInterrupt()):
        note(str(outcome.error))
        raise KeyboardInterrupt  # for its exit code
    if outcome.error:
        raise outcome.error
    if not as_json:
        print(f"The job in {out} has finished.")


def stop(folder: JobArgument, quiet: QuietOption = False, as_json: JsonOption = False) -> None:
    """Make a job save and stop, and release its cluster.

    To resume the job, run the command that started it.

    \b
    Example:
      graft stop gs://my-bucket/korean
    """
    from graft.launch.control.status import job_folder, status
    from graft.launch.control.submit import stop

    out = job_folder(folder)
    was_running = stop(out)
    job = status(out)
    if was_running and job["state"] == "failed":
        raise JobError(f"The job did not stop cleanly. {job['detail']}", "See `graft cluster status`.")
    if as_json:
        print_json(job)
    elif was_running and job["state"] == "stopped":
        print(f"The job in {out} has stopped. To resume it, run the command that started it.")
    else:
        print(f"No job is running in {out}. Its state is: {job['state']}.")


def move(
    folder: JobArgument,
    new: Annotated[str, typer.Argument(metavar="NEW", help="A new or empty folder, or a bucket URL.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much would be copied.")] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a stopped job to another folder or bucket.

    Only what the job needs in order to go on is copied, with its history. DIR stays as it is.

    \b
    Example:
      graft move gs://in-europe/korean gs://in-america/korean
    """
    from graft.launch.control.move import move_job

    moved = move_job(folder, new, dry_run)
    if as_json:
        print_json(moved)
    elif dry_run:
        sizes = format_size(moved["bytes"]), format_size(moved["bytes_across_regions"])
        print(f"The move would copy {sizes[0]}, of which {sizes[1]} across regions.")
    else:
        print(f"The job is in {moved['folder']}. To resume it, run the command that started it with that folder.")
        print(f"{moved['source']} is unchanged. Delete it once the job has resumed.")
