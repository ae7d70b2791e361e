"""`graft eval`, in memory, streamed and sharded, and tasks during training."""

import json
import os
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.commands.eval import EvalConfig, evaluate
from graft.commands.merge import MergeConfig, merge
from graft.core.errors import InputError
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.trainer.evaluation import scoring
from graft.trainer.evaluation.config import ScoringSettings
from graft.trainer.evaluation.runner import score_model
from graft.trainer.evaluation.suite import prepare
from graft.trainer.evaluation.task_files import read_task
from graft.trainer.evaluation.texts import TextFiles
from graft.trainer.spill import SpillingList
from graft.weights.reader import Checkpoint
from tests.support.command import graft, graft_json
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, load_tensors, write_yaml
from tests.support.training import metrics, train_here
from tests.trainer.evaluation.support import ITEMS, PAIRS, chat_model, write_task

ON_FOUR_DEVICES = """
import json, sys
from graft.commands.eval import EvalConfig, evaluate
print(json.dumps(evaluate(EvalConfig(**json.loads(sys.argv[1])))["models"][0]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    chat_model(folder / "base")
    chat_model(folder / "other", seed=1)
    write_task(folder / "topics.jsonl", ITEMS)
    write_task(folder / "pairs.jsonl", PAIRS)
    for name in ("en", "ko"):
        lines = (SAMPLE / f"{name}.valid.jsonl").read_bytes().splitlines(keepends=True)
        (folder / f"{name}.jsonl").write_bytes(b"".join(lines[:8]))
    return folder


@pytest.fixture(scope="module")
def settings(folder):
    files = {
        "text": [folder / "en.jsonl", folder / "ko.jsonl"],
        "tasks": [folder / "topics.jsonl", folder / "pairs.jsonl"],
    }
    others = {"prompt": ["Hello", "What is the topic of this rather longer prompt?"], "max_new_tokens": 5}
    settings = {"models": [folder / "base"], "per_item": True, "precision": "float32"} | files | others
    return json.loads(json.dumps(settings, default=str))


@pytest.fixture(scope="module")
def expected(settings):
    return evaluate(EvalConfig(**settings))["models"][0]


def assert_same(found, expected):
    assert found == jax.tree.map(lambda x: pytest.approx(x, rel=1e-5) if isinstance(x, float) else x, expected)


def test_every_text_and_task_is_scored_and_later_models_are_compared_with_the_first(folder, expected, monkeypatch):
    monkeypatch.chdir(folder)
    flags = "--text en.jsonl --text ko.jsonl --task topics.jsonl --task pairs.jsonl --set per_item=true"
    command = ["eval", "base", "other", *flags.split(), "--set", "precision=float32"]
    result = json.loads(CliRunner().invoke(build_app(), [*command, "--json"], catch_exceptions=False).stdout)
    first, second = result.pop("models")
    assert result == first
    assert_same(first, expected | {"model": "base", "samples": []})
    bits = [text["bits_per_byte"] * text["bytes"] for text in first["text"].values()]
    assert len(bits) == 2 and first["bits_per_byte"] == pytest.approx(sum(bits) / first["bytes"])

    answers = [item["answer"] for item in ITEMS]
    before, after = (np.argmax(each["tasks"]["topics.jsonl"]["log_probs"], 1) == answers for each in (first, second))
    gains = after.astype(int) - before
    difference = {"accuracy": gains.mean(), "standard_error": gains.std(ddof=1) / np.sqrt(6)}
    assert gains.any() and second["tasks"]["topics.jsonl"]["difference"] == pytest.approx(difference)
    change = second["text"]["ko.jsonl"]["bits_per_byte"] - first["text"]["ko.jsonl"]["bits_per_byte"]
    assert second["text"]["ko.jsonl"]["difference"]["bits_per_byte"] == pytest.approx(change)

    shown = CliRunner().invoke(build_app(), command, catch_exceptions=False, env={"COLUMNS": "40"}).stdout
    assert (
        f"{difference['accuracy']:+.1%} ± {difference['standard_error']:.1%}" in shown and f"{change:+.4f} ±" in shown
    )


def test_a_prompt_needs_no_text(folder, expected):
    flags = ["--prompt", "Hello", "--set", "max_new_tokens=5", "--set", "precision=float32"]
    result = graft_json("eval", folder / "base", *flags)
    assert result["samples"] == expected["samples"][:1] and result["text"] == result["tasks"] == {}


def test_bad_tasks_exit_2_together_before_a_model_is_read(folder, tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"context": "a", "choices": ["b"', encoding="utf-8")
    write_task(tmp_path / "range.jsonl", [ITEMS[0], ITEMS[1] | {"answer": 3}])
    said = graft("eval", folder / "base", "--task", "cut.jsonl", "--task", "range.jsonl", code=2, cwd=tmp_path).stderr
    assert (
        "cut.jsonl, line 1 is not JSON" in said and "range.jsonl, line 2: `answer` is 3, which is out of range" in said
    )
    assert "Running" not in said


def count_values_read(monkeypatch):
    counts, read = Counter(), Checkpoint.read_flat

    def counting(self, name, start, stop, *others, **options):
        counts[name] += stop - start
        return read(self, name, start, stop, *others, **options)

    monkeypatch.setattr(Checkpoint, "read_flat", counting)
    return counts


def test_a_model_that_does_not_fit_is_read_once_for_all_texts_and_tasks(folder, settings, expected, monkeypatch):
    monkeypatch.setattr(scoring, "MEMORY_BYTES", 1)
    loaded, load = [], SpillingList._load
    monkeypatch.setattr(SpillingList, "_load", lambda *arguments: loaded.append(1) or load(*arguments))
    assert_same(evaluate(EvalConfig(**settings, memory=0))["models"][0], expected)
    assert loaded

    texts = {name: TextFiles(str(folder / name), "text") for name in expected["text"]}
    tasks, options = {"topics.jsonl": read_task(folder / "topics.jsonl")}, ScoringSettings(precision="float32")
    suite = prepare(open_decoder(open_model(folder / "base")), texts, tasks, options)
    counts = count_values_read(monkeypatch)
    figures = score_model(open_model(folder / "base"), suite, options).figures()
    assert counts == {name: values.size for name, values in load_tensors(folder / "base").items()}
    assert_same(figures["text"], expected["text"])


def test_without_room_on_the_disk_the_model_is_read_again(settings, expected, monkeypatch):
    monkeypatch.setattr(scoring, "MEMORY_BYTES", 1)
    monkeypatch.setattr(scoring, "free_bytes", lambda path: 0)
    monkeypatch.setattr(SpillingList, "_store", None)
    assert_same(evaluate(EvalConfig(**settings, memory=0))["models"][0], expected)


def test_a_model_too_large_for_one_device_is_sharded_over_four(folder, settings, expected):
    quarter = sum(values.nbytes for values in load_tensors(folder / "base").values()) // 4
    command = [sys.executable, "-c", ON_FOUR_DEVICES, json.dumps(settings | {"memory": quarter})]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert "held in memory, and sharded over 4 devices" in done.stderr and done.returncode == 0, done.stderr[-4000:]
    assert_same(json.loads(done.stdout), expected)


def test_a_recipes_eval_stage_shards_a_model_over_two_hosts(folder, settings, expected, tmp_path):
    half = sum(values.nbytes for values in load_tensors(folder / "base").values()) // 2
    recipe = write_yaml(tmp_path / "recipe.yaml", {"stages": {"scores": {"eval": settings | {"memory": half}}}})
    done = graft("run", recipe, "-o", tmp_path / "out", "--hosts", 2, "--json")
    assert "on 2 hosts, in float32. It is held in memory, and sharded over 2 devices" in done.stderr
    assert_same(json.loads(done.stdout)["stages"]["scores"]["result"]["models"][0], expected)


def test_training_scores_tasks_as_eval_scores_the_model(folder, tmp_path):
    tasks, evaluation = {"topics": str(folder / "topics.jsonl")}, {"every_steps": 2, "num_fewshot": 1}
    train_here(folder / "base", tmp_path, tasks=tasks, evaluation=evaluation, steps=4, checkpoint={})
    lines = {line["step"]: line for line in metrics(tmp_path) if "accuracy/topics" in line}
    assert {2, 4} <= lines.keys() and 3 not in lines
    config = EvalConfig(models=tmp_path / "model", tasks=tasks, num_fewshot=1, precision="float32")
    task = evaluate(config)["models"][0]["tasks"]["topics"]
    for key in ("accuracy", "standard_error", "answer_bits_per_byte"):
        assert lines[4][f"{key}/topics"] == pytest.approx(task[key], rel=1e-4)


def test_training_refuses_a_bad_task_before_it_starts(folder, tmp_path):
    tasks = {"bad": str(write_task(tmp_path / "bad.jsonl", [ITEMS[0] | {"answer": 9}]))}
    with pytest.raises(InputError, match="out of range"):
        train_here(folder / "base", tmp_path / "out", tasks=tasks)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("share_of_other", "far_worse"), [(0.001, False), (1, True)])
def test_a_merge_is_checked_on_a_task_that_its_first_input_gets_right(folder, tmp_path, share_of_other, far_worse):
    items = [{"context": f"Number {n}:", "choices": list("QXZJ"), "answer": 0} for n in range(40)]
    task = write_task(tmp_path / "task.jsonl", items)
    [scores] = evaluate(EvalConfig(models=folder / "base", tasks=task, per_item=True))["models"]
    best = np.argmax(scores["tasks"]["task.jsonl"]["log_probs"], axis=1).tolist()
    write_task(task, [item | {"answer": answer} for item, answer in zip(items, best, strict=True)])

    weights = {"base": 1 - share_of_other, "other": share_of_other}
    models = [{"model": str(folder / name), "parameters": {"weight": weight}} for name, weight in weights.items()]
    config = MergeConfig(merge_method="linear", models=models, check=[task, folder / "en.jsonl"])
    check = merge(config, tmp_path / "out")["check"]
    assert check["far_worse"] == far_worse and check["tasks"]["task.jsonl"]["first_input_accuracy"] == 1
    assert [reason.endswith("against 100.0% on task.jsonl") for reason in check["reasons"]] == [True] * far_worse
    assert check["bits_per_byte"] == check["text"]["en.jsonl"]["bits_per_byte"]
