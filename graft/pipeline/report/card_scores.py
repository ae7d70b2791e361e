"""Puts an eval stage's scores into the cards of the recipe's own models."""

import math
from collections.abc import Iterator

from graft.core.errors import GraftError
from graft.core.progress import warn
from graft.core.storage import Json, locate
from graft.models.card import Score
from graft.models.writing.cards import add_scores
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.stages import EvalStage
from graft.pipeline.report.sharing import without_local_paths


def add_scores_to_cards(folder: RunFolder, stage: EvalStage, result: Json) -> None:
    """Each model is compared with its base, if the stage scores that too. `result` has the recipe's names for them."""
    entries = {entry["model"]: entry for entry in result["models"]}
    for name in folder.recipe.stages:
        if (model := f"@{name}") in entries:
            base = folder.recipe.origin(stage, model)
            scores = list(_scores(entries[model], entries.get(base), without_local_paths(base, folder)))
            try:
                add_scores(locate(folder.resolve(model)), scores)
            except (GraftError, OSError) as error:  # a stage may be a link to another run's, or read-only
                warn(f"The card of {model} goes without the scores. {error}")


def _scores(own: Json, base: Json | None, base_name: str) -> Iterator[Score]:
    for kind, metric in (("text", "bits_per_byte"), ("tasks", "accuracy")):
        for name, figures in own.get(kind, {}).items():
            if math.isfinite(figures[metric]):
                score = {"name": name, "metric": metric, "value": figures[metric]}
                if base:
                    score |= {"baseline": base_name, "baseline_value": base[kind][name][metric]}
                yield Score.model_validate(score | {"standard_error": figures.get("standard_error")})
