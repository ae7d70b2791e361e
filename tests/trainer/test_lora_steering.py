"""A LoRA run in the other commands: amended, branched, averaged, swept, exported, moved, and in recipes."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from graft.commands import sweep
from graft.commands.average import AverageConfig, average
from graft.commands.branch import BranchConfig, branch, train_config
from graft.commands.export import ExportConfig, export
from graft.commands.train import TrainConfig, preflight, train
from graft.core.errors import InputError
from graft.core.output import read_record
from graft.core.storage import locate
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.launch.control.move import move_job
from graft.models.lookup import open_model
from graft.pipeline.commands import TrainCommand
from graft.pipeline.recipes import Recipe
from graft.pipeline.run import plan_recipe
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model
from tests.support.training import train_settings, weight_bytes

LORA = {"lora": {"rank": 2}, "steps": 4, "sequence_length": 96, "batch_size": 2, "out_dtype": "float32"}
HEAD_LATER = {"steps": None, "stages": [{"steps": 4}, {"train": "head", "steps": 1}]}
UP = "model.layers.0.mlp.up_proj.weight"


def config(root, **changes):
    data = [{"path": str(root / "chat.jsonl"), "format": "chat"}]
    return TrainConfig(**train_settings(root / "base", data=data, **LORA) | changes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A bfloat16 base with no chat template, and a finished run on conversations."""
    root = tmp_path_factory.mktemp("private")
    tiny_model(root / "base", dtype=ml_dtypes.bfloat16, tie_word_embeddings=True)
    records = (json.dumps({"prompt": f"Say {number}.", "completion": str(number)}) + "\n" for number in range(20))
    (root / "chat.jsonl").write_text("".join(records), encoding="utf-8")
    train(config(root), root / "run")
    return root


def checkpoint(root, step):
    return root / "run" / "checkpoints" / str(step)


def test_the_outputs_name_no_local_path_and_share_the_chat_format(root):
    adapter, model = root / "run" / "adapter", root / "run" / "model"
    assert not [file for file in [*adapter.iterdir(), *model.iterdir()] if root.name.encode() in file.read_bytes()]
    for reference in (checkpoint(root, 4), f"{root / 'base'}+{adapter}"):
        for name in ("chat_template.jinja", "generation_config.json"):
            assert open_model(reference).file(name).read_bytes() == (model / name).read_bytes()


def test_a_branch_equals_its_parent_and_knows_it(root, tmp_path):
    branch(BranchConfig(model=checkpoint(root, 2)), tmp_path)
    assert weight_bytes(tmp_path) == weight_bytes(root / "run")
    assert read_record(locate(tmp_path))["remembered"]["parent"] == {"run": str(root / "run"), "step": 2}
    with pytest.raises(InputError, match="is a branch from step 2"):
        branch(BranchConfig(model=checkpoint(root, 4), cooldown=1), tmp_path)
    with pytest.raises(InputError, match="holds another job"):
        branch(BranchConfig(model=checkpoint(root, 2), set={"steps": 5}), root / "run")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora": None}, "its parent's `lora`"),
        ({"lora.rank": 4}, "its parent's `lora`"),
        ({"seed": 1}, "seed: 0 -> 1"),
        (HEAD_LATER, "holds no embeddings, and with these stages it would hold head"),
        ({"model": "other"}, "is not the base that"),
    ],
)
def test_a_branch_is_refused_before_anything_is_written(root, tmp_path, monkeypatch, changes, cause):
    monkeypatch.chdir(tiny_model(tmp_path / "other", seed=1).parent)
    with pytest.raises(InputError, match=cause):
        train_config(BranchConfig(model=checkpoint(root, 2), set=changes), tmp_path / "out")


def test_a_damaged_checkpoint_is_not_branched(root, tmp_path):
    damaged = shutil.copytree(checkpoint(root, 2), tmp_path / "2")
    (damaged / "run_state.json").write_text("{}", encoding="utf-8")
    with pytest.raises(InputError, match="is damaged"):
        train_config(BranchConfig(model=damaged), tmp_path / "out")


def test_an_amendment_of_the_adapters_parts_is_refused_before_it_is_recorded(root):
    with pytest.raises(InputError, match="it would hold head"):
        preflight(config(root, **HEAD_LATER), root / "run", amend=True)
    assert not preflight(config(root, steps=None, stages=[{"steps": 4}, {"steps": 1}]), root / "run", amend=True)


def test_exports_and_averages_round_each_sum_once(root, tmp_path):
    exact = load_tensors(root / "run" / "model")[UP]
    assert (exact != exact.astype(ml_dtypes.bfloat16)).any()
    cases = {"last": (checkpoint(root, 4), None), "adapter": (f"{root / 'base'}+{root / 'run' / 'adapter'}", "f32")}
    for name, (model, dtype) in cases.items():
        export(ExportConfig(model=str(model), format="hf", dtype=dtype), tmp_path / name)
        np.testing.assert_array_equal(load_tensors(tmp_path / name)[UP], exact)
        assert read_json(tmp_path / name / "config.json") == read_json(root / "run" / "model" / "config.json")
    assert average(AverageConfig(run=root / "run" / "adapter"), tmp_path / "mean")["steps"] == [2, 4]
    expected = (open_model(checkpoint(root, 2)).weights.read(UP) + exact) / 2
    np.testing.assert_allclose(load_tensors(tmp_path / "mean")[UP], expected, atol=1e-7)


