from typing import Annotated, Any

import typer

from graft.cli.common import ClusterOption, DetachOption, HostsOption, JsonOption, SetOption, print_table
from graft.cli.jobs import rehearse_job, start_job


def register(app: typer.Typer) -> None:
    app.command()(run)


def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled name: quickstart.")],
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="DIR", help="The folder to write; runs/NAME by default.")
    ] = None,
    corpus: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use FILE wherever the recipe uses its expansion corpus.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every stage, and write nothing.")] = False,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    overrides: SetOption = None,
    json: JsonOption = False,
) -> None:
    """Run a recipe's stages through Ray, and write a report. Run it again to resume."""
    from graft.launch.control.job import Job
    from graft.pipeline.recipes import load_recipe

    loaded = load_recipe(recipe, overrides or (), corpus, out)
    stages = {name: {stage.command: stage.settings} for name, stage in loaded.stages.items()}
    job = Job("run", stages, f"runs/{loaded.name}" if out is None else out, {"name": loaded.name}, hosts)
    if dry_run:
        rehearse_job(job, cluster, json, _print_plan)
    else:
        start_job(job, cluster, detach, json, _print_run)


def _print_plan(plan: dict[str, Any]) -> None:
    rows = [[name, stage["command"], stage["action"]] for name, stage in plan["stages"].items()]
    print_table(["stage", "command", "to do"], rows)
    print(f"\nEvery stage passed its checks. Nothing was written to {plan['folder']}.")


def _print_run(result: dict[str, Any]) -> None:
    from graft.pipeline.report.table import samples_by_prompt, score_table

    for scores in (stage["result"] for stage in result["stages"].values() if stage["command"] == "eval"):
        texts, rows = score_table(scores)
        print()
        print_table(["model", *(f"{text}\n{unit}" for text in texts for unit in ("tokens/kB", "bits/byte"))], rows)
        for prompt, samples in samples_by_prompt(scores).items():
            print(f"\nPrompt: {prompt!r}")
            for sample in samples:
                print(f"  {sample['model']}: {sample['answer']!r}{'' if sample['stopped'] else ' (cut off)'}")
    if verdict := result["verdict"]:
        print(f"\n{verdict['headline']}", *verdict["details"], sep="\n  ")
        print(f"\nModel:  {result['model']}")
    for export in (stage["result"] for stage in result["stages"].values() if stage["command"] == "export"):
        print(f"Export: {' and '.join(filter(None, [export['model'], export['hub']]))}", *export["advice"], sep="\n  ")
    print(f"Report: {result['report']}")
