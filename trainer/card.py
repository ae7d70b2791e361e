"""The model card of a training run: of its checkpoints, and of the model that it writes."""

import math
from collections.abc import Iterator
from typing import Any

from upath import UPath

from graft.core.output import read_record
from graft.core.storage import Json
from graft.models.card import Card, Score, new_card, public_settings, read_card
from graft.models.card.names import languages_in
from graft.models.folder import Model
from graft.trainer.job import TrainJob
from graft.trainer.metrics import read_metrics
from graft.trainer.run_state import RunState

# These say where a run works and what it logs, and may differ between its attempts.
_NOT_IN_RECIPE = (
    *("accelerator", "mesh", "attention", "remat", "gradient_accumulation"),
    *("checkpoint", "logging", "token_cache"),
)


def starting_card(job: TrainJob, model: Model) -> Card:
    """Returns the card before this attempt's steps. Without `job.start`, `model` is a checkpoint of the run itself."""
    config = job.config
    settings = public_settings(config, [model], _NOT_IN_RECIPE)
    if not job.start and (card := read_card(model)).steps:
        step = card.steps[-1]
        settings["model"] = step.settings.get("model", settings["model"])
        return card.updated(steps=[*card.steps[:-1], step.updated(settings=settings)])
    card = new_card("train", settings, [model], data=[source.path for source in config.sources])
    earlier = job.start.tokens if job.start else 0  # of the run that this one continues
    return card.updated(
        languages=list(dict.fromkeys([*languages_in(config.valid), *card.languages])),
        training_tokens=max(card.training_tokens, earlier),
        steps=[*card.steps[:-1], card.steps[-1].updated(tokens=earlier)],
    )


def card_at(card: Card, run: RunState) -> Card:
    """Brings a `starting_card` up to where the run stands."""
    *earlier, step = card.steps
    trained = step.updated(tokens=run.tokens, notes=[f"By step {run.step:,}, it had trained on {run.tokens:,} tokens."])
    return card.updated(training_tokens=card.training_tokens - step.tokens + run.tokens, steps=[*earlier, trained])


def final_card(card: Card, run: RunState, out: UPath) -> Card:
    """Returns the card of the run's model, with the scores of its last step."""
    card, metrics = card_at(card, run), read_metrics(out)
    *earlier, step = card.steps
    if amendments := read_record(out).get("remembered", {}).get("amendments"):
        steps = ", ".join(str(each["step"]) for each in amendments)
        step = step.updated(notes=[*step.notes, f"Its settings were amended after step {steps}. These are the last."])
    last = metrics[-1] if metrics and metrics[-1]["step"] == run.step else {}
    first = metrics[0] if metrics and metrics[0]["step"] == 0 else {}
    return card.updated(steps=[*earlier, step], scores=list(_scores(last, first, step.inputs[0].name)))


def _scores(last: Json, first: Json, start: str) -> Iterator[Score]:
    for key, value in last.items():
        metric, _, name = key.partition("/")
        if metric in ("bits_per_byte", "accuracy") and _is_finite(value):
            score = Score.model_validate({"name": name, "metric": metric, "value": value})
            if metric == "accuracy":
                score = score.updated(standard_error=last.get(f"standard_error/{name}"))
            yield score.updated(baseline=start, baseline_value=first[key]) if _is_finite(first.get(key)) else score


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)
