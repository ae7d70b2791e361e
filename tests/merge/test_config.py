"""How a merge's config names its models: globs, long forms, and other merges."""

from pathlib import Path

import pytest

from graft.core.config import list_refs
from graft.core.errors import InputError
from graft.merge.config import MergeConfig
from graft.merge.config_files import read_merges, with_folders, with_globs_expanded
from graft.pipeline.recipes import load_recipe
from tests.support.tiny import write_yaml

FILES = ["b/config.json", "a/config.json", "c.safetensors", "notes.txt", ".cache/x", "._c.safetensors"]
MODELS = ["a", "b", "c.safetensors"]


def test_a_pattern_names_folders_and_weights_in_order(place):
    for name in FILES:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(b"x")
    found = with_globs_expanded({"models": ["org/first", str(place / "*")]})["models"]
    assert found == ["org/first", *(str(place / name) for name in MODELS)]


def test_files_and_recipes_give_each_match_the_patterns_parameters(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / "[home]/models" / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "[home]")
    settings = {"merge_method": "linear", "models": [{"model": "absent/*", "parameters": {"weight": 2}}]}
    expected = [{"model": f"models/{name}", "parameters": {"weight": 2}} for name in "ab"]
    [merge] = read_merges(file := write_yaml(tmp_path / "merge.yaml", settings), ["models.0.model=models/*"])
    assert merge.model_dump()["models"] == expected
    recipe = write_yaml(tmp_path / "recipe.yaml", {"stages": {"one": {"merge": settings}}})
    assert (
        load_recipe(str(recipe), ["one.merge.models.0.model=models/*"]).stages["one"].config.model_dump()["models"]
        == expected
    )
    with pytest.raises(InputError, match=r"matches absent/\*"):
        read_merges(file)


EVERY_FORM = {
    "merge_method": "linear",
    "base_model": {"path": "base", "revision": "v1"},
    "modules": {
        "vision_tower": {"models": [Path("plain"), {"model": {"model": {"path": "long"}, "lora": Path("adapter")}}]},
        "text_decoder": {
            "slices": [{"base_model": "slice-base", "sources": [{"model": "source", "layer_range": [0, 1]}]}]
        },
    },
    "tokenizer": {
        "source": "model:lender",
        "tokens": {"a": {"source": "short"}, "b": {"source": {"kind": "model_token", "model": "token", "token": "c"}}},
    },
    "check": Path("text.txt"),
}


def test_every_form_of_a_reference_is_typed():
    config = MergeConfig(**EVERY_FORM)
    inputs = ["base@v1", "plain", "long+adapter", "slice-base", "source"]
    assert config.inputs() == inputs
    assert config.references() == [*inputs, "lender", "short", "token"]
    assert set(list_refs(config, "model")) == set(config.references())
    assert list_refs(config, "text") == ["text.txt"]


@pytest.mark.parametrize("keyword", ["base", "union"])
def test_a_named_merge_replaces_only_references(keyword):
    parameters = {"weight": [{"filter": keyword, "value": 1}], "model": keyword}
    config = MergeConfig(
        merge_method="linear", models=[f"{keyword}+adapter"], tokenizer_source=keyword, parameters=parameters
    )
    resolved = with_folders(config, {keyword: "/folder"})
    assert resolved.references() == ["/folder+adapter"]
    assert (resolved.tokenizer_source, resolved.parameters) == (keyword, parameters)
    assert resolved.model_fields_set == config.model_fields_set
