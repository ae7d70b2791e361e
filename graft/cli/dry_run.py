"""Prints the `--dry-run` of `run`, `train` and `merge`."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from graft.cli.common import Result, print_json
from graft.core.errors import InputError
from graft.core.sizes import format_size

if TYPE_CHECKING:
    from graft.launch.control.job import Job

OnOption = Annotated[
    str | None,
    typer.Option("--on", metavar="TARGET", help="With --dry-run, check for this hardware, such as v6e-64 or h100-8."),
]


def check_job(
    job: "Job", cluster: str | None, as_json: bool, print_plan: Callable[[Result], None], target: str | None = None
) -> None:
    """Does the job's `--dry-run`, and prints what it would do. It prints the summary of a refused job too."""
    from graft.launch.clusters import ClusterFile
    from graft.launch.control.dry_run import dry_run

    on_refusal = partial(_print_refused, as_json)
    plan = dry_run(job, None if cluster is None else ClusterFile.read(cluster), target, on_refusal)
    if as_json:
        print_json(plan)
        return
    if cluster is not None:
        _print_requests(plan["cluster"])
    if plan.keys() - {"cluster", "summary"}:  # else the command's own checks could not be made
        print_plan(plan)
    if "summary" in plan:
        print()
        _print_summary(plan["summary"])


def refuse_target(target: str | None) -> None:
    """Refuses `--on` for a job that really runs."""
    if target:
        raise InputError("--on is only for --dry-run.", "To run on other hardware, give --cluster FILE.")


def _print_refused(as_json: bool, summary: Result) -> None:
    if as_json:
        print_json({"summary": summary})
    else:
        _print_summary(summary)


def _print_requests(cluster: Result) -> None:
    sections = {"The job, which the driver gets as one encoded argument": json.dumps(cluster["job"], indent=2)}
    if cluster["copies"]:
        sections["Inputs to copy first"] = "\n".join(f"{old} -> {new}" for old, new in cluster["copies"].items())
    if cluster["secrets"]:
        sections["Environment variables that are sent as secrets"] = " ".join(cluster["secrets"])
    for title, text in (sections | cluster["requests"]).items():
        print(f"# ---- {title}\n{text.rstrip()}\n")


def _print_summary(summary: Result) -> None:
    rows: dict[str, list[str]] = {"slice": _hardware(summary)}
    if summary["hours"] is not None:
        rows["hours"] = [f"about {summary['hours']:,.1f} of training"]
    if summary["bytes_per_chip"]:
        needed, available = (format_size(summary[key]) for key in ("bytes_per_chip", "available_bytes_per_chip"))
        rows["memory"] = [f"about {needed} of {available} per chip"]
    rows["epochs"] = [
        f"{_epochs(count)} of {path}" + (f", in {name}" if len(summary["epochs"]) > 1 else "")
        for name, by_path in summary["epochs"].items()
        for path, count in by_path.items()
    ]
    rows["duplicates"] = [
        f"at least {share:.1%} of {path}, by a sample"
        for path, share in {
            path: s for by_path in summary["duplicates"].values() for path, s in by_path.items()
        }.items()
    ]
    rows["context"] = [
        f"about {share:.1%} of the tokens of `{name}` lie past the base's old context"
        for name, share in summary["past_old_context"].items()
    ]
    if summary["output_bytes"]:
        most, one = (format_size(summary[key]) for key in ("output_bytes", "checkpoint_bytes"))
        rows["storage"] = [f"up to {most} for training; a checkpoint is {one}"]
    places: dict[str, list[str]] = {}
    for name, place in summary["stages"].items():
        places.setdefault(place, []).append(name)
    rows["stages"] = [f"{', '.join(names)} on {place}" for place, names in places.items()]
    rows["offline"] = [f"{name} {reason}" for name, reason in summary["unreachable"].items()]
    rows["not checked"] = summary["unchecked"]
    rows["refused"] = summary["refused"] or ["nothing"]
    print("Summary")
    for label, lines in rows.items():
        for index, line in enumerate(lines):
            print(f"  {'' if index else label:13}{line}", flush=True)


def _epochs(count: float | None) -> str:
    if count is None:
        return "an unknown number"
    return f"about {count:.2g}" if count < 10 else f"about {count:,.0f}"


def _hardware(summary: Result) -> list[str]:
    if not summary["target"]:
        return []
    text = summary["target"] + (f" in {summary['zone']}" if summary["zone"] else "")
    if summary["spot"] is not None:
        text += ", spot" if summary["spot"] else ", on demand"
    return [f"{text}: the fastest of {summary['shapes']} shapes that fit" if summary["shapes"] > 1 else text]
