"""Plans a recipe's train stages before any stage has run, from the shapes that the earlier stages will produce."""

import math
from collections.abc import Hashable

from graft.commands.expand import planned_vocab_size
from graft.commands.plan import plan
from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.lookup import open_model
from graft.models.tokenizer.compare import group_tokenizers
from graft.pipeline.recipes.preflight import check_references
from graft.pipeline.recipes.recipe import Recipe
from graft.pipeline.recipes.stages import AnyStage, ExpandStage, MergeStage, TrainStage, stage_named


def plan_training(recipe: Recipe, target: str, compiled: bool, mfu: float) -> Json:
    """Returns the plan of the train stage that needs the most memory, with the tokens and hours of all of them.

    The key `stages` has each stage's own plan.
    """
    check_references(recipe)
    plans = {
        name: _plan_stage(recipe, stage, target, compiled, mfu)
        for name, stage in recipe.stages.items()
        if isinstance(stage, TrainStage)
    }
    if not plans:
        cause = f"The recipe {recipe.name} has no train stage to plan."
        raise InputError(cause, "To check it, use `graft run --dry-run`.")
    largest = max(plans.values(), key=lambda each: each["compiled_bytes_per_chip"] or each["bytes_per_chip"])
    totals = {key: sum(each[key] for each in plans.values()) for key in ("tokens", "hours")}
    return largest | totals | {"fits": all(each["fits"] for each in plans.values()), "stages": plans}


def _plan_stage(recipe: Recipe, stage: TrainStage, target: str, compiled: bool, mfu: float) -> Json:
    ancestors = recipe.ancestors(stage, stage.parent)
    if not ancestors:
        return plan(stage.config, target, compiled, mfu)
    origin = recipe.origin(stage, stage.parent)
    for ancestor in ancestors:
        if isinstance(ancestor, MergeStage) and _changes_depth(ancestor, origin):
            raise InputError(
                f"`{stage.name}` cannot be planned yet: the merge `{ancestor.name}` changes the number of layers.",
                f"Run that merge first, then plan with --set {stage.name}.train.model=FOLDER.",
            )
    config = stage.config.model_copy(update={"model": origin})
    untie = any(isinstance(ancestor, ExpandStage) and ancestor.config.untie for ancestor in ancestors)
    return plan(config, target, compiled, mfu, vocab_size=_vocab_size(recipe, stage, stage.parent), untie=untie)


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
