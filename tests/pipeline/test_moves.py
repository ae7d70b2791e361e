"""A recipe goes on after its folder or its inputs have moved, and never passes an old result off as new."""

import os
import shutil
from pathlib import Path

import pytest

from graft.core.errors import CheckFailed, InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.storage import write_whole
from graft.pipeline.recipes import Recipe
from graft.pipeline.run import plan_recipe, run_recipe
from tests.support.tiny import SAMPLE, tiny_model

AWKWARD = "[2026] a+b @c::d #1 50% *한글?"


def recipe(base="models/base", **more):
    stages = {
        "grown": {"expand": {"model": base, "special": ["<|x|>"], "init": "mean"}},
        "merged": {"merge": {"merge_method": "linear", "models": ["@grown"], "parameters": {"weight": 1}}},
        "shared": {"export": {"model": "@merged", "format": "hf"}},
    }
    return Recipe.from_json("test", stages | more)


def scores(*models):
    return {"eval": {"models": list(models), "text": "held-out.txt"}}


def assert_finished(recipe, out):
    assert {stage["action"] for stage in plan_recipe(recipe, out)["stages"].values()} == {"skip"}
    result = run_recipe(recipe, out, THIS_PROCESS)
    assert all(stage["skipped"] for stage in result["stages"].values())
    assert result["model"] == f"{result['folder']}/merged"
    assert result["stages"]["grown"]["result"]["model"] == f"{result['folder']}/grown"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    tiny_model(folder / "models" / "base")
    (folder / "held-out.txt").write_text("a few words", encoding="utf-8")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
def test_a_project_is_moved_or_copied_under_any_name(project, move, monkeypatch):
    run_recipe(recipe(), "run", THIS_PROCESS)
    move(project, project.with_name(AWKWARD))
    monkeypatch.chdir(project.with_name(AWKWARD))
    assert_finished(recipe(), "run")
    os.rename("models/base", "models/renamed")
    assert_finished(recipe("models/renamed"), "run")


def test_a_run_is_copied_to_a_bucket_without_its_hidden_folder(project, gcs):
    run_recipe(recipe(), "run", THIS_PROCESS)
    for file in Path("run").rglob("*"):
        if file.is_file() and file.parts[1] != ".graft":
            write_whole(gcs / "run" / file.relative_to("run").as_posix(), file.read_bytes())
    assert_finished(recipe(), gcs / "run")


def test_another_model_is_refused_under_the_same_path_or_a_new_one(project):
    run_recipe(recipe(), "run", THIS_PROCESS)
    tiny_model(project / "models" / "other", seed=7)
    with pytest.raises(InputError, match="other settings"):
        plan_recipe(recipe("models/other"), "run")
    shutil.copytree("models/other", "models/base", dirs_exist_ok=True)
    with pytest.raises(InputError, match="models/base has changed"):
        plan_recipe(recipe(), "run")


def test_the_report_names_no_local_path_and_outlives_the_inputs(project):
    base = str(project / "models" / "base")
    scored = recipe(base, scores=scores(base, "@merged"))
    report = Path(run_recipe(scored, "run", THIS_PROCESS)["report"])
    page = report.read_text(encoding="utf-8")
    assert "<th>base</th>" in page and "<code>merged</code>" in page and str(project.parent) not in page
    shutil.rmtree("models")
    os.remove("held-out.txt")
    assert_finished(scored, "run")
    assert report.read_text(encoding="utf-8") == page


def test_a_linked_stage_is_read_but_never_written(project):
    grown = Recipe.from_json("test", {"grown": recipe().stages_to_json()["grown"]})
    run_recipe(grown, "first", THIS_PROCESS)
    os.mkdir("second")
    os.symlink(project / "first" / "grown", "second/grown")
    assert plan_recipe(recipe(), "second")["stages"]["grown"]["action"] == "skip"
    os.remove("first/grown/model.safetensors")
    with pytest.raises(InputError, match="second/grown is a link"):
        plan_recipe(recipe(), "second")


def test_a_started_train_stage_does_without_its_starting_model(project):
    def training(steps):
        train = {"model": "models/base", "data": SAMPLE / "en.valid.jsonl", "sequence_length": 16, "batch_size": 2}
        return Recipe.from_json("test", {"trained": {"train": train | {"steps": steps}}, "scores": scores("@trained")})

    run_recipe(training(1), "run", THIS_PROCESS)
    shutil.rmtree("models")
    shutil.rmtree("run/trained/model")
    os.rename("run", "moved")
    stages = plan_recipe(training(2), "moved")["stages"]
    assert [stage["action"] for stage in stages.values()] == ["resume", "update"]


def test_replaced_weights_are_scored_again(project):
    scored = Recipe.from_json("test", {"scores": scores("models/base")})
    first = run_recipe(scored, "run", THIS_PROCESS)["stages"]["scores"]["result"]
    shutil.copytree(tiny_model(project / "other", seed=7), "models/base", dirs_exist_ok=True)
    assert run_recipe(scored, "run", THIS_PROCESS)["stages"]["scores"]["result"] != first


def test_a_merge_that_fails_its_check_stops_the_recipe(project):
    parameters = {"weight": 100, "normalize": False}
    merge = {"merge_method": "linear", "models": ["models/base"], "parameters": parameters, "check": "held-out.txt"}
    for _ in ("first", "again"):
        with pytest.raises(CheckFailed, match="far worse") as failure:
            run_recipe(recipe(merged={"merge": merge}), "run", THIS_PROCESS)
        assert failure.value.exit_code == 1 and not os.path.exists("run/shared")
