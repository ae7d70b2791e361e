from pathlib import Path

import pytest

from graft.core.hosts import THIS_PROCESS
from graft.pipeline.recipes import Recipe
from graft.pipeline.report import verdict
from graft.pipeline.report.summary import lm_eval_rows
from graft.pipeline.run import plan_recipe, run_recipe
from tests.support.tiny import SAMPLE

PARENTS = {"aside": "base", "first": "base", "second": "@first"}
STAGES = {name: {"train": {"model": model, "data": "ko.txt", "steps": 1}} for name, model in PARENTS.items()}
RECIPE = Recipe.from_json("test", STAGES)


def verdict_for(**scores):
    stages = {name: {"command": "train", "result": {"tokens": 1000}} for name in STAGES}
    models = [
        {"model": model, "text": {text: {"bits_per_byte": pair[side]} for text, pair in scores.items()}}
        for side, model in enumerate(["base", "@second"])
    ]
    return verdict(RECIPE, stages | {"scores": {"command": "eval", "result": {"models": models}}}, {})


@pytest.mark.parametrize(
    ("scores", "beats", "words"),
    [
        ({"ko": (2.0, 1.5), "en": (1.0, 1.001)}, True, "@second beats the base model"),
        ({"ko": (2.0, 1.5), "en": (1.0, 1.2)}, False, "on ko, but is worse on en"),
        ({"ko": (2.0, 2.4)}, False, "does not beat"),
        ({"ko": (2.0, 1.999)}, False, "does not beat"),
        ({"ko": (2.0, 1.5), "en": (1.0, float("nan"))}, False, "worse on en"),
        ({}, None, "does not show"),
    ],
)
def test_the_verdict_follows_the_numbers(scores, beats, words):
    found = verdict_for(**scores)
    assert found["beats_base"] is beats and words in found["headline"]


def test_only_the_training_behind_the_model_is_counted():
    assert verdict_for()["training_tokens"] == 2000


@pytest.mark.parametrize(
    ("after", "paired_error", "line"),
    [
        (0.55, None, "No clear change on topics: 55.0% right against the base model's 50.0% (+5.0 ± 4.2 points)."),
        (0.55, 0.02, "Gained on topics: 55.0% right against the base model's 50.0% (+5.0 ± 2.0 points)."),
        (0.40, 0.02, "Forgot on topics: 40.0% right against the base model's 50.0% (-10.0 ± 2.0 points)."),
        (0.50, 0.0, "No clear change on topics: 50.0% right against the base model's 50.0% (+0.0 ± 0.0 points)."),
    ],
)
def test_a_task_counts_only_beyond_its_noise(after, paired_error, line):
    own = {"accuracy": after, "standard_error": 0.03}
    if paired_error is not None:
        own["difference"] = {"accuracy": after - 0.5, "standard_error": paired_error}
    models = [
        {"model": "base", "text": {}, "tasks": {"topics": {"accuracy": 0.5, "standard_error": 0.03}}},
        {"model": "@second", "text": {}, "tasks": {"topics": own}},
    ]
    stages = {name: {"command": "train", "result": {"tokens": 1000}} for name in STAGES}
    found = verdict(RECIPE, stages | {"scores": {"command": "eval", "result": {"models": models}}}, {})
    assert found["details"][0] == line and found["beats_base"] is line.startswith("Gained")
    assert found["forgotten"] == (["topics"] if line.startswith("Forgot") else [])


def test_a_branch_counts_its_parent_up_to_its_checkpoint_and_only_once():
    both = {"merge_method": "linear", "models": [{"model": name, "parameters": {"weight": 1}} for name in ("@a", "@b")]}
    branches = {name: {"branch": {"model": "@first:2"}} for name in "ab"}
    stages = {"first": STAGES["first"], **branches, "both": {"merge": both}}
    tokens = {"first": 900, "a": 300, "b": 500, "both": None}
    results = {name: {"command": "train", "result": {"tokens": count}} for name, count in tokens.items()}
    metrics = {"first": [{"step": step, "tokens": 100 * step} for step in range(10)]}
    assert verdict(Recipe.from_json("test", stages), results, metrics)["training_tokens"] == 200 + 100 + 300


