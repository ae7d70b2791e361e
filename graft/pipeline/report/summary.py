"""A run's results in words and tables, for both the terminal and the page."""

from collections.abc import Mapping

from graft.core.storage import Json
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.stages import SearchStage
from graft.pipeline.report.break_even import describe_gain, expansion_gains, training_tokens
from graft.pipeline.report.comparison import judge, scored_changes

SHORT_RUN_TOKENS = 100_000_000
SEARCHED_VALUES_SHOWN = 3


def score_table(scores: Json) -> tuple[list[str], list[list[str]]]:
    """Returns the texts' names, and for each model its name, then tokens per kB and bits per byte on each text."""
    texts = list(scores["models"][0]["text"])
    rows = []
    for entry in scores["models"]:
        row = [entry["model"]]
        for text in texts:
            row += [f"{entry['text'][text]['tokens_per_kilobyte']:.0f}", f"{entry['text'][text]['bits_per_byte']:.3f}"]
        rows.append(row)
    return texts, rows


def samples_by_prompt(scores: Json) -> dict[str, list[Json]]:
    """Groups an eval stage's samples by prompt, each with the name of its model."""
    prompts: dict[str, list[Json]] = {}
    for entry in scores["models"]:
        for sample in entry["samples"]:
            prompts.setdefault(sample["prompt"], []).append(sample | {"model": entry["model"]})
    return prompts


def task_rows(scores: Json) -> dict[str, list[Json]]:
    """Groups an eval stage's accuracies by task, each with the name of its model."""
    tasks: dict[str, list[Json]] = {}
    for entry in scores["models"]:
        for name, score in entry.get("tasks", {}).items():
            tasks.setdefault(name, []).append(score | {"model": entry["model"]})
    return tasks


def lm_eval_rows(scores: Json) -> list[list[str]]:
    """Returns a header, and a row for each lm-eval metric that is not among the `task_rows`."""
    entries, rows = scores["models"], []
    for task, metrics in entries[0].get("lm_eval", {}).items():
        for key in (key for key in metrics if "," in key and "_stderr," not in key):
            if key != "acc,none" or task not in entries[0]["tasks"]:
                figures = (_with_error(entry["lm_eval"][task], key) for entry in entries)
                rows.append([f"{task}: {key.removesuffix(',none')}", *figures])
    return [["", *(entry["model"] for entry in entries)], *rows] if rows else []


def verdict(recipe: Recipe, stages: Json, metrics: Mapping[str, list[Json]]) -> Json | None:
    """Says what the recipe's last model has gained and forgotten, against the outside model that it descends from.

    `beats_base` is None if no eval stage scores both. `metrics` has those of each train stage.
    """
    last = next((stage for stage in reversed(recipe.stages.values()) if stage.writes_model), None)
    if last is None:
        return None
    base, final = recipe.origin(last, last.parent), f"@{last.name}"
    found = judge(scored_changes(stages, base, final), final, "the base model", base)
    if found["beats_base"] is None:
        found["headline"] = f"No eval stage scores both {final} and {base}, so this run does not show which is better."
    gains, tokens = expansion_gains(recipe, last, stages, metrics), training_tokens(recipe, stages, metrics, last)
    found["details"] += [*(describe_gain(text, gain) for text, gain in gains.items()), _describe_training(tokens)]
    searches = (stage.name for stage in recipe.lineage(last) if isinstance(stage, SearchStage))
    found["details"] += [_describe_search(name, stages[name]["result"]) for name in searches]
    return {"model": final, "base": base, "training_tokens": tokens, "expansion": gains, **found}


def _with_error(metrics: Json, key: str) -> str:
    figures = (metrics.get(key), metrics.get(key.replace(",", "_stderr,", 1)))
    return " ± ".join(f"{figure:.3f}" for figure in figures if isinstance(figure, int | float))


def _describe_search(stage: str, result: Json) -> str:
    best, trials = result["best"], len(result["trials"])
    values = [f"{name} = {value:g}" for name, value in best["values"].items()]
    chosen = ", ".join(values) if len(values) <= SEARCHED_VALUES_SHOWN else f"{len(values):,} numbers"
    return f"@{stage} chose {chosen} in trial {best['trial']} of {trials}. See {stage}/report.html."


def _describe_training(tokens: int) -> str:
    if not tokens:
        return "This recipe did not train it."
    caution = " That is only a trial: a new language takes billions." if tokens < SHORT_RUN_TOKENS else ""
    return f"It was trained on {tokens:,} tokens.{caution}"
