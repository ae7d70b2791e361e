"""Merges keep the release's bytes, and those that it started are finished."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from graft.commands.merge import MergeConfig, merge
from tests.compatibility.release import Snapshot, keep_finished
from tests.compatibility.support import (
    assert_keeps_values,
    current,
    current_json,
    file_versions,
    shard_bytes,
    weighted,
    write_inputs,
)
from tests.support.tiny import load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_yaml

SPARSE = {"base_model": "base", "models": weighted("first", "second", density=0.5)}
MERGES = {
    "linear": {"merge_method": "linear", "models": weighted("first", "half"), "dtype": "bfloat16"},
    "ties": {"merge_method": "ties", **SPARSE},
    "dare_ties": {"merge_method": "dare_ties", **SPARSE, "seed": 7, "max_shard_size": "60kB"},
    "slerp": {
        "merge_method": "slerp",
        "base_model": "first",
        "models": [{"model": "first"}, {"model": "second"}],
        "parameters": {"t": [{"filter": "self_attn", "value": [0.1, 0.9]}, {"value": 0.4}]},
    },
    "karcher": {"merge_method": "karcher", "models": [{"model": name} for name in ("base", "first", "second")]},
    "union": {"merge_method": "linear", "models": weighted("first", "expanded"), "tokenizer": {"source": "union"}},
}
STOPPED = {
    "merge_method": "dare_ties",
    "base_model": "base",
    "models": weighted("first", "second", "damaged", density=0.5),
    "on_bad_donor": "skip",
}


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("merging"))
    tiny_model(folder / "half", seed=4, dtype=ml_dtypes.bfloat16)
    # With this folder, a job copies its inputs as it does for a cluster, and works on the copies.
    (folder / "uploaded" / ".graft" / "inputs").mkdir(parents=True)
    commands = {"expand": "expand second expanded --corpus text/ko.train.jsonl --add 60 --init mean"}
    for name, settings in (MERGES | {"stopped": STOPPED, "uploaded": STOPPED}).items():
        write_yaml(folder / f"{name}.yaml", settings)
        commands[name] = f"merge {name}.yaml {name}"
    stopped = {name: Snapshot(folder / name, ".graft/merge.json", count=6) for name in ("stopped", "uploaded")}
    results = release.run(folder, commands, stopped.values())
    finished = {name: keep_finished(folder / name) for name in stopped}
    return SimpleNamespace(folder=folder, results=results, stopped=stopped, finished=finished)


@pytest.mark.parametrize("name", MERGES)
def test_a_merge_has_the_same_bytes(old, name, tmp_path, monkeypatch):
    monkeypatch.chdir(old.folder)
    merge(MergeConfig(**MERGES[name]), tmp_path)
    assert shard_bytes(tmp_path) == shard_bytes(old.folder / name)
    assert read_json(tmp_path / "tokenizer.json") == read_json(old.folder / name / "tokenizer.json")


def test_a_stopped_merge_keeps_its_finished_tensors_and_ends_with_the_same_bytes(old):
    out = old.stopped["stopped"].restore()
    journal, tensors = read_json(out / ".graft" / "merge.json"), load_tensors(old.finished["stopped"])
    assert 2 < len(journal["done"]) < len(tensors)
    assert journal["skipped"]
    # A finished tensor is overwritten with zeros, which stay only if it is not merged again.
    done, partial = tensors[journal["done"][0]].tobytes(), out / "model.safetensors.partial"
    assert done in partial.read_bytes()
    partial.write_bytes(partial.read_bytes().replace(done, bytes(len(done))))

    result = current_json(old.folder, "merge stopped.yaml stopped")

    expected = (old.finished["stopped"] / "model.safetensors").read_bytes().replace(done, bytes(len(done)))
    assert shard_bytes(out) == {"model.safetensors": expected}
    assert_keeps_values(result["distances"], old.results["stopped"]["distances"])
    assert [(each["model"], each["tensor"]) for each in result["skipped"]] == [("damaged", "lm_head.weight")]


def test_a_stopped_merge_refuses_other_settings(old):
    out = old.stopped["stopped"].restore()
    before = file_versions(out)
    assert "seed" in current(old.folder, "merge stopped.yaml stopped --set seed=1", code=2).stderr
    assert file_versions(out) == before


def test_a_merge_that_began_on_a_cluster_goes_on_with_its_copied_inputs(old):
    out = old.stopped["uploaded"].restore()
    inputs = out / ".graft" / "inputs"
    copies = {file: file.stat().st_mtime_ns for file in inputs.rglob("*.safetensors")}
    assert len(copies) == 4
    current(old.folder, "merge uploaded.yaml uploaded")
    assert shard_bytes(out) == shard_bytes(old.finished["stopped"])
    assert {file: file.stat().st_mtime_ns for file in inputs.rglob("*.safetensors")} == copies


def test_a_merge_refuses_an_input_that_has_changed_since(release, tmp_path):
    write_yaml(
        write_inputs(tmp_path) / "merge.yaml", {"merge_method": "linear", "models": weighted("first", "damaged")}
    )
    release.run(tmp_path, {"stops at the NaN": "merge merge.yaml out"}, codes=[2])
    tiny_model(tmp_path / "first", seed=9)
    refusal = current(tmp_path, "merge merge.yaml out --set on_bad_donor=skip", code=2).stderr
    assert "changed" in refusal
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_merge_from_the_hub_into_a_bucket_is_finished_with_its_pinned_commits(release, hub, gcs, tmp_path):
    tensors = tiny_tensors(tiny_config(), seed=1)
    tensors["model.norm.weight"][0] = np.nan  # a small tensor comes late
    hub.publish("org/damaged", tiny_model(tmp_path / "damaged", tensors=tensors))
    hub.publish("org/sound", tiny_model(tmp_path / "sound"))
    write_yaml(tmp_path / "merge.yaml", {"merge_method": "linear", "models": weighted("org/sound", "org/damaged")})
    out, skip = gcs / "out", "--set on_bad_donor=skip"
    commands = {"stops at the NaN": f"merge merge.yaml {out}", "whole": f"merge merge.yaml whole {skip}"}
    release.run(tmp_path, commands, codes=[0, 2])
    assert gcs.fs.find(f"{out}/.graft/parts/model.safetensors")
    hub.publish("org/sound", tiny_model(tmp_path / "newer", seed=2))

    current(tmp_path, f"merge merge.yaml {out} {skip}")

    gcs.fs.invalidate_cache()
    assert shard_bytes(out) == shard_bytes(tmp_path / "whole")