def test_lm_eval_metrics_that_are_no_accuracy_get_a_table():
    metrics = {"alias": "sums", "exact_match,none": 0.5, "exact_match_stderr,none": 0.1, "chrf,strict": 31}
    entry = {"model": "base", "tasks": {"topics": {}}, "lm_eval": {"topics": {"acc,none": 1}, "sums": metrics}}
    rows = [["", "base"], ["sums: exact_match", "0.500 ± 0.100"], ["sums: chrf,strict", "31.000"]]
    assert lm_eval_rows({"models": [entry]}) == rows
    entry["lm_eval"]["topics"]["acc_norm,none"] = 0.25
    assert lm_eval_rows({"models": [entry]}) == [rows[0], ["topics: acc_norm", "0.250"], *rows[1:]]


def test_the_page_shows_what_each_size_of_vocabulary_gives_and_costs(tiny, tmp_path):
    texts = {"corpus": str(SAMPLE / "ko.train.jsonl"), "valid": str(SAMPLE / "ko.valid.jsonl")}
    stage = {"expand": {"model": str(tiny), "add": "auto", "init": "mean", **texts}}
    run = run_recipe(Recipe.from_json("test", {"grown": stage}), tmp_path / "run", THIS_PROCESS)
    page, result = Path(run["report"]).read_text(encoding="utf-8"), run["stages"]["grown"]["result"]
    rates = (f"{result['tokens_per_kilobyte'][text]['after']:.0f}" for text in texts)
    cells = "".join(f"<td>{cell}</td>" for cell in ("1,000", "1,408", f"{(1408 - 384) * 32 * 2:,}", *rates))
    assert f'<tr class="final">{cells}</tr>' in page
    assert result["rule"] in page
    assert ">held-out text</li>" in page


@pytest.mark.parametrize(
    ("expanded", "curve", "trained", "even", "words"),
    [
        (1.9, [1.8, 1.7], 1.7, 0, "before any training"),
        (2.5, [2.1, 1.9], 1.9, 2000, "within 2,000 tokens"),
        (2.5, [], 1.9, 3000, "within 3,000 tokens"),
        (2.5, [2.3, 2.2], 2.2, None, "not yet"),
        (1.9, [None, 1.9], 2.1, None, "not yet"),
    ],
)
def test_the_verdict_says_what_new_tokens_save_and_when_they_break_even(expanded, curve, trained, even, words):
    texts = {"ko": "ko.valid.txt", "en": "en.valid.txt"}
    training = {"data": "ko.txt", "steps": 30, "batch_size": 2, "sequence_length": 50, "valid": {"held": texts["ko"]}}
    stages = {
        "expanded": {"expand": {"model": "base", "corpus": "ko.txt", "add": 10}},
        "trained": {"train": {"model": "@expanded", **training}},
        "scores": {"eval": {"models": ["base", "@expanded", "@trained"], "text": texts}},
    }

    def score(bits, tokens):
        return {"bits_per_byte": bits, "tokens": tokens, "bytes": 100}

    models = [
        {"model": model, "text": {"ko": score(bits, n), "en": score(1, 9)}}
        for model, bits, n in [("base", 2.0, 100), ("@expanded", expanded, 30), ("@trained", trained, 30)]
    ]
    results = {
        "expanded": {"command": "expand"},
        "trained": {"command": "train", "result": {"tokens": 3000}},
        "scores": {"command": "eval", "result": {"models": models}},
    }
    metrics = [{"step": 1}, *({"step": 10 * i, "bits_per_byte/held": bits} for i, bits in enumerate(curve, 1))]
    found = verdict(Recipe.from_json("test", stages), results, {"trained": metrics})
    assert found["expansion"] == {"ko": {"tokens_saved": 0.7, "break_even_tokens": even}}
    assert any("70% fewer tokens for ko" in line and words in line for line in found["details"])


def test_auto_knows_the_recipes_budget_and_keeps_its_tokens_when_that_grows(tiny, tmp_path):
    korean, english = (str(SAMPLE / f"{name}.train.jsonl") for name in ("ko", "en"))

    def recipe(steps):
        data = [{"path": korean, "weight": 3}, {"path": english}]
        training = {"model": "@grown", "data": data, "steps": steps, "batch_size": 4, "sequence_length": 32}
        expansion = {"model": str(tiny), "corpus": korean, "add": "auto", "init": "mean"}
        return Recipe.from_json("test", {"grown": {"expand": expansion}, "trained": {"train": training}})

    run = run_recipe(recipe(2), tmp_path / "run", THIS_PROCESS)
    assert "in 192 tokens of training" in run["stages"]["grown"]["result"]["rule"]
    planned = plan_recipe(recipe(4), tmp_path / "run")["stages"]
    assert [stage["action"] for stage in planned.values()] == ["skip", "update"]
