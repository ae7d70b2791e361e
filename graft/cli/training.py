"""`graft train` and `graft plan`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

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
    print_json,
    print_table,
)
from graft.cli.dry_run import OnOption, check_job, refuse_target
from graft.cli.jobs import start_job
from graft.core.errors import InputError

if TYPE_CHECKING:
    from graft.launch.control.capacity import Runs
    from graft.trainer.config import TrainConfig

AmendOption = Annotated[
    bool, typer.Option("--amend", help="Apply a changed rate, budget, mix or stages from the newest checkpoint on.")
]


def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A train config, in YAML.")],
    out: OutArgument,
    profile: Annotated[bool, typer.Option("--profile", help="Write a profiler trace of a few steps.")] = False,
    amend: AmendOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the run, and write nothing.")] = False,
    on: OnOption = None,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Continue pretraining a model.

    The trained model is written to OUT/model. `graft init train` writes a config to start from.

    \b
    Examples:
      graft train train.yaml runs/trained --set steps=2000
      graft train train.yaml runs/trained --amend --set optimizer.learning_rate=1e-4
      graft train train.yaml gs://my-bucket/trained --cluster tpu.yaml --detach
    """
    from graft.launch.control.job import Job
    from graft.pipeline.commands import TrainCommand

    job = Job(TrainCommand(read_train_config(config, overrides or ()), profile, amend), out, hosts=hosts)
    if dry_run:
        check_job(job, cluster, as_json, print_dry_run, on)
    else:
        refuse_target(on)
        start_job(job, cluster, detach, as_json, print_trained)


def read_train_config(file: str, overrides: Iterable[str]) -> "TrainConfig":
    """Reads a train config from a YAML file, and applies `--set`."""
    from graft.commands.init import refuse_other_kinds
    from graft.core.config import validate
    from graft.core.yaml_files import read_yaml
    from graft.trainer.config import TrainConfig

    settings = read_yaml(file, overrides)
    refuse_other_kinds(file, settings, "train")
    return validate(TrainConfig, settings, file)


def print_dry_run(plan: Result) -> None:
    print(f"{plan['folder']} is already finished." if plan["finished"] else "The checks passed. Nothing was written.")


def print_arms(result: Result) -> None:
    """Prints the arms of a sweep, if the result is one's."""
    rows = []
    for label, arm in result.get("arms", {}).items():
        score = "diverged" if arm["diverged"] else f"{arm['bits_per_byte']:.4f}"
        rows.append([label, score, "best" if label == result["best"] else ""])
    if rows:
        print_table(["arm", "bits per byte", ""], rows)


def print_trained(result: Result) -> None:
    print_arms(result)
    print(f"Trained {result['steps']:,} steps on {result['tokens']:,} tokens. The model is {result['model']}")
    if result.get("adapter"):
        print(f"The adapter is {result['adapter']}")
    if result.get("skipped_steps"):
        print(f"Skipped {count_of(result['skipped_steps'], 'step')}. Their tokens are not counted.")
    if result.get("report"):
        print(f"Report: {result['report']}")


