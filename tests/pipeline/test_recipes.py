"""Loading and checking recipes. Nothing here starts Ray."""

import os
import re
from types import SimpleNamespace

import pytest

from graft.cli.training import read_train_config
from graft.core.config import CONFIGS
from graft.core.errors import GraftError, InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.output import Output
from graft.core.storage import list_names, write_whole
from graft.launch.clusters import ClusterFile
from graft.pipeline.recipes import load_recipe
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.run import plan_recipe, run_recipe
from tests.launch.recipes import HOSTILE, four_stages, write_recipe
from tests.support.command import graft
from tests.support.tiny import tiny_model


@pytest.fixture
def stages(tmp_path):
    return four_stages(tmp_path)


def plan(folder, stages):
    return plan_recipe(load_recipe(write_recipe(folder, stages)), folder / "out")


def test_the_quickstart_names_files_that_ship_and_takes_another_corpus():
    stages = load_recipe("quickstart", ["trained.train.steps=5"], corpus="mine.txt").stages
    finnish, english = (source.path for source in stages["trained"].config.data)
    assert [source.path for source in stages["expanded"].config.corpus] == [finnish] == ["mine.txt"]
    assert stages["trained"].config.steps == 5
    for file in (english, *stages["scores"].config.text.values()):
        with open(file, encoding="utf-8") as text:
            assert text.readline().startswith("{")


def test_a_pattern_does_not_match_the_runs_own_folder(tmp_path):
    first, second, out = (tmp_path / "models" / name for name in ("a", "b", "out"))
    for folder in (first, second, out):
        folder.mkdir(parents=True)
    stages = {"merged": {"merge": {"merge_method": "karcher", "models": [str(tmp_path / "models" / "*")]}}}
    assert load_recipe(write_recipe(tmp_path, stages), out=str(out)).stages["merged"].models == [
        str(first),
        str(second),
    ]


def test_every_stage_traces_back_to_the_outside_model(tmp_path, stages):
    recipe = load_recipe(write_recipe(tmp_path, stages))
    scores = recipe.stages["scores"]
    assert [stage.name for stage in recipe.ancestors(scores, "@merged")] == ["merged", "trained", "expanded"]
    assert recipe.origin(scores, "@merged") == str(tmp_path / "base")
    assert (scores.reads, scores.config.prompt) == (["merged"], [HOSTILE])


def test_another_corpus_replaces_a_weighted_one_or_fills_in_a_missing_one(tmp_path, stages):
    expansion = stages["expanded"]["expand"]
    expansion["corpus"] = [{"path": expansion["corpus"], "weight": 2}]
    assert (
        load_recipe(write_recipe(tmp_path, stages), corpus="mine.txt").stages["trained"].config.data[0].path
        == "mine.txt"
    )
    del expansion["corpus"]
    assert (
        load_recipe(write_recipe(tmp_path, stages), corpus="mine.txt").stages["expanded"].config.corpus[0].path
        == "mine.txt"
    )


@pytest.mark.parametrize("name", ["../up", "a/b", "report.html", ".graft", "", "-x", "a b", "TRAINED", "x\n"])
def test_a_stage_needs_a_safe_folder_name(tmp_path, stages, name):
    with pytest.raises(InputError, match=r"cannot name a stage's folder|only in case"):
        load_recipe(write_recipe(tmp_path, stages | {name: stages["scores"]}))


@pytest.mark.parametrize("body", [None, [], {"trian": {}}, {"train": None}, {"train": {}, "eval": {}}])
def test_a_stage_is_one_command(tmp_path, body):
    with pytest.raises(InputError, match="must hold one command"):
        load_recipe(write_recipe(tmp_path, {"one": body}))


@pytest.mark.parametrize(
    ("model", "message"),
    [("@expandd", "Did you mean `@expanded`"), ("@merged", "does not come before"), ("@trained", "does not come")],
)
def test_a_stage_reads_only_earlier_models(tmp_path, stages, model, message):
    stages["trained"]["train"]["model"] = model
    with pytest.raises(InputError, match=message) as raised:
        plan(tmp_path, stages)
    assert str(raised.value).count("fix:") == 1


def test_all_stages_problems_come_together_before_any_work(tmp_path, stages):
    stages["expanded"]["expand"]["corpus"] = "absent.txt"
    stages["trained"]["train"]["stpes"] = 3
    del stages["merged"]["merge"]["tokenizer"]
    stages["scores"]["eval"]["models"].append("no-such-model")
    errors = graft("run", write_recipe(tmp_path, stages), cwd=tmp_path, code=2).stderr
    for expected in ("absent.txt", "Did you mean `steps`", 'tokenizer: {source: "@trained"}', "no-such-model"):
        assert expected in errors
    assert not (tmp_path / "runs").exists() and "Ray" not in errors


