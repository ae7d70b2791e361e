"""A run's results in words and tables, for both the terminal and the page."""

from collections.abc import Mapping

from graft.core.storage import Json
from graft.pipeline.recipes import Recipe
from graft.pipeline.report.break_even import describe_gain, expansion_gains, training_tokens

TIE_MARGIN = 0.005  # a smaller relative difference in bits per byte counts as a tie
SHORT_RUN_TOKENS = 100_000_000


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


def verdict(recipe: Recipe, stages: Json, metrics: Mapping[str, list[Json]]) -> Json | None:
    """Says whether the recipe's last model beats the outside model that it descends from.

    `beats_base` is true if it is better on some text and worse on none, and None if no eval stage scores both.
    `metrics` has those of each train stage.
    """
    last = next((stage for stage in reversed(recipe.stages.values()) if stage.writes_model), None)
    if last is None:
        return None
    base, final = recipe.origin(last, last.parent), f"@{last.name}"
    pairs = _bits_per_byte(stages, base, final)
    better = [text for text, (before, after) in pairs.items() if after < before * (1 - TIE_MARGIN)]
    worse = [text for text, (before, after) in pairs.items() if not after <= before * (1 + TIE_MARGIN)]  # or NaN
    if not pairs:
        headline = f"No eval stage scores both {final} and {base}, so this run does not show which is better."
    elif better and worse:
        headline = f"{final} beats the base model on {', '.join(better)}, but is worse on {', '.join(worse)}."
    else:
        headline = f"{final} {'beats' if better else 'does not beat'} the base model, {base}."
    details = [
        f"On {text}: {after:.3f} bits per byte against the base model's {before:.3f} ({after / before - 1:+.1%})."
        for text, (before, after) in pairs.items()
    ]
    gains = expansion_gains(recipe, last, stages, metrics)
    details += [describe_gain(text, gain) for text, gain in gains.items()]
    tokens = training_tokens(recipe, stages, last)
    if not tokens:
        details.append("This recipe did not train it.")
    elif tokens < SHORT_RUN_TOKENS:
        details.append(f"It was trained on {tokens:,} tokens. That is only a trial: a new language takes billions.")
    else:
        details.append(f"It was trained on {tokens:,} tokens.")
    return {
        "model": final,
        "base": base,
        "beats_base": bool(better and not worse) if pairs else None,
        "training_tokens": tokens,
        "expansion": gains,
        "headline": headline,
        "details": details,
    }


def _bits_per_byte(stages: Json, base: str, final: str) -> dict[str, tuple[float, float]]:
    """Returns both models' scores by text. Each pair is from one eval stage, as two may give one name to two texts."""
    pairs = {}
    for stage in stages.values():
        if stage["command"] == "eval":
            scores = {entry["model"]: entry["text"] for entry in stage["result"]["models"]}
            if base in scores and final in scores:
                for text, score in scores[base].items():
                    pairs[text] = score["bits_per_byte"], scores[final][text]["bits_per_byte"]
    return pairs
