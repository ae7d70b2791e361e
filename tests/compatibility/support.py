"""Inputs for the release's jobs, and comparisons of its results with the current ones."""

import json
import shlex
import shutil

import numpy as np

from tests.support.command import graft
from tests.support.tiny import SAMPLE, load_tensors, tiny_config, tiny_model, tiny_tensors

TRAIN = {
    "data": [{"path": "text/ko.train.jsonl", "weight": 0.75}, {"path": "text/en.train.jsonl", "weight": 0.25}],
    "sequence_length": 32,
    "batch_size": 4,
    "seed": 3,
    "precision": "float32",
    "optimizer": {"learning_rate": 0.01, "warmup_steps": 2},
    "checkpoint": {"every_steps": 2, "keep": 10},
}


def write_inputs(folder):
    """Writes `text/`, and the models `base`, `first`, `second` and `damaged`, whose head holds a NaN."""
    shutil.copytree(SAMPLE, folder / "text")
    for seed, name in enumerate(["base", "first", "second"]):
        tiny_model(folder / name, seed)
    tensors = tiny_tensors(tiny_config(), seed=3)
    tensors["lm_head.weight"][5, 5] = np.nan
    tiny_model(folder / "damaged", tensors=tensors)
    return folder


def weighted(*models, **parameters):
    return [{"model": model, "parameters": {"weight": 0.5, **parameters}} for model in models]


def current(folder, command, code=0):
    """Runs a command of the current graft in `folder`."""
    return graft(*shlex.split(command), cwd=folder, code=code)


def current_json(folder, command, code=0):
    return json.loads(current(folder, f"{command} --json", code).stdout)


def file_versions(path):
    """The time and content of a file, or of each file in a folder but graft's records."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    by_name = {file.relative_to(path): file for file in files}
    versions = {
        name: (file.stat().st_mtime_ns, file.read_bytes())
        for name, file in by_name.items()
        if ".graft" not in name.parts
    }
    assert versions, f"{path} is empty"
    return versions


def shard_bytes(folder):
    shards = {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith(".safetensors")}
    assert shards, f"{folder} has no weights"
    return shards


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]


def key_paths(value, path=""):
    """Every key of a JSON value, such as `.models[].vocabulary.rows`."""
    if isinstance(value, list):
        return set().union(*(key_paths(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        return set().union(*({f"{path}.{key}"} | key_paths(item, f"{path}.{key}") for key, item in value.items()))
    return set()


def assert_keeps_keys(new, old):
    assert key_paths(old) - key_paths(new) == set()


def assert_keeps_values(new, old):
    """Everything in `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for key in old:
            assert_keeps_values(new[key], old[key])
    elif isinstance(old, list):
        assert len(new) == len(old)
        for new_item, old_item in zip(new, old, strict=True):
            assert_keeps_values(new_item, old_item)
    elif isinstance(old, float):
        np.testing.assert_allclose(new, old, rtol=1e-4)
    else:
        assert new == old


def assert_close_weights(new_folder, old_folder):
    """The tolerance is 1% of what one step at `TRAIN`'s rate moves a weight."""
    new, old = load_tensors(new_folder), load_tensors(old_folder)
    assert old and new.keys() == old.keys()
    for name in old:
        np.testing.assert_allclose(new[name], old[name], rtol=0, atol=1e-4, err_msg=name)


def assert_same_training(run, uninterrupted, first_step=1):
    """Equal losses show that each step read the same sequences."""
    new, old = read_metrics(run), read_metrics(uninterrupted)[first_step - 1 :]
    assert [line["step"] for line in new] == [line["step"] for line in old]
    for key in ("loss", "learning_rate", "gradient_norm"):
        np.testing.assert_allclose([line[key] for line in new], [line[key] for line in old], rtol=1e-4, err_msg=key)
    assert_close_weights(run / "model", uninterrupted / "model")
