"""The commands that run as jobs: their stored form, their inputs and their parts."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from graft.commands.merge import MergeConfig
from graft.commands.train import TrainConfig
from graft.pipeline.commands import MergeCommand, RunCommand, TrainCommand, command_from_json
from graft.pipeline.recipes import Recipe, load_recipe

TRAIN = {"model": "base", "data": "ko.txt", "valid": {"ko": "valid.txt"}, "steps": 2}


def linear(*models, **settings):
    return MergeConfig(merge_method="linear", models=list(models), parameters={"weight": 1}, **settings)


@pytest.mark.parametrize(
    "command",
    [
        TrainCommand(TrainConfig(**TRAIN), profile=True),
        MergeCommand(
            (linear("a", {"model": {"model": "b", "lora": "c"}}, name="first"), linear("first", "d")), "parts"
        ),
        RunCommand(load_recipe("quickstart"), {"expanded": "id"}, "trained"),
        RunCommand(load_recipe("korean-tpu")),
    ],
    ids=lambda command: command.name,
)
def test_a_command_is_read_back_as_it_was_stored(command):
    stored = json.loads(json.dumps(command.to_json()))
    assert command_from_json(stored) == command
    assert command_from_json(stored).to_json() == stored


def test_commands_are_compared_by_the_work_that_they_ask_for():
    def run(**changes):
        return RunCommand(Recipe.from_json("test", {"trained": {"train": TRAIN | changes}}))

    assert run() == run(data=[{"path": "ko.txt"}], seed=0) == replace(run(), last_on_cluster="trained")
    assert run() != run(seed=1)


def test_only_inputs_from_outside_are_renamed():
    def renamed(command):
        return command.map_inputs(lambda model: f"models/{model}", lambda text: f"texts/{text}")

    config = renamed(TrainCommand(TrainConfig(**TRAIN))).config
    assert (config.model, config.data[0].path, config.valid) == (
        "models/base",
        "texts/ko.txt",
        {"ko": "texts/valid.txt"},
    )

    merges = renamed(
        MergeCommand((linear("a", "b", name="first"), linear("first", "first+lora", check="ko.txt")))
    ).merges
    assert [merge.inputs() for merge in merges] == [["models/a", "models/b"], ["first", "first+models/lora"]]
    assert merges[1].check == ["texts/ko.txt"]

    scores = {"models": ["base", "@trained", "@trained+lora"], "text": "ko.txt", "prompt": "base"}
    recipe = renamed(
        RunCommand(Recipe.from_json("test", {"trained": {"train": TRAIN}, "scores": {"eval": scores}}))
    ).recipe
    config = recipe.stages["scores"].config
    assert config.models == ["models/base", "@trained", "@trained+models/lora"]
    assert (config.text, config.prompt) == ({"text": "texts/ko.txt"}, ["base"])


@pytest.mark.parametrize(
    ("actions", "parts", "last_on_cluster"),
    [
        ("run run run run", ["before", "cluster", "after"], "scores"),
        ("skip resume run skip", ["before", "cluster"], None),
        ("skip skip skip run", ["after"], None),
        ("skip skip skip skip", [], None),
    ],
)
def test_a_recipe_holds_a_cluster_only_for_the_stages_that_use_it(actions, parts, last_on_cluster, tmp_path):
    command = RunCommand(load_recipe("korean-tpu"))
    plan = {name: {"action": action} for name, action in zip(command.recipe.stages, actions.split(), strict=True)}
    launched, found = command.divide(tmp_path, {"stages": plan})
    assert (found, launched.last_on_cluster) == (parts, last_on_cluster)


def test_a_merge_does_not_load_the_other_commands():
    stored = MergeCommand((linear("a", "b"),)).to_json()
    script = f"import sys, graft.pipeline.commands as c; c.command_from_json({stored!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "graft.merge.config" in modules
    assert not {"graft.trainer", "graft.export", "graft.pipeline.recipes", "transformers"} & set(modules)
