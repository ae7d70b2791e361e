"""Plans a recipe's train stages before any stage has run, from the shapes that the earlier stages will produce."""

import math
from collections.abc import Collection, Hashable
from contextlib import suppress

from graft.commands.expand import planned_vocab_size
from graft.commands.plan import plan_run, read_run
from graft.core.errors import InputError, Problems
from graft.core.storage import Json, is_bucket
from graft.models.families import read_architecture
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.params import parameter_count
from graft.models.tokenizer.compare import group_tokenizers
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.preflight import check_references
from graft.pipeline.recipes.recipe import Recipe
from graft.pipeline.recipes.stages import AnyStage, Changes, EvalStage, ExpandStage, MergeStage, TrainStage, stage_named
from graft.trainer.planning.run import PlannedRun


class UnknownDepth(InputError):
    """A train stage cannot be planned before an earlier merge has run."""


def plan_training(recipe: Recipe, target: str, compiled: bool, mfu: float) -> Json:
    """Returns the plan of the train stage that needs the most memory, with the tokens and hours of all of them.

    The key `stages` has each stage's own plan.
    """
    plans = {name: plan_run(run, target, compiled, mfu) for name, run in all_runs(recipe).items()}
    largest = max(plans.values(), key=lambda each: each["compiled_bytes_per_chip"] or each["bytes_per_chip"])
    totals = {key: sum(each[key] for each in plans.values()) for key in ("tokens", "hours")}
    return largest | totals | {"fits": all(each["fits"] for each in plans.values()), "stages": plans}


def all_runs(recipe: Recipe) -> dict[str, PlannedRun]:
    """Returns the run of each train stage, or raises the problems of all of them."""
    check_references(recipe)
    runs: dict[str, PlannedRun] = {}
    with Problems() as problems:
        for stage in recipe.stages.values():
            if isinstance(stage, TrainStage):
                with problems.checking():
                    runs |= _future_runs(recipe, stage)
    if not runs:
        cause = f"The recipe {recipe.name} has no train stage to plan."
        raise InputError(cause, "To check it, use `graft run --dry-run`.")
    return runs


def unfinished_runs(recipe: Recipe, folder: RunFolder | None) -> dict[str, PlannedRun | None]:
    """Returns the run of each train stage that has steps left, or None for one that cannot be planned yet.

    It leaves out a stage that its own check refuses.
    """
    runs: dict[str, PlannedRun | None] = {}
    finished: set[str] = set()
    for name, stage in recipe.stages.items():
        with suppress(InputError):
            has_inputs = folder is not None and finished.issuperset(stage.reads) and not folder.redone_inputs(stage)
            result = folder.record(stage).get("result") if folder and has_inputs else None
            if result and not (
                folder and isinstance(stage, TrainStage) and folder.resolved(stage).runs(folder.out(stage))
            ):
                finished.add(name)
            elif isinstance(stage, TrainStage) and folder and has_inputs:
                runs |= {_in(name, path): run for path, run in folder.resolved(stage).planned_runs(folder.out(stage))}
            elif isinstance(stage, TrainStage):
                try:
                    runs |= _future_runs(recipe, stage)
                except UnknownDepth:
                    runs[name] = None
    return runs


def download_bytes(recipe: Recipe, stages: Collection[str], from_bucket: bool, one_host: bool) -> int:
    """Estimates the bytes of the models that a host copies to its own disk for these stages.

    A model from the Hub stays in the cache. One from a bucket is kept only while it is scored.
    """
    cached: dict[str, int] = {}
    temporary = [0]
    for stage in map(recipe.stages.__getitem__, stages):
        is_scored = isinstance(stage, EvalStage)
        for reference in stage.models if is_scored or (one_host and isinstance(stage, TrainStage)) else ():
            with suppress(InputError):  # which the stage's own check reports
                model = open_model(recipe.origin(stage, reference))
                if stage_named(reference):
                    if is_scored and from_bucket:
                        temporary.append(2 * parameter_count(read_architecture(model.config)))
                elif model.on_hub:
                    cached[reference] = _stored_bytes(model)
                elif is_scored and is_bucket(model.folder):
                    temporary.append(_stored_bytes(model))
    return sum(cached.values()) + max(temporary) if one_host else max(*cached.values(), *temporary, 0)


