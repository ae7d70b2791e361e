"""Training runs of the release: their checkpoints, token caches and exported optimizer state."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from graft.commands.export import ExportConfig, export
from graft.commands.inspect import InspectConfig, inspect
from graft.commands.reshard import ReshardConfig, reshard
from graft.commands.train import TrainConfig, train
from tests.compatibility.release import Snapshot, keep_finished, restore
from tests.compatibility.support import (
    TRAIN,
    assert_keeps_keys,
    assert_keeps_values,
    assert_same_training,
    current,
    current_json,
    file_versions,
    read_metrics,
    write_inputs,
)
from tests.support.files import load_raw
from tests.support.tiny import load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_yaml

RUNS = {
    "adamw": TRAIN
    | {"model": "expanded", "stages": [{"train": "new_rows", "steps": 4}, {"train": "everything", "steps": 4}]},
    "muon": TRAIN | {"model": "gemma", "steps": 4, "optimizer": TRAIN["optimizer"] | {"name": "muon"}},
    "adafactor": TRAIN | {"model": "mistral", "steps": 4, "optimizer": TRAIN["optimizer"] | {"name": "adafactor"}},
}
# A run, and its newest checkpoint. AdamW's are within the first stage, between the stages, and within the second.
STOPS = [("adamw", 2), ("adamw", 4), ("adamw", 6), ("muon", 2), ("adafactor", 2)]
EVAL = "eval adamw/checkpoints/6 --text text/ko.valid.jsonl --prompt Hello --set max_new_tokens=2"


def write_gemma(folder):
    """Its layers are sliding, full and sliding, and its head is tied."""
    changes = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "tie_word_embeddings": True}
    changes |= {"num_hidden_layers": 3, "sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 16}
    tensors, random = tiny_tensors(tiny_config(**changes)), np.random.default_rng(1)
    norms = {"pre_feedforward_layernorm": 32, "post_feedforward_layernorm": 32}
    norms |= {"self_attn.q_norm": 16, "self_attn.k_norm": 16}
    for layer in range(3):
        for name, size in norms.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = random.normal(0, 0.1, size).astype(np.float32)
    tiny_model(folder, tensors=tensors, **changes)


def write_mistral(folder):
    """Wide enough for Adafactor to factor its state.

    It has one layer, since the release clips Adafactor's update over all layers at once, and not for each matrix.
    """
    family = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 5}
    tiny_model(folder, num_hidden_layers=1, hidden_size=128, intermediate_size=160, **family)


@pytest.fixture(scope="module")
def released_runs(release, tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("training"))
    write_gemma(folder / "gemma")
    write_mistral(folder / "mistral")
    commands = {"expand": "expand base expanded --corpus text/ko.train.jsonl --add 60 --init mean"}
    for name, settings in RUNS.items():
        write_yaml(folder / f"{name}.yaml", settings)
        checkpoint = f"{name}/checkpoints/2"
        commands[name] = f"train {name}.yaml {name}"
        commands[f"export {name}"] = f"export {checkpoint} {name}-export --format hf --optimizer"
        commands[f"inspect {name}"] = f"inspect {checkpoint}"
    commands["eval"] = EVAL
    commands["reshard"] = "reshard muon/checkpoints/2 resharded/checkpoints/2 --shards 2"
    stopped = {(name, step): Snapshot(folder / name, f"checkpoints/{step + 2}/unfinished") for name, step in STOPS}
    results = release.run(folder, commands, stopped.values())
    finished = {name: keep_finished(folder / name) for name in RUNS}
    return SimpleNamespace(folder=folder, results=results, stopped=stopped, finished=finished)


@pytest.fixture
def old(released_runs, monkeypatch):
    """The release's runs, all finished, in the working directory."""
    for name, copy in released_runs.finished.items():
        restore(copy, released_runs.folder / name)
    monkeypatch.chdir(released_runs.folder)
    return released_runs


