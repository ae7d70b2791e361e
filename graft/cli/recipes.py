"""`graft run` and `graft init`."""

from typing import Annotated

import typer

from graft.cli.common import (
    ClusterOption,
    DetachOption,
    HostsOption,
    JsonOption,
    QuietOption,
    Result,
    SetOption,
    print_json,
    print_table,
)
from graft.cli.dry_run import OnOption, check_job, refuse_target
from graft.cli.evaluation import print_scores
from graft.cli.jobs import start_job
from graft.cli.training import AmendOption, print_arms


def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.")],
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="DIR", help="The output folder. Default: runs/NAME.")
    ] = None,
    corpus: Annotated[
        str | None, typer.Option(metavar="FILE", help="Replace the expand stage's corpus, in every stage that uses it.")
    ] = None,
    amend: AmendOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every stage, and write nothing.")] = False,
    on: OnOption = None,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the stages of a recipe, and write a report.

    Run the same command again to resume. Finished stages are skipped.

    \b
    Examples:
      graft run quickstart
      graft run quickstart --corpus my-text.txt --set trained.train.steps=200
      graft run gemma3-12b-tpu.yaml -o gs://my-bucket/korean --cluster tpu.yaml
    """
    from graft.launch.control.job import Job
    from graft.pipeline.commands import RunCommand
    from graft.pipeline.recipes import load_recipe

    loaded = load_recipe(recipe, overrides or (), corpus, out)
    job = Job(
        RunCommand(loaded.amending() if amend else loaded), loaded.default_out if out is None else out, hosts=hosts
    )
    if dry_run:
        check_job(job, cluster, as_json, _print_plan, on)
    else:
        refuse_target(on)
        start_job(job, cluster, detach, as_json, _print_result)


def _print_plan(plan: Result) -> None:
    rows = [[name, stage["command"], stage["action"]] for name, stage in plan["stages"].items()]
    print_table(["stage", "command", "to do"], rows)
    print(f"\nEvery stage passed its checks. Nothing was written to {plan['folder']}.")


def _print_result(result: Result) -> None:
    stages, verdict = result["stages"].values(), result["verdict"]
    for stage in stages:
        if stage["command"] == "eval":
            _print_scores(stage["result"])
        elif stage["command"] == "train":
            print_arms(stage["result"])
    if verdict:
        print(f"\n{verdict['headline']}", *verdict["details"], sep="\n  ")
        print(f"\nModel:  {result['model']}")
    for export in (stage["result"] for stage in stages if stage["command"] == "export"):
        print(f"Export: {' and '.join(filter(None, [export['model'], export['hub']]))}", *export["advice"], sep="\n  ")
    print(f"Report: {result['report']}")


def _print_scores(scores: Result) -> None:
    from graft.pipeline.report.summary import samples_by_prompt, score_table

    texts, rows = score_table(scores)
    print()
    if texts:
        print_table(["model", *(f"{text}\n{unit}" for text in texts for unit in ("tokens/kB", "bits/byte"))], rows)
        print()
    print_scores(scores["models"], "tasks", "lm_eval")
    for prompt, samples in samples_by_prompt(scores).items():
        print(f"\nPrompt: {prompt!r}")
        for sample in samples:
            print(f"  {sample['model']}: {sample['answer']!r}{'' if sample['stopped'] else ' (cut off)'}")


def init(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A bundled config. Leave it out to list them all.")
    ] = None,
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="The file to write. Default: NAME.yaml.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a bundled recipe, or a train, merge or cluster config.

    \b
    Examples:
      graft init
      graft init gemma3-12b-tpu my-recipe.yaml
    """
    from graft.commands.init import examples, init, listing

    if name is None and as_json:
        configs = {key: {"kind": example.kind, "summary": example.summary} for key, example in examples().items()}
        print_json({"configs": configs})
    elif name is None:
        print(f"`graft init NAME` copies one of these for you to edit:\n{listing()}")
    elif as_json:
        print_json(init(name, file))
    else:
        result = init(name, file)
        print(f"Wrote {result['file']}, with a schema beside it for your editor.")
        print(f"Edit it, then check it:\n  {result['next']}")
