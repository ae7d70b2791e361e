"""The functions in docs/python.md take Paths, are documented, and leave their caller's process as it was."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model

API = {
    "expand": ("expand", "ExpandConfig"),
    "train": ("train", "TrainConfig"),
    "sweep": ("sweep", "TrainConfig"),
    "branch": ("branch", "BranchConfig"),
    "average": ("average", "AverageConfig"),
    "plan": ("plan", "TrainConfig"),
    "eval": ("evaluate", "EvalConfig"),
    "merge": ("merge", "MergeConfig"),
    "search": ("search", "SearchConfig"),
    "moe": ("moe", "MoeConfig"),
    "extract_lora": ("extract_lora", "ExtractLoraConfig"),
    "export": ("export", "ExportConfig"),
    "inspect": ("inspect", "InspectConfig"),
    "reshard": ("reshard", "ReshardConfig"),
    "heal": ("heal", "HealConfig"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    tiny_model(folder / "base")
    tiny_model(folder / "other", seed=1)
    shutil.copy(SAMPLE / "ko.valid.jsonl", folder / "ko.jsonl")
    shutil.copy(SAMPLE / "en.valid.jsonl", folder / "en.jsonl")
    (folder / "words.txt").write_text("한국어\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    # With no cache folder set for JAX, graft chooses its own, which must not outlast the call.
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    environment["XDG_CACHE_HOME"] = str(folder / "cache")
    script = Path(__file__).with_name("call_every_function.py")
    done = subprocess.run([sys.executable, script, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)  # which also shows that the functions print nothing there


def test_these_are_all_the_documented_functions():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(\w+)\((\w+Config)\(", page)) == {*API.values(), ("open_chat", "ChatConfig")}


@pytest.mark.parametrize("name", API)
def test_the_function_and_its_config_have_docstrings(name):
    module = import_module(f"graft.commands.{name}")
    function, config_class = (getattr(module, attribute) for attribute in API[name])
    assert vars(config_class)["__doc__"]
    assert "return" in function.__doc__.lower()
    assert "InputError" in function.__doc__


@pytest.mark.parametrize("name", API)
def test_every_location_may_be_a_path(name, outcomes, folder):
    assert "result" in outcomes[name], outcomes[name]["error"]
    result = outcomes[name]["result"]
    if name in ("inspect", "eval"):
        assert result["models"][0]["model"] == str(folder / "base")
    elif name == "extract_lora":
        assert Path(result["adapter"]) == folder / "out" / name
    elif name == "plan":
        assert result["fits"]
    else:
        assert Path(result["model"]).exists()
        assert Path(result["model"]).is_relative_to(folder / "out" / name)


@pytest.mark.parametrize("name", API)
def test_the_process_is_left_as_it_was(name, outcomes):
    assert outcomes[name]["changes"] == []