@pytest.mark.parametrize(
    ("name", "command"), [("expanded", "expand"), ("trained", "train"), ("merged", "merge"), ("scores", "eval")]
)
@pytest.mark.parametrize("names_a_model", [True, False])
def test_an_invalid_stage_causes_no_errors_in_the_others(tmp_path, stages, name, command, names_a_model):
    del stages["trained"]["train"]["steps"]
    stages["trained"]["train"]["stages"] = [{"steps": 2, "train": "new_rows"}]
    stages[name][command] = stages[name][command] | {"unknown": 1} if names_a_model else {}
    with pytest.raises(InputError) as raised:
        load_recipe(write_recipe(tmp_path, stages), out=tmp_path / "out")
    assert set(re.findall(r"stage `(\w+)`:", str(raised.value))) == {name}


def test_an_eval_stage_scores_again_only_if_its_text_has_other_content(tmp_path, tiny):
    text, out = tmp_path / "held-out.txt", tmp_path / "out"
    text.write_text("one text", encoding="utf-8")
    stages = {"scores": {"eval": {"models": str(tiny), "text": str(text)}}}
    recipe = load_recipe(write_recipe(tmp_path, stages))
    first = run_recipe(recipe, out, THIS_PROCESS)["stages"]["scores"]

    os.utime(text, (1, 1))
    assert plan(tmp_path, stages)["stages"]["scores"]["action"] == "skip"
    assert run_recipe(recipe, out, THIS_PROCESS)["stages"]["scores"] == first | {"skipped": True}

    text.write_text("two text", encoding="utf-8")
    assert plan(tmp_path, stages)["stages"]["scores"]["action"] == "update"
    assert run_recipe(recipe, out, THIS_PROCESS)["stages"]["scores"]["result"] != first["result"]


def test_a_later_stage_is_checked_against_the_stand_in(tmp_path, stages):
    assert {stage["action"] for stage in plan(tmp_path, stages)["stages"].values()} == {"run"}
    assert not (tmp_path / "out").exists()
    tiny_model(tmp_path / "chat", hidden_size=64)
    with pytest.raises(InputError, match="stage `merged`"):
        plan(tmp_path, stages)


def test_a_disk_too_small_for_a_later_train_stage_is_refused_at_once(tmp_path, stages, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(GraftError, match="trained"):
        plan(tmp_path, stages)


def test_what_only_the_stand_in_lacks_is_not_refused(tmp_path, stages):
    del stages["trained"]["train"]["steps"]
    stages["trained"]["train"]["stages"] = [{"steps": 2, "train": "new_rows"}]
    stages["merged"]["merge"] |= {"merge_method": "slerp", "models": ["@trained"], "parameters": {"t": 0.5}}
    assert plan(tmp_path, stages)["stages"]["merged"]["action"] == "run"


def test_a_folder_of_other_files_is_refused(tmp_path, stages):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine", encoding="utf-8")
    with pytest.raises(InputError, match="did not write"):
        plan(tmp_path, stages)


def test_a_hub_id_keeps_its_first_revision(tmp_path, stages, hub):
    recipe = load_recipe(write_recipe(tmp_path, stages))
    hub.publish("org/model", tmp_path / "base")
    first = RunFolder(recipe, tmp_path / "out")
    pinned = first.resolve("org/model")
    with first.output.claim():
        first.save_pins()
    hub.publish("org/model", tmp_path / "chat")
    assert RunFolder(recipe, tmp_path / "out").resolve("org/model") == pinned
    assert RunFolder(recipe, tmp_path / "other").resolve("org/model") not in (pinned, "org/model")


def test_stale_output_is_moved_aside_in_any_place(tmp_path, stages, place):
    recipe = load_recipe(write_recipe(tmp_path, stages))
    folder, (expanded, trained, *_) = RunFolder(recipe, place / "out"), recipe.stages.values()

    def finish(stage, text):
        folder.record_inputs(stage)
        with Output(folder.out(stage), stage.command).claim() as output:
            write_whole(output.path / "model" / "weights", text)
            output.finish({"done": True})

    for round_, text in enumerate([b"first", b"second"], start=1):
        finish(expanded, text)
        finish(trained, text)
        assert folder.redone_inputs(trained) == []
        finish(expanded, text)
        assert folder.redone_inputs(trained) == ["expanded"]
        aside = folder.move_aside(trained)
        assert aside.name == f"trained.old-{round_}" and (aside / "model" / "weights").read_bytes() == text
        assert not list_names(folder.out(trained))


@pytest.mark.parametrize(
    ("read", "file", "said"),
    [
        (load_recipe, "clusters/tpu", "cluster file, not a recipe file.*graft doctor --cluster"),
        (load_recipe, "train/eeve", "train file, not a recipe file.*graft train"),
        (ClusterFile.read, "merge/slerp", "merge file, not a cluster file.*graft merge"),
        (lambda file: read_train_config(file, []), "recipes/finnish-tpu", "recipe file, not a train file.*graft run"),
    ],
)
def test_a_file_of_another_kind_is_named_with_its_command(read, file, said):
    with pytest.raises(InputError, match=f"(?s)is a {said}"):
        read(str(CONFIGS / f"{file}.yaml"))


def test_a_missing_bucket_is_reported_once(tmp_path, stages, gcs):
    with pytest.raises(InputError) as raised:
        plan_recipe(load_recipe(write_recipe(tmp_path, stages)), "gs://absent/run")
    assert str(raised.value).count("does not exist") == 1
