"""Checks every stage before the first one starts, and says what a run will do with each. Writes nothing."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Literal

from graft.core.errors import InputError, Problems
from graft.core.storage import refuse_link
from graft.models.lookup import open_adapters, open_model
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.recipe import Recipe
from graft.pipeline.recipes.stages import AnyStage, MergeStage, StandIn, TrainStage, adapters_of, stage_named, step_of
from graft.trainer.config import MAX_STEPS
from graft.trainer.resume import RunHistory
from graft.trainer.stages import last_step
from graft.weights.training import saved_steps

Action = Literal["run", "resume", "update", "redo", "skip"]
FINISHED: tuple[Action, ...] = ("skip", "update")  # the stage's model exists, and will keep its shape


def preflight(folder: RunFolder, last: str | None = None, with_disk: bool = True) -> dict[str, Action]:
    """Returns the action of each stage up to `last`, or raises the problems of all of them together."""
    actions: dict[str, Action] = {}
    with Problems() as problems:
        with problems.checking():
            folder.output.check()
        reported = set(problems.errors)
        for stage in folder.recipe.until(last):
            actions[stage.name] = "run"
            found = Problems()
            with found.checking():
                actions[stage.name] = _check_stage(folder, stage, actions, with_disk)
            for text, error in found.errors.items():
                if text not in reported:  # a bad model would come up again in every stage that descends from it
                    reported.add(text)
                    problems.add(f"stage `{stage.name}`: {error.cause}", error.mend)
    return actions


def check_references(recipe: Recipe) -> None:
    """Makes the checks that need no file: what each `@name` means, and whether merged models will share tokens."""
    with Problems() as problems:
        for stage in recipe.stages.values():
            with problems.checking(f"stage `{stage.name}`"):
                for model in stage.models:
                    _check_reference(recipe, stage, model)
                if isinstance(stage, MergeStage):
                    _check_vocabularies(recipe, stage)


def _check_stage(folder: RunFolder, stage: AnyStage, actions: Mapping[str, Action], with_disk: bool) -> Action:
    with Problems() as problems:
        for model in stage.models:
            with problems.checking():
                _check_reference(folder.recipe, stage, model)
    action: Action = "run"
    with Problems() as problems:
        with problems.checking():
            action = _choose_action(folder, stage, actions)
        if action not in ("skip", "redo"):
            refuse_link(folder.out(stage))
        if action == "skip" and not stage.rereads_inputs:
            return action
        if action in ("resume", "update") and isinstance(stage, TrainStage) and _has_final_inputs(stage, actions):
            return action  # `check_inputs` has checked all, and knows that a started run can do without its model
        with problems.checking():
            stand_ins = {
                model: _stand_in(folder, stage, model, actions) for model in stage.models if stage_named(model)
            }
            pinned = stage.map_refs("model", lambda model: model if model in stand_ins else folder.resolve(model))
            pinned.check(stand_ins)
            if with_disk and isinstance(pinned, TrainStage) and action == "run":
                pinned.check_disk(stand_ins, folder.out(stage))
        if isinstance(stage, MergeStage):
            with problems.checking():
                _check_vocabularies(folder.recipe, stage)
    return action


def _check_reference(recipe: Recipe, stage: AnyStage, model: str) -> None:
    if "+@" in model:
        raise InputError(
            f"{model} names a stage as an adapter, but a stage writes a whole model.",
            "After the +, or under `lora`, name a PEFT adapter's folder or Hub id.",
        )
    name = stage_named(model)
    if name is not None:
        _check_step(recipe.input_stage(stage, name), model)


def _check_step(run: AnyStage, model: str) -> None:
    if not (step := step_of(model)):
        return
    if not isinstance(run, TrainStage):
        raise InputError(f"{model} names a checkpoint, and `{run.name}` is no train stage.", f"Write @{run.name}.")
    last = MAX_STEPS if any(stage.epochs for stage in run.config.all_stages) else last_step(run.config)
    if not (step.isascii() and step.isdecimal() and len(step) < 12 and step[0] != "0" and int(step) <= last):
        raise InputError(f"`{run.name}` has no step {step}.", f"Name a step from 1 to {last}.")


def _stand_in(folder: RunFolder, stage: AnyStage, model: str, actions: Mapping[str, Action]) -> StandIn:
    """Finds the latest existing model among the ancestors of `@name` or `@name+adapter`."""
    ancestors = folder.recipe.ancestors(stage, model)
    pending = tuple(takewhile(lambda ancestor: actions[ancestor.name] not in FINISHED, ancestors))
    if not pending:
        return StandIn(folder.resolve(model), pending)
    if step_of(model) and actions[pending[0].name] == "resume":
        saved = saved_steps(folder.out(pending[0]) / "checkpoints")
        if saved and int(step_of(model)) not in saved and int(step_of(model)) < saved[0]:
            fix = f"Name one that it has kept ({', '.join(map(str, saved[:10]))}), or a later one."
            raise InputError(f"`{pending[0].name}` is past step {step_of(model)}, and has no checkpoint of it.", fix)
    existing = _model_before(folder, pending[-1], actions)
    if adapters_of(model):
        adapters = folder.resolve_adapters(adapters_of(model))
        if not any(ancestor.adds_tokens or isinstance(ancestor, MergeStage) for ancestor in pending):
            return StandIn(f"{existing}+{adapters}", pending)
        for adapter in open_adapters(adapters):  # its shapes may fit only the real model, so it is checked alone
            _ = adapter.weights
    return StandIn(existing, pending)


def _model_before(folder: RunFolder, stage: AnyStage, actions: Mapping[str, Action]) -> str:
    """Returns the model that an unfinished stage starts from. If that is gone, a checkpoint of the stage does too."""
    model = folder.resolve(stage.parent)
    if isinstance(stage, TrainStage) and actions[stage.name] == "resume":
        try:
            open_model(model)
        except InputError:
            return str(RunHistory(folder.out(stage)).newest_checkpoint or model)
    return model


def _check_vocabularies(recipe: Recipe, stage: MergeStage) -> None:
    """Refuses to merge models that will have different tokens. Their stand-ins, not yet expanded, would hide that."""
    if stage.config.vocabulary is not None:
        return
    expansions = {
        model: next((ancestor.name for ancestor in recipe.ancestors(stage, model) if ancestor.adds_tokens), None)
        for model in stage.models
    }
    if len(set(expansions.values())) > 1:
        expanded = next(model for model, expansion in expansions.items() if expansion)
        other = next(model for model, expansion in expansions.items() if expansion != expansions[expanded])
        raise InputError(
            f"{expanded} will have the tokens that `{expansions[expanded]}` adds, and {other} will not.",
            f'Say whose tokenizer the merge takes, as in tokenizer: {{source: "{expanded}"}}.',
        )


def _has_final_inputs(stage: AnyStage, actions: Mapping[str, Action]) -> bool:
    return all(actions[name] == "skip" for name in stage.reads)


def _choose_action(folder: RunFolder, stage: AnyStage, actions: Mapping[str, Action]) -> Action:
    """Also refuses an output folder that the stage cannot resume."""
    record, out = folder.record(stage), folder.out(stage)
    if record and (folder.redone_inputs(stage) or any(actions[name] == "redo" for name in stage.reads)):
        return "redo"
    resolved = folder.resolved(stage)
    output = resolved.output(out)
    output.check()
    inputs_are_final = _has_final_inputs(stage, actions)
    if record and inputs_are_final:
        resolved.check_inputs(output)
    if not output.result or not stage.is_complete(out):
        return "resume" if record else "run"
    return "skip" if inputs_are_final and resolved.is_up_to_date(output) else "update"
