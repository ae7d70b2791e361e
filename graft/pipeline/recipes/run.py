"""Runs a recipe's stages in order, then writes its report."""

from graft.commands.train import check_devices
from graft.core.hosts import Hosts
from graft.core.progress import emit, note
from graft.core.storage import Json, Location
from graft.pipeline.recipes.commands import COMMANDS
from graft.pipeline.recipes.events import StageBegins, each_warning_once
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.preflight import preflight, reserve_repositories, stage_config
from graft.pipeline.recipes.recipe import Recipe, Stage
from graft.pipeline.report import write_report
from graft.pipeline.report.verdict import verdict


def plan_recipe(recipe: Recipe, out: Location) -> Json:
    """Checks every stage, and returns what a run would do with each."""
    folder = RunFolder(recipe, out)
    with each_warning_once():
        actions = preflight(folder)
    stages = {name: {"command": stage.command, "action": actions[name]} for name, stage in recipe.stages.items()}
    return {"folder": str(folder.path), "stages": stages}


def run_recipe(
    recipe: Recipe, out: Location, hosts: Hosts, finish_ids: Json | None = None, last: str | None = None
) -> Json:
    """One part of a launch may end at the stage `last`. `finish_ids` are the stages' own when that launch began."""
    folder = RunFolder(recipe, out)
    with each_warning_once():
        for name, action in preflight(folder).items():
            if recipe.stages[name].command == "train" and action not in ("skip", "update"):
                check_devices(stage_config(folder, recipe.stages[name]), hosts)
        reserve_repositories(folder)
        with folder.output.claim():
            folder.save_pins()
            stages, finish_ids = {}, finish_ids or folder.finish_ids()
            for name, stage in recipe.stages.items():
                stages[name] = run_stage(folder, stage, hosts, finish_ids[name])
                if name == last:
                    return {}
            models = [stages[name]["result"]["model"] for name, stage in recipe.stages.items() if stage.writes_model]
            result = {"folder": str(folder.path), "stages": stages, "model": models[-1] if models else None}
            result["verdict"] = verdict(recipe, stages)
            return result | {"report": str(write_report(folder, result))}


def run_stage(folder: RunFolder, stage: Stage, hosts: Hosts, old_finish_id: str | None) -> Json:
    names = list(folder.recipe.stages)
    title = f"Stage {names.index(stage.name) + 1} of {len(names)}: {stage.name} ({stage.command})"
    if folder.record(stage).get("finish_id") in (None, old_finish_id):  # else an earlier part of this launch did it
        emit(StageBegins(title, name=stage.name))
    clear_if_stale(folder, stage)
    folder.note_inputs(stage)
    config = stage_config(folder, stage)
    result = COMMANDS[stage.command].run(config, folder.of(stage), hosts)
    if skipped := old_finish_id == folder.record(stage)["finish_id"]:
        note(f"Skipped: {stage.name} was finished by an earlier run.")
    if stage.command == "eval":  # under the names that the recipe gave
        written = {folder.resolve(model): model for model in stage.models}
        result = result | {"models": [entry | {"model": written[entry["model"]]} for entry in result["models"]]}
    return {"command": stage.command, "skipped": skipped, "result": result}


def clear_if_stale(folder: RunFolder, stage: Stage) -> None:
    if redone := folder.redone_inputs(stage):
        note(f"It read {' and '.join(redone)}, since redone. Its old output is now {folder.move_aside(stage)}")
