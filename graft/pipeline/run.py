"""Runs a recipe's stages in order, then writes its report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from graft.commands import export, train
from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.progress import emit, note, spending
from graft.core.storage import Json, Location
from graft.pipeline.events import StageBegins, each_warning_once
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.planning import unfinished_runs
from graft.pipeline.recipes.preflight import FINISHED, Action, preflight
from graft.pipeline.recipes.stages import AnyStage, EvalStage, ExpandStage, ExportStage, TrainStage
from graft.pipeline.report import add_scores_to_cards, save_outline, verdict, write_report
from graft.trainer.hardware import choose_platform
from graft.trainer.planning.step_plan import require_fit
from graft.trainer.topology import Topology


def plan_recipe(recipe: Recipe, out: Location) -> Json:
    """Checks every stage, and returns what a run would do with each."""
    folder = RunFolder(recipe, out)
    with each_warning_once():
        actions = preflight(folder)
    stages = {name: {"command": stage.command, "action": actions[name]} for name, stage in recipe.stages.items()}
    return {"folder": str(folder.path), "stages": stages}


def check_recipe(recipe: Recipe) -> None:
    """Checks every stage as for a new run, whose folder cannot be seen."""
    with each_warning_once(), TemporaryDirectory() as empty:
        preflight(RunFolder(recipe, empty), with_disk=False)


def prepare_recipe(recipe: Recipe, out: Location) -> None:
    """Does the work that needs no cluster: it expands, and tokenizes for each train stage whose tokenizer is known."""
    folder = RunFolder(recipe, out)
    with each_warning_once():
        actions = preflight(folder)
        ready = {name for name, action in actions.items() if action == "skip"}
        with _claimed(folder):
            for name, stage in recipe.stages.items():
                if isinstance(stage, ExpandStage) and name not in ready and ready.issuperset(stage.reads):
                    _run_stage(folder, stage, THIS_PROCESS, folder.record(stage).get("finish_id"))
                    ready.add(name)
            if any(actions[name] != "skip" for name in ready):
                preflight(folder)  # the real models may fail where their stand-ins passed, and no cluster is held yet
            for name, stage in recipe.stages.items():
                if isinstance(stage, TrainStage) and actions[name] not in FINISHED:
                    _tokenize(folder, stage, ready, stale=actions[name] == "redo")


def run_recipe(
    recipe: Recipe,
    out: Location,
    hosts: Hosts,
    finish_ids: Mapping[str, str | None] | None = None,
    last: str | None = None,
) -> Json:
    """Runs or resumes the recipe, and returns what `graft run --json` prints.

    A launch in several parts passes `finish_ids`, those of the stages when it began, to tell what it has done from what
    it has skipped. A part that ends early, after the stage `last`, returns {}.
    """
    folder = RunFolder(recipe, out)
    with each_warning_once():
        _check_hardware(folder, preflight(folder, last), hosts)
        with _claimed(folder, last):
            finish_ids = finish_ids or folder.finish_ids()
            stages = {}
            for name, stage in recipe.stages.items():
                stages[name] = _run_stage(folder, stage, hosts, finish_ids[name])
                if name == last:
                    return {}
            models = [stages[name]["result"]["model"] for name, stage in recipe.stages.items() if stage.writes_model]
            result = {
                "folder": str(folder.path),
                "stages": stages,
                "model": models[-1] if models else None,
                "verdict": verdict(recipe, stages, folder.metrics),
            }
            return result | {"report": str(write_report(folder, result))}


def _check_hardware(folder: RunFolder, actions: Mapping[str, Action], hosts: Hosts) -> None:
    """Makes the checks of each train stage on the hosts, before earlier stages spend their time."""
    to_do = [name for name, action in actions.items() if action not in FINISHED]
    for stage in map(folder.recipe.stages.get, to_do):
        if isinstance(stage, TrainStage):
            list(hosts.spread(choose_platform, [stage.config.accelerator] * hosts.count))
    topologies: dict[str, Topology] = {}
    with Problems() as problems:
        for name, run in unfinished_runs(folder.recipe, folder).items():
            if name.partition("/")[0] in to_do[1:] and run:  # the first makes the rest itself, as soon as it starts
                accelerator = run.config.accelerator
                with problems.checking(f"stage `{name}`"):
                    train.check_hosts(run, hosts)
                    topologies[accelerator] = topologies.get(accelerator) or train.find_topology(accelerator, hosts)
                    require_fit(run.config, run.arch, topologies[accelerator])


@contextmanager
def _claimed(folder: RunFolder, last: str | None = None) -> Iterator[None]:
    """Creates the export stages' Hub repositories, the only sure test of access, then holds the folder."""
    for stage in folder.recipe.until(last):
        if isinstance(stage, ExportStage) and stage.config.hub:
            export.reserve_repository(folder.resolved(stage).config)
    with folder.output.claim():
        folder.save_pins()
        save_outline(folder)
        yield


def _run_stage(folder: RunFolder, stage: AnyStage, hosts: Hosts, old_finish_id: str | None) -> Json:
    names = list(folder.recipe.stages)
    title = f"Stage {names.index(stage.name) + 1} of {len(names)}: {stage.name} ({stage.command})"
    if folder.record(stage).get("finish_id") in (None, old_finish_id):  # else an earlier part of this launch ran it
        emit(StageBegins(title, name=stage.name))
    _move_aside_if_stale(folder, stage)
    folder.record_inputs(stage)
    with spending({"eval": "eval", "export": "save"}.get(stage.command, "setup")):
        result = folder.resolved(stage).run(folder.out(stage), hosts)
    skipped = old_finish_id == folder.record(stage)["finish_id"]
    if skipped:
        note(f"Skipped: {stage.name} was finished by an earlier run.")
    if isinstance(stage, EvalStage):  # show the models under the names that the recipe gave them
        entries = zip(result["models"], stage.config.models, strict=True)
        result = result | {"models": [entry | {"model": model} for entry, model in entries]}
        add_scores_to_cards(folder, stage, result)
    return {"command": stage.command, "skipped": skipped, "result": result}


def _tokenize(folder: RunFolder, stage: TrainStage, ready: set[str], stale: bool) -> None:
    """Fills the stage's token cache if its tokenizer is known: only train stages lie between it and a ready model."""
    model = stage.parent
    for ancestor in folder.recipe.ancestors(stage, stage.parent):
        if ancestor.name in ready:
            break
        if stale or not isinstance(ancestor, TrainStage) or ancestor.config.changes_tokenizer_files:
            return
        model = ancestor.parent
    note(f"Tokenizing for {stage.name}.")
    _move_aside_if_stale(folder, stage)
    folder.resolved(stage).prepare(folder.out(stage), folder.resolve(model))


def _move_aside_if_stale(folder: RunFolder, stage: AnyStage) -> None:
    if redone := folder.redone_inputs(stage):
        aside = folder.move_aside(stage)
        note(f"Its input from {' and '.join(redone)} has changed, so it runs again. Its old output is in {aside}")
