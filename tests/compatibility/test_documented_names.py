"""Every command, flag, config key, JSON key and Python name in the release's manual works.

The JSON keys of `train`, `eval`, `run`, `status` and `stop` are compared in the tests that run those commands.
"""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pydantic
import pytest

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.expand import ExpandConfig, expand
from graft.commands.heal import HealConfig, heal
from graft.commands.merge import MergeConfig, merge
from graft.commands.plan import plan
from graft.commands.train import TrainConfig
from graft.core.errors import InputError, JobError
from tests.compatibility.support import TRAIN, assert_keeps_keys, current, current_json, weighted, write_inputs
from tests.support.command import GRAFT, graft
from tests.support.outside import ROOT
from tests.support.tiny import load_tensors, read_json, write_yaml

COMMANDS = {
    "init list": "init",
    "init": "init quickstart",
    "expand": "expand base expanded --corpus text/ko.train.jsonl --add 60 --init mean --valid text/ko.valid.jsonl",
    "train dry run": "train train.yaml trained --dry-run",
    "plan": "plan train.yaml --on v5e-4",
    "plan recipe": "plan recipe.yaml --on v5e-4",
    "merge dry run": "merge merge.yaml merged --dry-run",
    "merge": "merge merge.yaml merged",
    "export": "export base exported --format hf",
    "inspect": "inspect base first damaged",
    "reshard": "reshard base resharded --max-shard-size 60kB",
    "heal": "heal damaged healed --reference base",
}
LINEAR = {"merge_method": "linear", "models": weighted("first", "second")}


def write_project(folder):
    write_inputs(folder)
    write_yaml(folder / "train.yaml", TRAIN | {"model": "base", "steps": 4})
    write_yaml(folder / "recipe.yaml", {"stages": {"trained": {"train": TRAIN | {"model": "base", "steps": 4}}}})
    write_yaml(folder / "merge.yaml", LINEAR | {"models": weighted("first", "damaged"), "on_bad_donor": "skip"})
    return folder


@pytest.fixture(scope="module")
def old_results(release, tmp_path_factory):
    return release.run(write_project(tmp_path_factory.mktemp("names")), COMMANDS, codes=[0, 1])


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    return tmp_path


def code_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]


def section(page, title):
    return page.split(f"## {title}\n")[1].split("\n## ")[0]


def test_every_command_has_its_options(release):
    commands = json.loads(release.script("list_options.py").stdout)
    assert "--dry-run" in commands["merge"]
    assert "--name" in commands["cluster down"]
    for command, options in commands.items():
        text = graft(*command.split(), "--help", env=os.environ | {"COLUMNS": "200"}).stdout
        plain_text = re.sub(r"\x1b\[[\d;]*m", "", text)
        assert set(options) <= set(re.findall(r"--?\w[\w-]*", plain_text)), command


def test_the_flags_of_mergekit_work(release, project):
    flags = [
        "--out-shard-size 60K --random-seed 1 --num-threads 1 --no-copy-tokenizer --no-write-model-card",
        "--allow-crimes --unsafe-truncate-embeddings --tensor-union --tensor-intersection",
        "--cuda --lazy-unpickle --trust-remote-code --out-path out",
    ]
    words = shlex.split(" ".join(flags))
    assert set(re.findall(r"`(-[\w-]+)`", section(release.manual("mergekit.md"), "Flags"))) <= {*words, "-j"}
    graft("merge", "merge.yaml", "out", "-j", "1", "--dry-run")
    graft("merge", "merge.yaml", *words)
    names = {file.name for file in (project / "out").iterdir()}
    assert "model.safetensors.index.json" in names
    assert not names & {"tokenizer.json", "README.md"}


def schema_facts(schema, node, path="", refs=()):
    """Each key of a JSON Schema, each value that it lists, and each plain default."""
    if not isinstance(node, dict):
        return
    if (ref := node.get("$ref")) and ref not in refs:
        yield from schema_facts(schema, schema["$defs"][ref.rpartition("/")[2]], path, (*refs, ref))
    if "if" in node:  # a cluster file's keys depend on its back end
        yield from schema_facts(schema, node["then"], node["if"]["properties"]["backend"]["const"], refs)
    for key, child in node.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from schema_facts(schema, child, f"{path}.{key}", refs)
    for child in (node.get("items"), node.get("additionalProperties")):
        yield from schema_facts(schema, child, f"{path}.*", refs)
    for choice in (*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", [])):
        yield from schema_facts(schema, choice, path, refs)
    for value in node.get("enum", [node["const"]] if "const" in node else []):
        yield f"{path} may be {value}"
    default = node.get("default")
    if isinstance(default, str | int | float):
        yield f"{path} is {default if isinstance(default, str) else float(default)} by default"


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        ("train", ".optimizer.name may be muon"),
        ("merge", ".on_bad_donor is stop by default"),
        ("recipe", ".stages.*.expand.init_tokens"),
        ("cluster", "slurm.retries.crashes"),
    ],
)
def test_every_config_key_keeps_its_values_and_its_default(release, kind, example):
    schemas = [read_json(root / "configs" / "schemas" / f"{kind}.json") for root in (release.root, ROOT)]
    old, new = (set(schema_facts(schema, schema)) for schema in schemas)
    assert example in old
    assert old - new == set()