def plan(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A train config, or a recipe.")],
    on: Annotated[
        str | None, typer.Option(metavar="TARGET", help="The hardware, such as v5e-16, 2xv5e-256 or h100-8.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="FILE", help="In place of --on: rank all the hardware of a cluster file.")
    ] = None,
    compiled: Annotated[bool, typer.Option("--compile", help="Also get the memory use from the compiler.")] = False,
    mfu: Annotated[
        float,
        typer.Option(min=0.01, max=1, metavar="FRACTION", help="The share of peak FLOPs to assume. Default: 0.45."),
    ] = 0.45,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Estimate the memory and the time that training needs.

    It needs no accelerator, and exits with 1 if the run does not fit.

    \b
    Examples:
      graft plan gemma3-12b-tpu.yaml --on v6e-64
      graft plan gemma3-12b-tpu.yaml --cluster tpu.yaml
    """
    from graft.commands.plan import plan, read_run
    from graft.core.storage import is_file, locate
    from graft.core.yaml_files import read_yaml
    from graft.pipeline.recipes import load_recipe
    from graft.pipeline.recipes.planning import all_runs, plan_training

    if (on is None) == (cluster is None):
        raise InputError("`graft plan` needs either --on or --cluster.", "Give one of them, as in --on v6e-64.")
    if compiled and cluster:
        raise InputError("--compile compiles for one target.", "Give --on TARGET in place of --cluster.")
    if is_file(locate(config)) and not isinstance(read_yaml(config).get("stages"), dict):
        train_config = read_train_config(config, overrides or ())
        result = plan(train_config, on, compiled, mfu) if on else _rank({"": read_run(train_config)}, cluster, mfu)
    else:
        recipe = load_recipe(config, overrides or ())
        result = plan_training(recipe, on, compiled, mfu) if on else _rank(all_runs(recipe), cluster, mfu)
    if as_json:
        print_json(result)
    elif cluster:
        _print_ranking(result)
    else:
        for name, stage_plan in result.get("stages", {config: result}).items():
            _print_plan(name, stage_plan)
    raise typer.Exit(0 if result["fits"] else 1)


def _rank(runs: "Runs", cluster: str | None, mfu: float) -> Result:
    from graft.launch.clusters import ClusterFile
    from graft.launch.control.capacity import rank, topology_of

    shapes = ClusterFile.read(cluster or "").backend.shapes()
    if not any(map(topology_of, shapes)):
        fix = "Give --on TARGET. A Slurm or Kubernetes file can also name its GPU, as in `gpu: h100`."
        raise InputError(f"{cluster} names no accelerator that the planner knows.", fix)
    ranking = rank(runs, shapes, mfu)
    return {"fits": not ranking[0].refusals, "mfu": mfu, "shapes": [each.to_json() for each in ranking]}


def _print_ranking(result: Result) -> None:
    from graft.core.sizes import format_size

    fitting, rows = [shape for shape in result["shapes"] if shape["fits"]], []
    for shape in fitting:
        kind = {None: "", True: "spot", False: "on demand"}[shape["spot"]]
        hours = "" if shape["hours"] is None else f"{shape['hours']:,.1f}"
        memory = format_size(shape["bytes_per_chip"]) if shape["bytes_per_chip"] else ""
        rows.append([shape["target"], shape["zone"] or "", kind, hours, memory])
    if fitting:
        print_table(["shape", "zone", "kind", "hours", "per chip"], rows)
        print(f"\nThe hours assume {result['mfu']:.0%} MFU.")
    if len({shape["region"] for shape in fitting}) > 1:
        print("A job uses only the zones in its bucket's region.")
    if refused := {shape["target"]: shape for shape in result["shapes"] if not shape["fits"]}:
        target, nearest = next(iter(refused.items()))
        print(f"Refused: {count_of(len(refused), 'shape')}, which --json lists. On {target}: {nearest['refused'][0]}")
        if not fitting:
            print(f"  fix: {nearest['advice'][0]}")


def _print_plan(name: str, plan: Result) -> None:
    from graft.core.sizes import format_size

    memory = f"about {format_size(plan['bytes_per_chip'])} of {format_size(plan['available_bytes_per_chip'])} per chip"
    if plan["compiled_bytes_per_chip"]:
        memory += f"; the compiler says {format_size(plan['compiled_bytes_per_chip'])}"
    step = "{precision}, {attention} attention, remat {remat}, gradient_accumulation {gradient_accumulation}"
    lines = {
        "mesh": " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items()),
        "step": step.format_map(plan),
        "memory": memory,
        "output": f"up to {format_size(plan['output_bytes'])}; a checkpoint is {format_size(plan['checkpoint_bytes'])}",
        "time": f"{plan['hours']:,.1f} hours for {plan['tokens']:,} tokens, at an assumed {plan['mfu']:.0%} MFU",
    }
    if plan["mfu_limit"] < plan["mfu"]:
        lines["time"] += f", which the links limit to {plan['mfu_limit']:.0%}"
    verdict = "fits" if plan["fits"] else "does not fit"
    size = f"{plan['parameters'] / 1e9:.2f}B parameters"
    if plan["active_parameters"] < plan["parameters"]:
        size += f", {plan['active_parameters'] / 1e9:.2f}B of them active"
    print(f"{name}: {size}; it {verdict} {plan['target']}.")
    for label, line in lines.items():
        print(f"  {label:8}{line}")
    for advice in plan["advice"]:
        print(f"  {'try':8}{advice}")
