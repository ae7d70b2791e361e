"""Bits per byte for every init, before training and after the same short training.

uv run python -m benchmarks.inits CORPORA WORK

CORPORA holds {ko,fi,en}.{train,valid}.jsonl.gz. Each finished cell is kept in WORK, so the same command resumes.
Use another WORK for another --model or --add.
"""

import argparse
import json
import shutil
import time
from itertools import islice, product
from pathlib import Path

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.expand import ExpandConfig, expand
from graft.commands.train import TrainConfig, train
from graft.core.corpus import read_corpus

SMOL = "HuggingFaceTB/SmolLM2-135M"
LANGUAGES = {"ko": "Korean", "fi": "Finnish"}
INITS = {
    "base": None,
    "mean": {"init": "mean"},
    "calibrated": {"init": "calibrated"},
    "distill": {"init": "distill", "init_tokens": 12288},
    "untied": {"init": "calibrated", "untie": True},
    "focus": {"init": "focus"},
    "omp": {"init": "omp", "donor": "FacebookAI/xlm-roberta-base"},
}
TRAINING = {"sequence_length": 256, "batch_size": 4, "optimizer": {"learning_rate": 2e-4, "warmup_steps": 4}}


def score(model: str, language: str, corpora: Path, work: Path) -> dict[str, float]:
    """On the first 400 characters of 20 held-out documents."""
    texts = {name: work / f"{name}-for-{language}.jsonl" for name in (language, "en")}
    for name, path in texts.items():
        documents = islice(read_corpus(corpora / f"{name}.valid.jsonl.gz"), 20)
        path.write_text("".join(json.dumps({"text": text[:400]}) + "\n" for text in documents), encoding="utf-8")
    [result] = evaluate(EvalConfig(models=[model], text={name: str(path) for name, path in texts.items()}))["models"]
    return {name: figures["bits_per_byte"] for name, figures in result["text"].items()}


def measure(name: str, language: str, trained: bool, options: argparse.Namespace) -> dict[str, float]:
    model, corpora, work, started = options.model, options.corpora, options.work, time.process_time()
    corpus, run = str(corpora / f"{language}.train.jsonl.gz"), work / f"{name}-{language}-trained"
    if settings := INITS[name]:
        config = ExpandConfig(model=model, corpus=corpus, add=options.add, **settings)
        model = expand(config, work / f"{name}-{language}")["model"]
    if trained:
        data = [{"path": corpus, "weight": 0.75}, {"path": str(corpora / "en.train.jsonl.gz"), "weight": 0.25}]
        training = TrainConfig(
            model=model, data=data, steps=options.steps, token_cache=str(work / "tokens"), **TRAINING
        )
        model = train(training, run)["model"]
    figures = {"core_seconds": time.process_time() - started} | score(model, language, corpora, work)
    shutil.rmtree(run, ignore_errors=True)
    return figures


def cell(work: Path, name: str, language: str, trained: bool) -> Path:
    return work / f"{name}-{language}-{'after' if trained else 'before'}.json"


def print_table(work: Path, language: str) -> None:
    def read(name: str, trained: bool = False) -> dict[str, float]:
        path = cell(work, name, language, trained)
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def shown(figures: dict[str, float], key: str, form: str = ".3f") -> str:
        return format(figures[key], form) if key in figures else ""

    title, base, mean = LANGUAGES[language], read("base"), read("mean")
    trained_columns = f"{title}, trained | English, trained | Init, CPU s | Training, CPU s"
    print(f"\n| Init | {title} | Distance closed | English | {trained_columns} |")
    print("| --- |" + " ---: |" * 7)
    for name in INITS:
        before, after = read(name), read(name, trained=True)
        if before and base and mean:
            before["closed"] = (mean[language] - before[language]) / (mean[language] - base[language])
        figures = [shown(before, language), shown(before, "closed", ".0%"), shown(before, "en")]
        figures += [
            shown(after, language),
            shown(after, "en"),
            *(shown(each, "core_seconds", ".0f") for each in (before, after)),
        ]
        print(f"| {name} | {' | '.join(figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--inits", nargs="*", choices=INITS, default=INITS, help="measure only these")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=LANGUAGES)
    parser.add_argument("--add", type=int, default=4000, help="new tokens")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--steps", type=int, default=0, help="also train for this many steps of 1,024 tokens")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    stages = [False, True] if options.steps else [False]
    for trained, name, language in product(stages, options.inits, options.languages):
        if not (path := cell(options.work, name, language, trained)).exists():
            figures = measure(name, language, trained, options)
            path.write_text(json.dumps(figures), encoding="utf-8")
    for language in options.languages:
        print_table(options.work, language)


if __name__ == "__main__":
    main()
