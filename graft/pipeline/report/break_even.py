"""What an expansion saves, and when the expanded model catches up with its base."""

import math
from collections.abc import Iterator, Mapping

from graft.core.storage import Json
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.stages import (
    AnyStage,
    BranchStage,
    EvalStage,
    ExpandStage,
    TrainStage,
    stage_named,
    step_of,
)
from graft.pipeline.report.comparison import scorings
from graft.trainer.evaluation.config import DEFAULT_LENGTH

MIN_SAVING = 0.02  # a text that the new tokens shorten by less is in another language


def training_tokens(recipe: Recipe, stages: Json, metrics: Mapping[str, list[Json]], last: AnyStage) -> int:
    """Adds up the tokens of all the training behind a stage's model. A run counts as far as it is read."""

    def tokens_at(name: str, step: float) -> int:
        if step == math.inf:
            return stages[name]["result"]["tokens"]
        return next((line.get("tokens", 0) for line in metrics[name] if line["step"] == step), 0)

    total = 0
    for stage in recipe.lineage(last):
        if isinstance(stage, TrainStage | BranchStage):
            total += tokens_at(stage.name, _last_step_read(recipe, stage, last))
            if step_of(stage.parent) and (isinstance(stage, BranchStage) or stage.config.restart):
                total -= tokens_at(stage.reads[0], int(step_of(stage.parent)))  # its count goes on from its parent's
    return total


def expansion_gains(recipe: Recipe, last: AnyStage, stages: Json, metrics: Mapping[str, list[Json]]) -> Json:
    """Returns, for each text that `last` needs fewer tokens for, `tokens_saved` (a share) and `break_even_tokens`.

    That is the training from which on every score is as good as the base's, or None if the last is not.
    `metrics` has those of each train stage.
    """
    base, final, gains = recipe.origin(last, last.parent), f"@{last.name}", {}
    for scoring, text, scores in _scored_texts(recipe, stages, base, final):
        saved, even = 1 - scores[final]["tokens"] / scores[base]["tokens"], None
        if saved < MIN_SAVING:
            continue
        for tokens, bits in reversed(list(_history(recipe, last, scoring, text, scores, stages, metrics))):
            if not bits <= scores[base]["bits_per_byte"]:
                break
            even = tokens
        gains[text] = {"tokens_saved": saved, "break_even_tokens": even}
    return gains


def base_scores(recipe: Recipe, stage: AnyStage, stages: Json) -> dict[str, float]:
    """Returns the base model's scores in eval stages, by the train stage's metric that each compares with."""
    base = recipe.origin(stage, stage.parent)
    return {
        key: scores[base]["bits_per_byte"]
        for scoring, text, scores in _scored_texts(recipe, stages, base)
        if isinstance(stage, TrainStage) and (key := _comparable_metric(stage, scoring, text, scores))
    }


def describe_gain(text: str, gain: Json) -> str:
    tokens = gain["break_even_tokens"]
    if tokens is None:
        when = "It has not yet broken even with the base model there."
    elif tokens:
        when = f"It broke even with the base model there within {tokens:,} tokens of training."
    else:
        when = "It broke even with the base model there before any training."
    return f"It needs {gain['tokens_saved']:.0%} fewer tokens for {text}. {when}"


def _last_step_read(recipe: Recipe, run: AnyStage, last: AnyStage) -> float:
    """Returns the latest checkpoint of `run` that leads to `last`, or infinity if its finished model does."""
    models = (model for stage in recipe.lineage(last) for model in stage.models if stage_named(model) == run.name)
    return max((float(step_of(model) or math.inf) for model in models), default=math.inf)


def _scored_texts(recipe: Recipe, stages: Json, *models: str) -> Iterator[tuple[EvalStage, str, Json]]:
    """Yields each text on which an eval stage scores all of these models, with its scores by model."""
    for name, entries in scorings(stages, *models):
        if isinstance(scoring := recipe.stages.get(name), EvalStage):
            for text in scoring.config.text:
                yield scoring, text, {model: entry["text"][text] for model, entry in entries.items()}


def _history(
    recipe: Recipe,
    last: AnyStage,
    scoring: EvalStage,
    text: str,
    scores: Json,
    stages: Json,
    metrics: Mapping[str, list[Json]],
) -> Iterator[tuple[int, float]]:
    """Yields each score of one text on the way to `last`, with the tokens of training until then."""
    for stage in recipe.lineage(last):
        if stage is not last and not any(isinstance(each, ExpandStage) for each in recipe.lineage(stage)):
            continue
        trained, last_step = training_tokens(recipe, stages, metrics, stage), _last_step_read(recipe, stage, last)
        if isinstance(stage, TrainStage) and (key := _comparable_metric(stage, scoring, text, scores)):
            before = trained - stages[stage.name]["result"]["tokens"]
            for line in metrics[stage.name]:
                if line.get(key) is not None and line["step"] <= last_step:
                    yield before + line.get("tokens", line["step"] * stage.config.tokens_per_step), line[key]
        if f"@{stage.name}" in scores and last_step == math.inf:
            yield trained, scores[f"@{stage.name}"]["bits_per_byte"]


def _comparable_metric(stage: TrainStage, scoring: EvalStage, text: str, scores: Json) -> str | None:
    """Names the metric in which training scored all of the text, with no more context than the base model gets."""
    config, size = stage.config, next(iter(scores.values()))["bytes"]
    if (
        config.longest_sequence > (scoring.config.sequence_length or DEFAULT_LENGTH)
        or size > config.evaluation.max_bytes
    ):
        return None
    names = (name for name, path in config.valid.items() if path == scoring.config.text[text])
    return next((f"bits_per_byte/{name}" for name in names), None)
