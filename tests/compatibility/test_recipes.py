"""A recipe that the release ran through Ray."""

from types import SimpleNamespace

import pytest

from tests.compatibility.release import Snapshot, keep_finished, restore
from tests.compatibility.support import (
    TRAIN,
    assert_close_weights,
    assert_keeps_keys,
    assert_keeps_values,
    assert_same_training,
    current,
    current_json,
    file_versions,
    read_metrics,
    weighted,
    write_inputs,
)
from tests.merge.support import make_chatty
from tests.support.exhaustive import exhaustive_only
from tests.support.tiny import tiny_model, write_yaml

STAGES = {
    "expanded": {"expand": {"model": "base", "corpus": "text/ko.train.jsonl", "add": 60, "init": "mean"}},
    "trained": {"train": TRAIN | {"model": "@expanded", "steps": 4}},
    "merged": {
        "merge": {
            "merge_method": "task_arithmetic",
            "base_model": "base",
            "models": weighted("@trained", "first"),
            "tokenizer": {"source": "@trained"},
        }
    },
    "scores": {"eval": {"models": ["base", "@merged"], "text": {"ko": "text/ko.valid.jsonl"}}},
    "gguf": {"export": {"model": "@merged", "format": "gguf"}},
}
RUN = "run recipe.yaml -o out"
MORE_STEPS = f"{RUN} --set trained.train.steps=6 --dry-run"


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("recipes"))
    write_yaml(folder / "recipe.yaml", {"stages": STAGES})
    stopped = Snapshot(folder / "out", "trained/checkpoints/4/unfinished")
    results = release.run(folder, {"run": RUN, "more steps": MORE_STEPS}, [stopped])
    release.assert_ran("default_worker.py", "graft.launch.supervision.nursery")
    return SimpleNamespace(folder=folder, results=results, stopped=stopped, finished=keep_finished(folder / "out"))


def actions(plan):
    return [stage["action"] for stage in plan["stages"].values()]


def test_a_stopped_recipe_skips_resumes_and_runs_its_stages(old):
    out = old.stopped.restore()
    expanded, saved_lines = file_versions(out / "expanded"), read_metrics(out / "trained")[:2]
    assert actions(current_json(old.folder, f"{RUN} --dry-run")) == ["skip", "resume", "run", "run", "run"]

    result = current_json(old.folder, RUN)

    assert [name for name, stage in result["stages"].items() if stage["skipped"]] == ["expanded"]
    assert file_versions(out / "expanded") == expanded
    assert read_metrics(out / "trained")[:2] == saved_lines
    assert not list(out.glob("*.old-*"))
    assert_same_training(out / "trained", old.finished / "trained")
    assert_close_weights(out / "merged", old.finished / "merged")
    assert_keeps_values(result["stages"]["scores"], old.results["run"]["stages"]["scores"])
    assert_keeps_keys(result, old.results["run"])


def test_a_stopped_recipe_refuses_other_settings(old):
    out = old.stopped.restore()
    before = file_versions(out)
    refusal = current(old.folder, f"{RUN} --set trained.train.optimizer.learning_rate=0.02", code=2).stderr
    assert "learning_rate" in refusal
    assert file_versions(out) == before


def test_a_finished_recipe_skips_every_stage(old):
    out = restore(old.finished, old.folder / "out")
    before = {name: file_versions(out / name) for name in STAGES}
    result = current_json(old.folder, RUN)
    for name, stage in old.results["run"]["stages"].items():
        assert_keeps_values(result["stages"][name], stage | {"skipped": True})
        assert file_versions(out / name) == before[name]


def test_a_finished_recipe_knows_which_stages_a_change_reaches(old):
    restore(old.finished, old.folder / "out")
    plan = current_json(old.folder, MORE_STEPS)
    assert actions(plan) == actions(old.results["more steps"])
    assert actions(plan)[:2] == ["skip", "update"]
    assert_keeps_keys(plan, old.results["more steps"])


@exhaustive_only
def test_a_quickstart_that_the_release_began_goes_on_in_korean(release, tmp_path):
    """A folder of a Hub id's name is taken before the Hub."""
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        tiny_model(tmp_path / "HuggingFaceTB" / name, max_position_embeddings=256)
    make_chatty(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    command = "run quickstart --set expanded.expand.init=mean --set trained.train.steps=2"
    release.run(tmp_path, {"run": command})
    assert actions(current_json(tmp_path, f"{command} --dry-run"))[:3] == ["skip"] * 3
    assert actions(current_json(tmp_path, f"{command}0 --dry-run"))[:2] == ["skip", "update"]