def test_a_moved_adapter_gets_its_config_last(root, tmp_path, monkeypatch):
    copied = []
    monkeypatch.setattr("graft.launch.control.move.copy_file", lambda copy, **_: copied.append(copy.name))
    move_job(root / "run", tmp_path)
    assert [name for name in copied if name.startswith("adapter/")][-1] == "adapter/adapter_config.json"


def test_checkpoints_find_a_base_that_moved_with_the_run_or_that_the_run_was_given(root, tmp_path):
    move_job(root / "run", tmp_path / "run")
    moved, asked = checkpoint(tmp_path, 4), BranchConfig(model=checkpoint(tmp_path, 4), cooldown=1)
    assert open_model(moved).base.pinned == str(root / "base")
    base = (root / "base").rename(tmp_path / "base")
    try:
        assert open_model(moved).base.pinned == train_config(asked, tmp_path / "out").model == str(base)
        base = base.rename(tmp_path / "elsewhere")
        with pytest.raises(InputError, match=r"(?s)does not open.*--set model=PATH"):
            train_config(asked, tmp_path / "out")
        assert train_config(asked, tmp_path / "out", [f"model={base}"]).model == str(base)
        train(config(root, model=str(base), steps=5), tmp_path / "run")
        assert average(AverageConfig(run=tmp_path / "run"), tmp_path / "mean")["steps"] == [4, 5]
    finally:
        base.rename(root / "base")


def test_a_checkpoint_is_not_sent_to_a_cluster_without_its_base(root, tmp_path):
    def upload(model):
        inputs = Inputs(Job(TrainCommand(config(root, model=model)), str(tmp_path)))
        inputs.upload()
        return inputs.uploaded_job.command.configs[0].model

    with pytest.raises(InputError, match="its base would not be copied"):
        upload(str(checkpoint(root, 2)))
    assert open_model(upload(f"{root / 'base'}+{checkpoint(root, 2)}")).base.pinned.startswith(str(tmp_path))


def test_a_base_that_another_run_may_prune_is_refused(root, tmp_path):
    shutil.copytree(root / "run", tmp_path / "run")
    assert not preflight(config(root, model=str(checkpoint(tmp_path, 2))), tmp_path / "out")
    record = read_json(path := tmp_path / "run" / ".graft" / "job.json")
    del record["result"]
    path.write_text(json.dumps(record), encoding="utf-8")
    assert not preflight(config(root, model=str(checkpoint(tmp_path, 4))), tmp_path / "out")
    with pytest.raises(InputError, match="may prune"):
        preflight(config(root, model=str(checkpoint(tmp_path, 2))), tmp_path / "out")


def test_a_sweep_keeps_its_adapter_whole_and_only_beside_its_own_model(root, tmp_path):
    def swept(lora):
        scoring = {"valid": {"en": str(SAMPLE / "en.valid.jsonl")}, "evaluation": {"max_bytes": 500}}
        return sweep.sweep(config(root, steps=1, sweep={"lora": [lora]}, **scoring), tmp_path)

    assert swept({"rank": 2})["adapter"] == str(tmp_path / "adapter")
    whole = (weights := tmp_path / "adapter" / "adapter_model.safetensors").read_bytes()
    weights.write_bytes(whole[:-4])
    swept({"rank": 2})
    assert weights.read_bytes() == whole
    assert "adapter" not in swept(None) and not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"export": {"model": "@a", "format": "hf", "optimizer": True}}, "comes from a LoRA run"),
        ({}, {"train": train_settings("@a:2", restart=True)}, "comes from a LoRA run"),
        ({}, {"branch": {"model": "@a:2", "set": HEAD_LATER}}, "it would hold head"),
        (HEAD_LATER, {"branch": {"model": "@a:2", "cooldown": 1}}, "A cooldown drops the stages"),
    ],
)
def test_a_recipe_is_refused_before_its_first_step(root, tmp_path, first, second, cause):
    stages = {"a": {"train": config(root, **first).model_dump(mode="json")}, "b": second}
    with pytest.raises(InputError, match=cause):
        plan_recipe(Recipe.from_json("run", stages), tmp_path)


def test_a_recipe_trains_a_whole_model_from_a_lora_checkpoint(root, tmp_path):
    stages = {"a": {"train": config(root).model_dump(mode="json")}, "b": {"train": train_settings("@a:2")}}
    assert plan_recipe(Recipe.from_json("run", stages), tmp_path)["stages"]["b"]["action"] == "run"
