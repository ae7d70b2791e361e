"""Tasks, and graft as a model of lm-evaluation-harness, against that harness's `hf` back end."""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.expand import ExpandConfig, expand
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.evaluation.sampling import read_sampling
from tests.support.command import graft
from tests.support.exhaustive import exhaustive_only
from tests.support.outside import SMOL, cached_model, run_oracle
from tests.support.tiny import write_json, write_yaml
from tests.trainer.evaluation.support import ITEMS, PAIRS, chat_model, write_task

KOREAN = [
    {"context": "오늘 저녁에는 비가 옵니다.\n주제:", "choices": [" 스포츠", " 요리", " 날씨"], "answer": 2},
    {"context": "양파를 볶고 쌀을 넣으세요.\n주제:", "choices": [" 스포츠", " 요리", " 날씨"], "answer": 1},
]
SPANNED = {"context": "나는 학교", "choices": ["에 간다", "를 간다"], "answer": 0}
NEW_WORDS = [" 스포츠", " 요리", " 날씨", "주제", " 학교", " 학교에"]
SAMPLING = [
    {},
    {"temperature": 0.3, "top_k": 0, "top_p": 0.6},
    {"temperature": 0.2, "top_k": 20, "min_p": 0.3, "repetition_penalty": 1.5},
]
SAMPLED_TEXT = list(range(3, 200))
EVERY_KIND = ["choices", "answers", "whole"]