def test_every_merge_method_takes_its_parameters(release, project):
    """One file of several merges holds each method of the manual's table, with each of its parameters."""
    inputs = {"passthrough": ["first"], "slerp": ["first"], "nearswap": ["first"], "arcee_fusion": ["first"]}
    rows = [line.split("|")[1:5] for line in section(release.manual("mergekit.md"), "Methods").splitlines()]
    rows = [row for row in rows if row and "`merge_method`" not in row[0] and "`" in row[0]]

    def parameters(cell, above):
        found = re.findall(r"(?<!for )`(\w+)`(?: ([\w.-]+))?", cell)
        values = {name: json.loads(default or "0.5") for name, default in found}
        if "density" in values:
            values["density"] = 0.5  # DELLA needs room on both sides of it
        return above | values if "the same" in cell else values

    merges, per_model, shared = [], {}, {}
    for methods, base, per_model_cell, shared_cell in rows:
        per_model, shared = parameters(per_model_cell, per_model), parameters(shared_cell, shared)
        for method in re.findall(r"`(\w+)`", methods):
            models = [{"model": model, "parameters": per_model} for model in inputs.get(method, ["first", "second"])]
            settings = {"name": method, "merge_method": method, "models": models, "parameters": shared}
            merges.append(settings | {"base_model": "base"} if base.strip() else settings)
    assert len(merges) == 20

    write_yaml(project / "all.yaml", *merges)
    done = current(project, "merge all.yaml out --dry-run --json")
    assert json.loads(done.stdout)["merges"].keys() == {settings["name"] for settings in merges}
    assert "warning" not in done.stderr  # an unknown parameter gets only a warning


@pytest.mark.parametrize("name", COMMANDS)
def test_json_output_keeps_its_keys(old_results, project, name):
    assert old_results[name]
    assert_keeps_keys(current_json(project, COMMANDS[name], code=1 if name == "inspect" else 0), old_results[name])


def test_doctor_keeps_its_json_keys():
    done = subprocess.run([*GRAFT, "doctor", "--json"], capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert result["hosts"]
    assert done.returncode == (1 if result["findings"] else 0)
    assert all(finding.keys() >= {"host", "cause", "mend"} for finding in result["findings"])


def test_every_function_of_the_python_api_is_there_with_its_config(release):
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)\((\w+)\(.*\| (.*) \|$", release.manual("python.md"), re.MULTILINE)
    assert len(rows) == 9
    for module_name, function, config, keys in rows:
        module = importlib.import_module(f"graft.commands.{module_name}")
        assert callable(getattr(module, function))
        config_class = TrainConfig if module_name == "plan" else getattr(module, config)
        assert set(re.findall(r"`(\w+)`", keys)) <= config_class.model_fields.keys()


def test_the_python_api_returns_what_json_prints(old_results, project):
    texts = {"corpus": "text/ko.train.jsonl", "valid": "text/ko.valid.jsonl"}
    expanded = expand(ExpandConfig(model="base", add=60, init="mean", **texts), "expanded")
    assert_keeps_keys(expanded, old_results["expand"])
    assert_keeps_keys(plan(TrainConfig(model="base", steps=4, **TRAIN), "v5e-4"), old_results["plan"])
    assert_keeps_keys(heal(HealConfig(model="damaged", reference="base"), "healed"), old_results["heal"])
    (scores,) = evaluate(EvalConfig(models=["base"], text={"en": "text/en.valid.jsonl"}))["models"]
    assert scores["text"]["en"].keys() >= {"bits_per_byte", "tokens_per_kilobyte", "perplexity"}


def test_the_python_example_runs(release, tmp_path):
    write_inputs(tmp_path / "models")
    subprocess.run([sys.executable, "-c", code_block(release.manual("python.md"), "python")], cwd=tmp_path, check=True)
    assert (tmp_path / "mean.gguf").read_bytes().startswith(b"GGUF")


def test_errors_have_a_cause_and_a_mend(project, monkeypatch):
    with pytest.raises(InputError) as bad_input:
        merge(MergeConfig(merge_method="linear", models=weighted("first", "./absent")), "out")
    assert "absent" in bad_input.value.cause
    assert bad_input.value.mend

    with pytest.raises(pydantic.ValidationError):
        TrainConfig(model="base", steps=4, no_such_key=1, **TRAIN)

    full_disk = shutil.disk_usage(project)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full_disk)
    with pytest.raises(JobError) as failure:
        merge(MergeConfig(**LINEAR), "out")
    assert failure.value.cause
    assert failure.value.mend


def test_a_merge_method_from_another_package_works(release, project):
    manual = section(release.manual("merging.md"), "Adding a method")
    (project / "my_package.py").write_text(code_block(manual, "python"), encoding="utf-8")
    ((group, methods),) = tomllib.loads(code_block(manual, "toml"))["project"]["entry-points"].items()
    ((method, target),) = methods.items()
    (installed := project / "my_package-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: my_package\nVersion: 1.0\n", encoding="utf-8")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{method} = {target}\n", encoding="utf-8")
    models = [{"model": "first", "parameters": {"weight": 0.25}}, {"model": "second"}]
    write_yaml(project / "energy.yaml", {"merge_method": method, "models": models})

    current(project, "merge energy.yaml out")  # `python -m` finds the package in the working directory

    first, second, merged = (load_tensors(project / name) for name in ("first", "second", "out"))
    for name in first:
        a, b = (x / np.sqrt(np.mean(np.square(x))) for x in (first[name], second[name]))
        np.testing.assert_allclose(merged[name], 0.25 * a + b, atol=1e-5)
