"""How close the average of a constant-rate run's checkpoints comes to a real cooldown, on SmolLM2-135M.

uv run python -m benchmarks.averaging CORPORA WORK

CORPORA holds {fi,en}.{train,valid}.jsonl.gz. WORK needs 12 GB. The same command resumes.
"""

import json
import sys
from pathlib import Path

from graft.core.corpus import read_corpus
from graft.core.hosts import THIS_PROCESS
from graft.pipeline.recipes import Recipe
from graft.pipeline.run import run_recipe

BASE, STEPS, COOLDOWN, CHECKPOINTS = "HuggingFaceTB/SmolLM2-135M", 80, 16, 5
PASSAGES, CHARACTERS = 30, 400


def main(corpora: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    texts = {language: work / f"{language}.jsonl" for language in ("fi", "en")}
    for language, file in texts.items():
        documents = list(read_corpus(corpora / f"{language}.valid.jsonl.gz"))[:PASSAGES]
        file.write_text("".join(json.dumps({"text": text[:CHARACTERS]}) + "\n" for text in documents), "utf-8")
    constant = {
        "model": BASE,
        "data": [{"path": corpora / "fi.train.jsonl.gz", "weight": 3}, corpora / "en.train.jsonl.gz"],
        "batch_size": 2,
        "steps": STEPS,
        "optimizer": {"learning_rate": 3e-4, "warmup_steps": 5, "schedule": "constant"},
        "checkpoint": {"every_minutes": None, "every_steps": COOLDOWN // (CHECKPOINTS - 1)},
    }
    stages = {
        "constant": {"train": constant},
        "cooldown": {
            "branch": {"model": f"@constant:{STEPS - COOLDOWN}", "cooldown": COOLDOWN, "set": {"checkpoint": {}}}
        },
        "equal": {"average": {"run": "@constant", "last": CHECKPOINTS}},
        "decay": {"average": {"run": "@constant", "last": CHECKPOINTS, "weights": "decay"}},
    }
    stages["scores"] = {"eval": {"models": [BASE, *(f"@{name}" for name in stages)], "text": texts}}
    result = run_recipe(Recipe.from_json("averaging", stages), work / "run", THIS_PROCESS)
    print("| Model | Finnish | English |")
    for model in result["stages"]["scores"]["result"]["models"]:
        scores = " | ".join(f"{each['bits_per_byte']:.3f}" for each in model["text"].values())
        print(f"| {model['model']} | {scores} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
