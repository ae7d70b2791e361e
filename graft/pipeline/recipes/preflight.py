"""Checks every stage before the first one starts, and says what a run will do. Writes nothing."""

from typing import Any, Literal

from graft.commands.export import upload
from graft.core.config import validate
from graft.core.errors import InputError, Problems
from graft.core.storage import is_folder
from graft.pipeline.recipes.commands import COMMANDS
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.places import Change
from graft.pipeline.recipes.recipe import Recipe, Stage, stage_named

Action = Literal["run", "resume", "update", "redo", "skip"]


def preflight(folder: RunFolder) -> dict[str, Action]:
    actions: dict[str, Action] = {}
    with Problems() as problems:
        with problems.checking():
            folder.output.check()
        told = set(problems.errors)
        for stage in folder.recipe.stages.values():
            actions[stage.name] = "run"
            found = Problems()
            with found.checking():
                actions[stage.name] = _check_stage(folder, stage, actions)
            for text, error in found.errors.items():
                if text not in told:  # a bad model would come up again in every stage that descends from it
                    told.add(text)
                    problems.add(f"stage `{stage.name}`: {error.cause}", error.mend)
    return actions


def reserve_repositories(folder: RunFolder) -> None:
    """The one check that writes: only creating a repository on the Hub shows for sure that one may."""
    for stage in folder.recipe.stages.values():
        if stage.command == "export" and (config := stage_config(folder, stage)).hub:
            upload.reserve(config)


def stage_config(folder: RunFolder, stage: Stage) -> Any:
    return validate(COMMANDS[stage.command].config, stage.with_models(folder.resolve), stage.command)


def _check_stage(folder: RunFolder, stage: Stage, actions: dict[str, Action]) -> Action:
    recipe, command = folder.recipe, COMMANDS[stage.command]
    with Problems() as problems:
        for name in stage.reads:
            with problems.checking():
                recipe.input_stage(stage, name)
        if problems.errors:
            validate(command.config, stage.settings, stage.command)
            return "run"

        config = stage_config(folder, stage)
        with problems.checking():
            _check_with_stand_ins(folder, stage, {name for name in actions if actions[name] in ("skip", "update")})
        with problems.checking():
            _check_vocabularies(recipe, stage)
        record = folder.record(stage)
        if record and (folder.redone_inputs(stage) or any(actions[name] == "redo" for name in stage.reads)):
            return "redo"
        output = command.output(config, folder.of(stage))
        output.check()
    if not output.result or not is_folder(folder.model_of(stage)):
        return "resume" if record else "run"
    unchanged = record["settings"] == output.settings and all(actions[name] == "skip" for name in stage.reads)
    return "skip" if unchanged else "update"


def _check_with_stand_ins(folder: RunFolder, stage: Stage, written: set[str]) -> None:
    """The command's own check, with each `@name` replaced by the latest of its ancestors that is written."""
    recipe, command = folder.recipe, COMMANDS[stage.command]

    def stand_in(model: str) -> str:
        steps, origin = recipe.ancestry(stage, model)
        return folder.resolve(next((f"@{step.name}" for step in steps if step.name in written), origin))

    def config_with(change: Change) -> Any:
        return validate(command.config, stage.with_models(change), stage.command)

    if stage.command == "merge":  # it must tell a stand-in from the original, which may be another of its inputs
        config = config_with(lambda model: model if stage_named(model) else folder.resolve(model))
        command.check(config, {model: stand_in(model) for model in config.references() if stage_named(model)})
    elif stage.command == "train":
        to_come = [step for step in recipe.ancestry(stage, stage.parent)[0] if step.name not in written]
        command.check(config_with(stand_in), rows_to_come=any(map(_adds_tokens, to_come)))
    elif stage.command == "export":
        source = recipe.stages.get(stage_named(stage.parent) or "")
        to_train = source and source.command == "train" and source.name not in written  # so its moments are to come
        command.check(config_with(stand_in).model_copy(update={"optimizer": False} if to_train else {}))
    else:
        command.check(config_with(stand_in))


def _check_vocabularies(recipe: Recipe, stage: Stage) -> None:
    """Stand-ins hide this: an expanded model's stand-in is the model before its expansion."""
    if stage.command != "merge" or stage.tokenizer_source is not None:
        return
    expansions = {
        model: next((step.name for step in recipe.ancestry(stage, model)[0] if _adds_tokens(step)), None)
        for model in stage.models
    }
    if len(set(expansions.values())) > 1:
        expanded = next(model for model, expansion in expansions.items() if expansion)
        other = next(model for model, expansion in expansions.items() if expansion != expansions[expanded])
        raise InputError(
            f"{expanded} will have the tokens that `{expansions[expanded]}` adds, and {other} will not.",
            f'Say whose tokenizer the merge takes, as in tokenizer: {{source: "{expanded}"}}.',
        )


def _adds_tokens(stage: Stage) -> bool:
    return stage.command == "expand" or (stage.command == "merge" and stage.tokenizer_source == "union")
