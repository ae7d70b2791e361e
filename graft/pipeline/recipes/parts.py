"""Divides a recipe, so that a cluster is held only for the stages that gain from it."""

from graft.commands import train
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import note
from graft.core.storage import Location
from graft.pipeline.recipes.events import each_warning_once
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.preflight import preflight, reserve_repositories, stage_config
from graft.pipeline.recipes.recipe import Recipe, Stage, stage_named
from graft.pipeline.recipes.run import clear_if_stale, run_stage

_ON_CLUSTER = ("train", "eval", "merge")  # a merge needs no accelerator, but it needs to be near its bucket


def last_on_cluster(recipe: Recipe, to_do: list[str]) -> str | None:
    return next((name for name in reversed(to_do) if recipe.stages[name].command in _ON_CLUSTER), None)


def run_before(recipe: Recipe, out: Location) -> None:
    """Expands, and tokenizes for every train stage whose tokenizer is known by then."""
    folder = RunFolder(recipe, out)
    with each_warning_once():
        actions = preflight(folder)
        ready = {name for name, action in actions.items() if action == "skip"}
        reserve_repositories(folder)
        with folder.output.claim():
            folder.save_pins()
            for stage in (stage for stage in recipe.stages.values() if stage.name not in ready):
                if stage.command == "expand" and ready >= set(stage.reads):
                    run_stage(folder, stage, THIS_PROCESS, folder.record(stage).get("finish_id"))
                    ready.add(stage.name)
                elif stage.command == "train" and actions[stage.name] != "update":
                    _tokenize(folder, stage, ready, actions[stage.name] == "redo")


def _tokenize(folder: RunFolder, stage: Stage, ready: set[str], stale: bool) -> None:
    model = stage.parent
    while (source := folder.recipe.stages.get(stage_named(model) or "")) and source.name not in ready:
        if source.command != "train" or stale:
            return
        model = source.parent  # training keeps the tokenizer
    note(f"Tokenizing for {stage.name}.")
    clear_if_stale(folder, stage)
    train.prepare(stage_config(folder, stage), folder.of(stage), folder.resolve(model))