def _stored_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.stored.tensors.values())


def _in(stage: str, path: str) -> str:
    return f"{stage}/{path}" if path else stage


def _future_runs(recipe: Recipe, stage: TrainStage) -> dict[str, PlannedRun]:
    return {
        _in(stage.name, path): _future_run(recipe, TrainStage(stage.name, arm))
        for path, arm in stage.runs(None).items()
    }


def _future_run(recipe: Recipe, stage: TrainStage) -> PlannedRun:
    ancestors = recipe.ancestors(stage, stage.parent)
    if not ancestors:
        return read_run(stage.config)
    origin = recipe.origin(stage, stage.parent)
    for ancestor in ancestors:
        if isinstance(ancestor, MergeStage) and _changes_depth(ancestor, origin):
            raise UnknownDepth(
                f"`{stage.name}` cannot be planned yet: the merge `{ancestor.name}` changes the number of layers.",
                f"Run that merge first, then plan with --set {stage.name}.train.model=FOLDER.",
            )
    config, changes = stage.config.model_copy(update={"model": origin}), Changes.by(ancestors)
    vocab_size = _vocab_size(recipe, stage, stage.parent)
    return read_run(config, vocab_size, changes.untie, changes.new_tokens, changes.trainings)


def _changes_depth(stage: MergeStage, origin: str) -> bool:
    modules = (stage.config.modules or {"": stage.config}).values()
    depths = [
        sum(each.sources[0].layer_range[1] - each.sources[0].layer_range[0] for each in module.slices)
        for module in modules
        if module.slices
    ]
    return any(depth != open_model(origin).config.num_hidden_layers for depth in depths)


def _vocab_size(recipe: Recipe, reader: AnyStage, model: str) -> int:
    """Returns an upper bound on the vocab_size of a model that `reader` names."""
    name = stage_named(model)
    if name is None:
        size = open_model(model).config.vocab_size
        if size is None:
            raise InputError(f"{model} states no vocab_size.", "Name a language model with a config.json.")
        return size
    stage = recipe.input_stage(reader, name)
    size = _vocab_size(recipe, stage, stage.parent)
    if isinstance(stage, ExpandStage):
        existing = stage.map_refs("model", lambda each: recipe.origin(stage, each))
        size = planned_vocab_size(existing.config, size)
        donor = _transplanted_from(stage)
        return max(size, _vocab_size(recipe, stage, donor)) if donor and stage_named(donor) else size
    if isinstance(stage, MergeStage) and stage.config.vocabulary:
        # A merge keeps its source's unused embeddings, and its base's unless the vocabulary shrinks.
        base, num_tokens = stage.config.inputs()[0], len(_tokens(recipe, reader, model))
        if len(_tokens(recipe, stage, base)) <= num_tokens:
            size = max(size, _vocab_size(recipe, stage, base))
        multiple = stage.config.vocabulary.pad_to_multiple_of or 1
        return math.ceil(max(size, num_tokens) / multiple) * multiple
    return size


def _tokens(recipe: Recipe, reader: AnyStage, model: str) -> set[Hashable]:
    """Returns the tokens of a model that `reader` names, with a placeholder for each that has yet to be learned."""
    name = stage_named(model)
    if name is None:
        return {token for group in group_tokenizers([open_model(model)]) for token in group.tokens if token is not None}
    stage = recipe.input_stage(reader, name)
    if isinstance(stage, ExpandStage):
        if donor := _transplanted_from(stage):
            return _tokens(recipe, stage, donor)
        known = _tokens(recipe, stage, stage.parent)
        return known | {(name, index) for index in range(len(known), _vocab_size(recipe, reader, model))}
    if isinstance(stage, MergeStage) and stage.config.vocabulary:
        sources = stage.config.inputs() if stage.config.vocabulary.source == "union" else [stage.parent]
        return {*stage.config.vocabulary.tokens, *(token for each in sources for token in _tokens(recipe, stage, each))}
    return _tokens(recipe, stage, stage.parent)


def _transplanted_from(stage: ExpandStage) -> str | None:
    return stage.config.donor if stage.config.transplant else None