@pytest.mark.parametrize(("name", "step"), STOPS)
def test_a_stopped_run_ends_as_an_uninterrupted_one(old, name, step):
    run = old.stopped[name, step].restore()
    assert not (run / "model").exists()
    tokens, saved_lines = file_versions(run / "tokens" / "v1"), read_metrics(run)[:step]

    result = train(TrainConfig(**RUNS[name]), name)

    assert_same_training(run, old.finished[name])
    assert_keeps_values(result, old.results[name])
    assert read_metrics(run)[:step] == saved_lines  # they hold timings, so these steps were not taken again
    assert file_versions(run / "tokens" / "v1") == tokens


def test_a_stopped_run_refuses_other_settings(old):
    run = old.stopped["adamw", 2].restore()
    before = file_versions(run)
    refusal = current(old.folder, "train adamw.yaml adamw --set optimizer.learning_rate=0.02", code=2).stderr
    assert "learning_rate" in refusal
    assert file_versions(run) == before


def test_a_finished_run_is_left_as_it_is(old):
    before = file_versions(old.folder / "adamw")
    assert_keeps_values(current_json(old.folder, "train adamw.yaml adamw"), old.results["adamw"])
    assert file_versions(old.folder / "adamw") == before
    assert "seed" in current(old.folder, "train adamw.yaml adamw --set seed=4", code=2).stderr


def test_a_finished_run_takes_more_steps(old):
    saved_lines = read_metrics(old.folder / "muon")
    assert train(TrainConfig(**RUNS["muon"] | {"steps": 6}), "muon")["steps"] == 6
    lines = read_metrics(old.folder / "muon")
    assert lines[:4] == saved_lines
    assert [line["step"] for line in lines[4:]] == [5, 6]


def test_a_new_run_uses_the_token_cache_and_the_expansion(old, tmp_path):
    cache = old.folder / "adamw" / "tokens"
    before = {file: file.stat().st_mtime_ns for file in cache.rglob("*.tokens")}

    train(TrainConfig(**RUNS["adamw"], token_cache=str(cache)), tmp_path)

    assert len(before) == 2
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*.tokens")} == before
    assert_same_training(tmp_path, old.finished["adamw"])
    assert_keeps_keys(read_metrics(tmp_path), read_metrics(old.finished["adamw"]))

    export(ExportConfig(model=str(tmp_path / "checkpoints" / "4"), format="hf"), tmp_path / "first-stage")
    start, end = (
        load_tensors(model)["lm_head.weight"] for model in (old.folder / "expanded", tmp_path / "first-stage")
    )
    added = read_json(old.folder / "expanded" / "graft_vocabulary.json")
    assert np.flatnonzero((start != end).any(axis=1)).tolist() == [added["first_new_id"] + i for i in range(60)]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_exported_optimizer_state(old, name, tmp_path):
    train(TrainConfig(**RUNS[name] | {"model": f"{name}-export"}), tmp_path)
    assert_same_training(tmp_path, old.finished[name], first_step=3)


@pytest.mark.parametrize("resharded_by", ["release", "current"])
def test_a_run_goes_on_from_a_resharded_checkpoint(old, resharded_by, tmp_path):
    checkpoint = tmp_path / "checkpoints" / "2"
    if resharded_by == "release":
        shutil.copytree("resharded/checkpoints/2", checkpoint)
    else:
        reshard(ReshardConfig(model="muon/checkpoints/2", shards=2), checkpoint)
    train(TrainConfig(**RUNS["muon"]), tmp_path)
    assert_same_training(tmp_path, old.finished["muon"], first_step=3)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_is_inspected_and_exported(old, name, tmp_path):
    checkpoint, old_export = f"{name}/checkpoints/2", old.folder / f"{name}-export"
    assert_keeps_values(inspect(InspectConfig(models=[checkpoint])), old.results[f"inspect {name}"])

    export(ExportConfig(model=checkpoint, format="hf", optimizer=True), tmp_path)
    for new_folder, old_folder in [(tmp_path, old_export), (tmp_path / "optimizer", old_export / "optimizer")]:
        assert load_raw(old_folder)
        assert load_raw(new_folder) == load_raw(old_folder)


def test_a_checkpoint_gets_the_same_scores(old):
    assert_keeps_values(current_json(old.folder, EVAL), old.results["eval"])
