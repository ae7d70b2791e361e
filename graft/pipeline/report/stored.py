"""Rebuilds a recipe and its results from its folder alone, for the report of a job that runs elsewhere or has stopped.

The stages' own job records say what ran. The outline adds the recipe's name, its order, and the stages yet to start.
"""

import os
import re
from collections.abc import Callable
from graphlib import TopologicalSorter

from upath import UPath

from graft.core.config import validate
from graft.core.output import JOB_RECORD, PRIVATE, read_record
from graft.core.records import RecordFormat
from graft.core.storage import Json, list_names
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.stages import STAGE_CLASSES, AnyStage

OUTLINE = RecordFormat("outline of a recipe")
_OUTLINE_FILE = f"{PRIVATE}/outline.json"


def save_outline(folder: RunFolder) -> None:
    """Stores each stage's name and command. The folder must be claimed."""
    commands = {name: stage.command for name, stage in folder.recipe.stages.items()}
    OUTLINE.write(folder.path / _OUTLINE_FILE, {"name": folder.recipe.name, "stages": commands})


def read_recipe(path: UPath) -> tuple[RunFolder, dict[str, str], Json]:
    """Returns the folder with the stages that have started, each stage's command, and the finished stages' results.

    A stage whose input has been made again since counts as not started.
    """
    outline = OUTLINE.read(path / _OUTLINE_FILE)
    names = outline.get("stages") or sorted(name for name in list_names(path) - {PRIVATE} if ".old-" not in name)
    records = {name: record for name in names if (record := read_record(path / name)).get("command") in STAGE_CLASSES}
    as_written = _namer(path, list(outline.get("stages") or records))
    stages = {name: _stage(name, record).map_refs("model", as_written) for name, record in records.items()}
    if not outline:
        stages = _in_order(stages)
    folder = RunFolder(Recipe(outline.get("name", path.name), {}), path)
    finished: Json = {}
    for name, stage in stages.items():
        if finished.keys() >= set(stage.reads) and not folder.redone_inputs(stage):
            folder.recipe.stages[name] = stage
            if result := records[name].get("result"):
                if stage.command == "eval":
                    result["models"] = [entry | {"model": as_written(entry["model"])} for entry in result["models"]]
                finished[name] = {"command": stage.command, "result": result}
    return folder, outline.get("stages") or {name: stage.command for name, stage in stages.items()}, finished


def _stage(name: str, record: Json) -> AnyStage:
    kind = STAGE_CLASSES[record["command"]]
    return kind(name, validate(kind.config_class, record["settings"], f"the record of stage `{name}`"))


def _namer(path: UPath, stages: list[str]) -> Callable[[str], str]:
    """Returns a function that undoes `RunFolder.resolve`. A stage may have run before the folder was moved."""
    written_in = (JOB_RECORD.read(path / name / PRIVATE / "job.json").get("folder") for name in stages)
    roots = {str(path), *(os.path.dirname(folder) for folder in written_in if folder)}
    any_root, any_stage = ("|".join(map(re.escape, each)) for each in (roots, stages))
    in_stage = re.compile(rf"(?:{any_root})/({any_stage})(?:/[^+]*?)??(?:/checkpoints/(\d+))?(?=\+|$)")
    unpinned = {pinned: name for name, pinned in read_record(path).get("remembered", {}).items()}

    def as_written(model: str) -> str:
        if found := in_stage.match(model):
            model = f"@{found[1]}{f':{found[2]}' if found[2] else ''}{model[found.end() :]}"
        return "+".join(unpinned.get(part, part) for part in model.split("+"))

    return as_written


def _in_order(stages: dict[str, AnyStage]) -> dict[str, AnyStage]:
    """Orders the stages of a run that has no outline: each after those that it reads, and otherwise by command."""
    by_command = sorted(stages, key=lambda name: list(STAGE_CLASSES).index(stages[name].command))
    order = TopologicalSorter({name: stages[name].reads for name in by_command}).static_order()
    return {name: stages[name] for name in order if name in stages}
