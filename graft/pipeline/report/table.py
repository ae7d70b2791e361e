"""An eval stage's scores as rows of text, for the terminal and the page alike."""

from graft.core.storage import Json


def score_table(scores: Json) -> tuple[list[str], list[list[str]]]:
    """The texts' names, and for each model its name, then tokens per kilobyte and bits per byte on each text."""
    texts = list(scores["models"][0]["text"])
    rows = [[entry["model"]] for entry in scores["models"]]
    for row, entry in zip(rows, scores["models"], strict=True):
        for text in texts:
            row += f"{entry['text'][text]['tokens_per_kilobyte']:.0f}", f"{entry['text'][text]['bits_per_byte']:.3f}"
    return texts, rows


def samples_by_prompt(scores: Json) -> dict[str, list[Json]]:
    prompts: dict[str, list[Json]] = {}
    for entry in scores["models"]:
        for sample in entry["samples"]:
            prompts.setdefault(sample["prompt"], []).append(sample | {"model": entry["model"]})
    return prompts