def write_harness_task(folder, name, items, **settings):
    data = {"data_files": {"test": str(write_task(folder / f"{name}.jsonl", items))}}
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    write_yaml(folder / f"{name}.yaml", common | {"doc_to_text": "{{context}}", "target_delimiter": ""} | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    (tasks := folder / "tasks").mkdir()
    choices = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    choices["metric_list"] = [{"metric": "acc"}, {"metric": "acc_bytes"}]
    write_harness_task(tasks, "choices", ITEMS + PAIRS + KOREAN, **choices)
    write_harness_task(tasks, "topics", ITEMS, **choices)
    stripped = [item | {"choices": [choice.strip() for choice in item["choices"]]} for item in ITEMS]
    write_harness_task(tasks, "stripped", stripped, **choices)
    answers = {"doc_to_target": "{{choices[answer]}}", "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8}}
    write_harness_task(tasks, "answers", ITEMS[:3], output_type="generate_until", **answers)
    whole = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{context * 12}}"}
    write_harness_task(tasks, "whole", ITEMS[:2], **whole)

    chat_model(folder / "tiny", generation={"repetition_penalty": 1.3})
    (folder / "words.txt").write_text("\n".join(NEW_WORDS), encoding="utf-8")
    expand(ExpandConfig(model=cached_model(SMOL), words=folder / "words.txt", init="mean"), folder / "expanded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def oracle(folder):
    shared = len(load_tokenizer(open_model(folder / "expanded")).encode(["나는"])[0])
    spanned = [(SPANNED["context"] + choice, shared) for choice in SPANNED["choices"]]
    runs = {
        "smol": {"model": str(cached_model(SMOL)), "tasks": ["choices", "answers"], "options": {}},
        "expanded": {"model": str(folder / "expanded"), "tasks": ["choices"], "options": {}, "spanned": spanned},
        "tiny": {"model": str(folder / "tiny"), "tasks": EVERY_KIND, "options": {}},
        "chat": {"model": str(folder / "tiny"), "tasks": ["stripped"], "options": {"apply_chat_template": True}},
    }
    runs["shots"] = runs["chat"] | {"tasks": ["topics"], "options": {"apply_chat_template": True, "num_fewshot": 2}}
    runs["sampled"] = {"model": str(chat_model(folder / "plain")), "tasks": ["topics"], "options": {"limit": 1}}
    cases = {"folder": str(folder / "tasks"), "runs": runs, "sampling": SAMPLING, "sampled_text": SAMPLED_TEXT}
    write_json(folder / "cases.json", cases)
    return run_oracle(Path(__file__).parent / "oracles" / "harness.py", folder / "cases.json")


def log_probs_of(responses):
    return [log_prob for item in responses for log_prob, _ in item]


@exhaustive_only
def test_smollm2_and_an_expanded_copy_score_each_choice_as_the_harness_does(folder, oracle):
    tasks = {"choices": folder / "tasks" / "choices.jsonl", "spanned": write_task(folder / "spanned.jsonl", [SPANNED])}
    config = EvalConfig(models=[SMOL, folder / "expanded"], tasks=tasks, per_item=True, precision="float32")
    results = evaluate(config)["models"]
    for result, expected in zip(results, (oracle["smol"], oracle["expanded"]), strict=True):
        task, metrics = result["tasks"]["choices"], expected["metrics"]["choices"]
        found = np.concatenate(task["log_probs"])
        np.testing.assert_allclose(found, log_probs_of(expected["responses"]["choices"]), rtol=0, atol=1e-3)
        for ours, theirs in {
            "accuracy": "acc",
            "accuracy_by_bytes": "acc_bytes",
            "standard_error": "acc_stderr",
        }.items():
            assert task[ours] == pytest.approx(metrics[f"{theirs},none"])

    tokenizer = load_tokenizer(open_model(folder / "expanded"))
    context, joined = tokenizer.encode([SPANNED["context"], SPANNED["context"] + SPANNED["choices"][0]])
    assert joined[: len(context)] != context
    [found] = results[1]["tasks"]["spanned"]["log_probs"]
    np.testing.assert_allclose(found, oracle["expanded"]["spanned"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("run", "tasks", "options"),
    [
        ("smol", ["answers"], {}),
        ("tiny", EVERY_KIND, {}),
        ("shots", ["topics"], {"apply_chat_template": True, "num_fewshot": 2}),
    ],
)
def test_the_harness_gets_the_same_responses_from_grafts_model(folder, oracle, run, tasks, options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from graft.commands.lm_eval import GraftLM

    model = GraftLM(SMOL if run == "smol" else folder / "tiny", precision="float32")
    manager = TaskManager(include_path=folder / "tasks", include_defaults=False)
    samples = simple_evaluate(model, tasks=tasks, task_manager=manager, **options)["samples"]
    for task in tasks:
        found, expected = [each["filtered_resps"] for each in samples[task]], oracle[run]["responses"][task]
        if task == "answers":
            assert found == expected and any(text for [text] in found)
        else:
            np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=1e-6, atol=1e-3)
    assert "torch" not in sys.modules


def test_a_task_file_goes_through_the_chat_template_as_in_the_harness(folder, oracle):
    """The harness keeps a choice's leading space after the template, so its choices have none."""
    tasks = [folder / "tasks" / "topics.jsonl", folder / "tasks" / "stripped.jsonl"]
    config = EvalConfig(models=folder / "tiny", tasks=tasks, chat_template=True, per_item=True, precision="float32")
    [result] = evaluate(config)["models"]
    for task in result["tasks"].values():
        expected = log_probs_of(oracle["chat"]["responses"]["stripped"])
        np.testing.assert_allclose(np.concatenate(task["log_probs"]), expected, rtol=0, atol=1e-3)


def test_eval_reports_the_harnesss_metrics_and_compares_models_by_item(folder, oracle, capsys):
    names, state = [folder / "tasks" / "choices.yaml", "answers", "whole"], random.getstate()
    settings = {"lm_eval": names, "lm_eval_folder": folder / "tasks", "precision": "float32"}
    settings["tasks"] = {"own": folder / "tasks" / "choices.jsonl"}
    models = [folder / "tiny", chat_model(folder / "other", seed=1)]
    first, second = evaluate(EvalConfig(models=models, **settings))["models"]
    for task, key in (("choices", "acc,none"), ("answers", "exact_match,none"), ("whole", "bits_per_byte,none")):
        assert first["lm_eval"][task][key] == pytest.approx(oracle["tiny"]["metrics"][task][key], rel=1e-5)
    assert first["tasks"].keys() == {"own", "choices"} and second["tasks"]["choices"]["difference"]["standard_error"]
    assert second["tasks"]["choices"].items() <= second["tasks"]["own"].items()
    assert capsys.readouterr().out == "" and random.getstate() == state


@pytest.mark.parametrize(("by_size", "names"), [(True, ["all"]), (False, ["choices", "inner"])])
def test_a_group_is_compared_as_a_whole_if_its_accuracy_is_a_mean_over_its_items(
    folder, tmp_path, monkeypatch, by_size, names
):
    monkeypatch.setattr("graft.trainer.evaluation.harness._is_group", lambda *_: False)  # lists no built-in tasks
    inner = {"group": "inner", "task": ["topics", "stripped"], "aggregate_metric_list": [{"metric": "acc"}]}
    outer = {"group": "all", "task": ["choices", "inner"]}
    tasks = shutil.copytree(folder / "tasks", tmp_path / "tasks")
    write_yaml(tasks / "inner.yaml", inner)
    write_yaml(tasks / "all.yaml", outer | {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": by_size}]})
    models = [folder / "tiny", chat_model(tmp_path / "other", seed=1)]
    first, second = evaluate(EvalConfig(models=models, lm_eval="all", lm_eval_folder=tasks))["models"]
    assert list(second["tasks"]) == names and "acc,none" in second["lm_eval"]["topics"]
    before, after = (each["lm_eval"][names[-1]]["acc,none"] for each in (first, second))
    group = second["tasks"][names[-1]]
    assert before != after and group["items"] == (22 if by_size else 12)
    assert (group["accuracy"], group["difference"]["accuracy"]) == pytest.approx((after, after - before))


def test_sampling_keeps_the_tokens_that_transformers_keeps(oracle):
    for settings, (logits, expected) in zip(SAMPLING, oracle["probs"], strict=True):
        tokens, probs = read_sampling({"do_sample": True, **settings}, "test").candidates(
            np.array(logits), SAMPLED_TEXT
        )
        assert 1 < len(tokens) < len(logits)
        np.testing.assert_allclose(np.bincount(tokens, probs, len(logits)), expected, atol=1e-6)


def test_an_unknown_task_exits_2_with_the_nearest_name_before_a_model_is_read(tiny):
    said = graft("eval", tiny, "--lm-eval", "kobest_copaa", code=2).stderr
    assert "lm-eval has no task `kobest_copaa`" in said and "Did you mean `kobest_copa`?" in said
    assert "Running" not in said


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"unsafe_code": True}, "runs code that the model writes"), ({"dataset_kwargs": {"data_files": "no"}}, "loaded")],
)
def test_a_task_that_cannot_run_is_refused(folder, tmp_path, change, cause):
    write_harness_task(tmp_path, "odd", ITEMS, output_type="loglikelihood", doc_to_target=" a", **change)
    with pytest.raises(InputError, match=cause):
        evaluate(EvalConfig(models=folder / "tiny", lm_eval=tmp_path / "odd.yaml"))


def test_a_missing_extra_is_named_with_the_command_that_installs_it(tiny, monkeypatch):
    monkeypatch.setattr("graft.trainer.evaluation.harness.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"install.* lm-eval"):
        evaluate(EvalConfig(models=tiny, lm_eval="hellaswag"))
