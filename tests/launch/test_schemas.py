"""The published schemas, under a validator that we did not write."""

import json
from functools import cache

import pytest
import yaml
from jsonschema import Draft7Validator

from graft.commands.init import examples
from graft.core.config import CONFIGS, validate
from graft.core.errors import InputError
from graft.core.yaml_files import override, read_yaml
from graft.launch.clusters import backend_from
from graft.launch.schemas import schema_files
from graft.pipeline.recipes.stages import STAGE_CLASSES
from tests.support.outside import ROOT


@cache
def validator(kind):
    return Draft7Validator(json.loads((CONFIGS / "schemas" / f"{kind}.json").read_bytes()))


def graft_accepts(kind, settings):
    stages = settings["stages"].values() if kind == "recipe" else [{kind: settings}]
    try:
        for command, keys in (entry for stage in stages for entry in stage.items()):
            if command == "cluster":
                backend_from(keys, "test")
            else:
                validate(STAGE_CLASSES[command].config_class, keys, "test")
    except InputError:
        return False
    return True


def test_the_published_files_are_current():
    published = {path.name: path.read_text(encoding="utf-8") for path in (CONFIGS / "schemas").iterdir()}
    is_current = published == schema_files()
    assert is_current, "Run `python -m graft.launch.schemas`."
    for text in published.values():
        Draft7Validator.check_schema(json.loads(text))


def test_every_description_reaches_a_schema():
    descriptions = read_yaml(ROOT / "graft/pipeline/schemas/descriptions.yaml")
    published = "".join(schema_files().values())
    assert [text for keys in descriptions.values() for text in keys.values() if json.dumps(text) not in published] == []


@pytest.mark.parametrize("name", examples())
def test_a_bundled_config_is_valid_until_it_has_an_unknown_key(name):
    example = examples()[name]
    for settings in (read_yaml(example.path), yaml.safe_load(example.path.read_bytes())):  # YAML 1.2 and 1.1
        validator(example.kind).validate(settings)
        assert not validator(example.kind).is_valid(settings | {"unknown": 1})


GOOD = {
    "train": ["data=a.txt", "data=[a.txt, {path: b.txt}]", "data={path: a.txt}", "skip_steps=[3, [5, 9]]"],
    "eeve": ["skip_steps=3", "evaluation.max_bytes=5GB", "evaluation.max_bytes=2e6", "restart=yes", "model=7"],
    "slerp": [
        *["memory=1.5 GiB", "models=[a, b]", "parameters=", "models.0.model={model: {path: a, revision: b}, lora: c}"],
        "tokenizer={tokens: {a: {source: b}, c: {source: {kind: zero}, force: true}}}",
        "tokenizer={tokens: null}",
    ],
    "korean-tpu": [
        *["stages.expanded.expand.add=auto", "stages.expanded.expand.corpus=[{path: a, weight: 2}, b]"],
        *["stages.scores.eval.text=a.txt", "stages.scores.eval.models=a", "stages.scores.eval.prompt=Hello"],
    ],
    "tpu": ["zones=us-east1-d", "labels={team: ko, year: 2026}", "ssh_options={Compression: true, Port: 22}"],
    "ssh": ["hosts=a", "hosts=[a, {ssh: b, address: 10.0.0.2}]", "limits.step_seconds=1e3"],
    "slurm": ["time=60", "memory=64G", "options={exclusive: false, mem: 0}"],
}
BAD = {
    "train": ["data.0.wieght=1", "optimizer.lr=1", "steps=many", "steps=0", "precision=half", "data=[]"],
    "slerp": ["memory=lots", "models.0.weight=1", "tokenizer.sorce=base", "slices=[{sources: [{model: a}]}]"],
    "korean-tpu": ["stages.mistral-korean.export.format=onnx", "stages.trained.train.stages.0.train=tail"],
    "tpu": ["partition=gpu", "backend=aws", "spot=maybe", "retries.crash=1"],
    "ssh": ["hosts=[{host: a}]"],
}


@pytest.mark.parametrize(
    ("name", "change", "accepted"),
    [(name, change, cases is GOOD) for cases in (GOOD, BAD) for name in cases for change in cases[name]],
)
def test_the_schema_and_graft_agree(name, change, accepted):
    example = examples()[name]
    settings = override(read_yaml(example.path), [change])
    assert (graft_accepts(example.kind, settings), validator(example.kind).is_valid(settings)) == (accepted, accepted)
