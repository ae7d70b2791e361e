"""`graft search`."""

from typing import Annotated

import typer

from graft.cli.common import (
    ClusterOption,
    DetachOption,
    HostsOption,
    JsonOption,
    OutArgument,
    QuietOption,
    Result,
    SetOption,
    count_of,
    print_table,
)
from graft.cli.dry_run import check_job
from graft.cli.jobs import start_job

VALUES_SHOWN = 12


def search(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A merge config with ranges, or mergekit-evolve's.")],
    out: OutArgument,
    trials: Annotated[int | None, typer.Option(metavar="N", help="How many merges to score. Default: 20.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, but read no weights.")] = False,
    overrides: SetOption = None,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the weights of a merge that score best.

    In CONFIG, write a parameter as a range, such as {min: 0, max: 1.5}, and name texts or tasks under `search`. Only
    the winner is written, to OUT/model, with its mergekit file OUT/best.yaml.

    \b
    Examples:
      graft search search.yaml runs/searched
      graft search search.yaml runs/searched --trials 60 --hosts 4
    """
    from graft.commands.search_config import read_search
    from graft.launch.control.job import Job
    from graft.pipeline.commands import SearchCommand
    from graft.pipeline.verdicts import require_passed_check

    settings = [*(overrides or ()), *([] if trials is None else [f"search.trials={trials}"])]
    job = Job(SearchCommand(read_search(config, settings, out)), out, hosts=hosts)
    if dry_run:
        check_job(job, cluster, as_json, _print_plan)
    elif result := start_job(job, cluster, detach, as_json, _print_result):
        require_passed_check(result)


def _print_plan(plan: Result) -> None:
    from graft.core.sizes import format_size

    rows = [[name, *(f"{value:g}" for value in each.values())] for name, each in plan["numbers"].items()]
    print_table(["number", "min", "max", "start"], rows)
    if estimate := plan["merge"]:
        print(f"Reads:  {format_size(estimate['input_bytes'])} in each of {count_of(plan['trials'], 'trial')}")
        print(f"Writes: only the winner, {format_size(estimate['output_bytes'])}")
    print("The checks passed. Nothing was written.")


def _print_result(result: Result) -> None:
    from graft.merge.search.report import describe_difference

    best = result["best"]
    print(f"Trial {best['trial']} of {len(result['trials'])} had the lowest loss, {best['loss']:.4f}.")
    if len(best["values"]) <= VALUES_SHOWN:
        print_table(["number", "value"], [(name, f"{value:g}") for name, value in best["values"].items()])
    rows = [
        [each["model"], *(f"{x:.4f}" for x in (*each["scores"].values(), each["loss"])), describe_difference(each)]
        for each in result["held_out"]
    ]
    print_table(["on held-out data", *best["scores"], "loss", "minus the winner's"], rows)
    print(f"Wrote {result['model']}, {result['config']} and {result['report']}")
