"""Says, from a run's numbers, whether its model beats the one that it started from."""

from graft.core.storage import Json
from graft.pipeline.recipes.recipe import Recipe

LEVEL = 0.005  # a smaller relative difference in bits per byte is called a tie
SHORT_RUN_TOKENS = 100_000_000


def verdict(recipe: Recipe, stages: Json) -> Json | None:
    """`beats_base` is true when the last model is better on some text and worse on none; None if nothing says."""
    last = next((stage for stage in reversed(recipe.stages.values()) if stage.writes_model), None)
    if last is None:
        return None
    base = recipe.stand_in(last, last.parent)
    final, sources = f"@{last.name}", {last.name}
    for stage in reversed(recipe.stages.values()):
        sources.update(stage.reads if stage.name in sources else ())
    tokens = sum(stages[name]["result"]["tokens"] for name in sources if stages[name]["command"] == "train")
    pairs = _bits_per_byte(stages, base, final)
    better = [text for text, (before, after) in pairs.items() if after < before * (1 - LEVEL)]
    worse = [text for text, (before, after) in pairs.items() if not after <= before * (1 + LEVEL)]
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
    if tokens:
        short = " That is a trial: a new language takes billions." if tokens < SHORT_RUN_TOKENS else ""
        details.append(f"It was trained on {tokens:,} tokens.{short}")
    else:
        details.append("This recipe did not train it.")
    return {
        "model": final,
        "base": base,
        "beats_base": bool(better and not worse) if pairs else None,
        "training_tokens": tokens,
        "headline": headline,
        "details": details,
    }


def _bits_per_byte(stages: Json, base: str, final: str) -> dict[str, tuple[float, float]]:
    """Only scores from one eval stage are compared, since two stages may give one name to different texts."""
    pairs = {}
    for stage in stages.values():
        if stage["command"] == "eval":
            scores = {entry["model"]: entry["text"] for entry in stage["result"]["models"]}
            if base in scores and final in scores:
                for text, score in scores[base].items():
                    pairs[text] = score["bits_per_byte"], scores[final][text]["bits_per_byte"]
    return pairs
