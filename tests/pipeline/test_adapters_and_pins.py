"""mergekit's long forms of a model's name, in a recipe: they are found, checked and pinned like any other."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.commands.merge import MergeConfig, merge
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.run import plan_recipe, run_recipe
from tests.support.tiny import load_tensors, tiny_model, write_json

MODULE = "model.layers.0.mlp.up_proj"


def write_adapter(folder, value=0.1, hidden_size=32):
    """An adapter that adds 4 * value**2 to each weight of one matrix."""
    folder.mkdir(exist_ok=True)
    shapes = {"lora_A": (4, hidden_size), "lora_B": (64, 4)}
    tensors = {
        f"base_model.model.{MODULE}.{name}.weight": np.full(shape, value, "f4") for name, shape in shapes.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    return folder


def copy_of(model, **settings):
    return {"merge": {"merge_method": "passthrough", "models": [{"model": model}], **settings}}


def recipe_of(**stages):
    return Recipe.from_json("test", stages)


def added_to(folder, base):
    name = f"{MODULE}.weight"
    return load_tensors(folder)[name] - load_tensors(base)[name]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "base")
    write_adapter(tmp_path / "lora")


def test_models_are_found_wherever_a_merge_names_them_and_nowhere_else():
    settings = {
        "merge_method": "linear",
        "base_model": {"path": "org/base", "revision": "v1"},
        "modules": {
            "vision": {"models": [{"model": {"model": "a", "lora": "a-lora"}, "parameters": {"weight": "@text"}}]},
            "text": {"slices": [{"base_model": "b", "sources": [{"model": {"path": "@c"}, "layer_range": [0, 1]}]}]},
        },
        "tokenizer": {"source": "union", "tokens": {"@x": {"source": {"model": "@d", "lora": {"path": "d-lora"}}}}},
        "chat_template": "@template",
    }
    stage = recipe_of(merged={"merge": settings}).stages["merged"]
    assert sorted(stage.models) == ["@c", "@d+d-lora", "a+a-lora", "b", "org/base@v1"]
    assert sorted(stage.reads) == ["c", "d"]


@pytest.mark.parametrize("model", ["base", "@first", "@grown"])
def test_a_missing_adapter_is_refused_before_any_work(model):
    grown = {"expand": {"model": "base", "special": "<new>", "init": "mean"}}
    recipe = recipe_of(first=copy_of("base"), grown=grown, second=copy_of({"model": model, "lora": "absent"}))
    with pytest.raises(InputError, match=r"stage `second`.*absent"):
        plan_recipe(recipe, "out")


def test_an_adapter_is_checked_against_a_model_that_is_yet_to_be_trained(tmp_path):
    (tmp_path / "ko.txt").write_text("text", encoding="utf-8")
    trained = {"train": {"model": "base", "data": "ko.txt", "steps": 1, "sequence_length": 8}}
    recipe = recipe_of(trained=trained, merged=copy_of({"model": "@trained", "lora": "lora"}))
    assert plan_recipe(recipe, "out")["stages"]["merged"]["action"] == "run"
    write_adapter(tmp_path / "lora", hidden_size=16)
    with pytest.raises(InputError, match=r"stage `merged`.*not fit"):
        plan_recipe(recipe, "out")


def test_a_stage_is_not_an_adapter():
    with pytest.raises(InputError, match="names a stage as an adapter"):
        plan_recipe(recipe_of(first=copy_of("base"), second=copy_of({"model": "base", "lora": "@first"})), "out")


def test_a_base_and_an_adapter_keep_their_first_commits_in_every_form(tmp_path, hub):
    base, adapter = hub.publish("org/base", tmp_path / "base"), hub.publish("org/lora", tmp_path / "lora")
    recipe = recipe_of(
        first=copy_of("org/base", base_model={"path": "org/base", "revision": "main"}),
        second=copy_of({"model": {"path": "@first"}, "lora": "org/lora"}),
        third=copy_of({"model": "org/base", "lora": {"path": "org/lora"}}),
    )
    folder = RunFolder(recipe, "out")
    expected = [
        [f"org/base@{base}"],
        [f"{tmp_path / 'out' / 'first'}+org/lora@{adapter}"],
        [f"org/base@{base}+org/lora@{adapter}"],
    ]
    assert [folder.resolved(stage).models for stage in recipe.stages.values()] == expected
    with folder.output.claim():
        folder.save_pins()

    hub.publish("org/base", tiny_model(tmp_path / "newer", seed=1))
    hub.publish("org/lora", write_adapter(tmp_path / "lora", value=0.5))
    assert [RunFolder(recipe, "out").resolved(stage).models for stage in recipe.stages.values()] == expected
    run_recipe(recipe, "out", THIS_PROCESS)
    for name in ("second", "third"):
        np.testing.assert_allclose(added_to(tmp_path / "out" / name, tmp_path / "base"), 0.04, atol=1e-6)


def test_a_stage_that_was_started_with_unpinned_long_forms_is_kept(tmp_path, hub):
    base = hub.publish("org/base", tmp_path / "base")
    hub.publish("org/lora", tmp_path / "lora")

    def settings(model):
        long_forms = {"base_model": {"path": "org/base", "revision": "main"}, "parameters": {"t": 0.5}}
        return {"merge_method": "slerp", "models": [{"model": {"model": model, "lora": "org/lora"}}], **long_forms}

    recipe = recipe_of(merged={"merge": settings("org/base")})
    with RunFolder(recipe, "out").output.claim() as output:  # as graft 0.1.0 left it: only `model` is pinned
        output.replace("org/base", f"org/base@{base}")
    merge(MergeConfig(**settings(f"org/base@{base}")), "out/merged")
    assert run_recipe(recipe, "out", THIS_PROCESS)["stages"]["merged"]["skipped"]
