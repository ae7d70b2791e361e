"""What an expansion saves, and when the expanded model catches up with its base."""

from collections.abc import Iterator, Mapping

from graft.core.storage import Json
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.stages import AnyStage, EvalStage, ExpandStage, TrainStage

MIN_SAVING = 0.02  # a text that the new tokens shorten by less is in another language


def expansion_gains(recipe: Recipe, last: AnyStage, stages: Json, metrics: Mapping[str, list[Json]]) -> Json:
    """Returns, for each text that `last` needs fewer tokens for, `tokens_saved` (a share) and `break_even_tokens`.

    That is the training after which the model first scored as well as its base, or None if it never did.
    `metrics` has those of each train stage.
    """
    base, line = recipe.origin(last, last.parent), [*recipe.ancestors(last, last.parent)[::-1], last]
    expansions = [i for i, stage in enumerate(line) if isinstance(stage, ExpandStage)]
    gains = {}
    for name, stage in recipe.stages.items() if expansions else ():
        if not isinstance(stage, EvalStage):
            continue
        scores = {entry["model"]: entry["text"] for entry in stages[name]["result"]["models"]}
        for text, path in stage.config.text.items() if {base, f"@{last.name}"} <= scores.keys() else ():
            saved = 1 - scores[f"@{last.name}"][text]["tokens"] / scores[base][text]["tokens"]
            if saved >= MIN_SAVING:
                by_model = {model: figures[text]["bits_per_byte"] for model, figures in scores.items()}
                history = _history(line[expansions[-1] :], path, by_model, stages, metrics)
                even = next((tokens for tokens, bits in history if bits <= by_model[base]), None)
                gains[text] = {"tokens_saved": saved, "break_even_tokens": even}
    return gains


def describe_gain(text: str, gain: Json) -> str:
    tokens = gain["break_even_tokens"]
    if tokens is None:
        when = "It has not yet broken even with the base model there."
    elif tokens:
        when = f"It broke even with the base model there within {tokens:,} tokens of training."
    else:
        when = "It broke even with the base model there before any training."
    return f"It needs {gain['tokens_saved']:.0%} fewer tokens for {text}. {when}"


def _history(
    line: list[AnyStage], path: str, by_model: Mapping[str, float], stages: Json, metrics: Mapping[str, list[Json]]
) -> Iterator[tuple[int, float]]:
    """Yields each score of one text along a line of stages, with the tokens of training until then."""
    trained = 0
    for stage in line:
        if isinstance(stage, TrainStage):
            keys = [f"bits_per_byte/{name}" for name, valid in stage.config.valid.items() if valid == path]
            for step in metrics[stage.name]:
                if keys and keys[0] in step:
                    yield trained + step["step"] * stage.config.tokens_per_step, step[keys[0]]
            trained += stages[stage.name]["result"]["tokens"]
        if f"@{stage.name}" in by_model:
            yield trained, by_model[f"@{stage.name}"]
