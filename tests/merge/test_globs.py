"""One entry of `models` that stands for many."""

import pytest

from graft.core.errors import InputError
from graft.merge.config_files import read_merges, with_globs_expanded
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
    assert load_recipe(str(recipe), ["one.merge.models.0.model=models/*"]).stages["one"].settings["models"] == expected
    with pytest.raises(InputError, match=r"matches absent/\*"):
        read_merges(file)
