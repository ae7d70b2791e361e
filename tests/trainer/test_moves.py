"""A run knows its inputs by content, survives a move, and loses no finished work."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from graft.commands.export import ExportConfig, export
from graft.commands.train import TrainConfig, preflight
from graft.core.errors import InputError
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.train import Trainer, train_on_host
from tests.support.tiny import SAMPLE, load_tensors, tiny_model
from tests.support.training import losses, train_here, train_settings, weight_bytes

DATA = {"data": "text.jsonl"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project with a float16 model, a corpus and a finished run, which name each other by relative paths."""
    folder = tmp_path_factory.mktemp("project")
    tiny_model(folder / "base", dtype=np.float16)
    shutil.copy(SAMPLE / "en.train.jsonl", folder / "text.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_here("base", "run", **DATA)
    return folder


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """A copy of it as the working directory, under a name that looks like a pattern."""
    folder = shutil.copytree(original, tmp_path / "[2026] copy*")
    monkeypatch.chdir(folder)
    return folder


def unfinish(run):
    for name in ("model", "checkpoints/6"):
        shutil.rmtree(run / name)


def dry_run(model, out, **changes):
    return preflight(TrainConfig(**train_settings(model, **DATA | changes)), out)


def test_a_moved_run_goes_on_without_its_starting_model(original, project):
    unfinish(project / "run")
    shutil.rmtree(project / "base")
    (project / "text.jsonl").rename(project / "renamed.jsonl")
    train_here("base", "run", data="renamed.jsonl")
    assert weight_bytes(project / "run") == weight_bytes(original / "run")
    assert (project / "run/model/tokenizer.json").read_bytes() == (original / "base/tokenizer.json").read_bytes()


def test_a_restarted_worker_goes_on_when_the_checkpoint_that_stood_in_is_pruned(tiny, tmp_path, monkeypatch):
    def preempted_once(job, host):
        train_on_host(job, host)
        assert not Path(job.config.model).exists()
        return train_on_host(job, host)

    train_here(tiny, run := tmp_path / "run")
    expected = weight_bytes(run)
    unfinish(run)
    shutil.rmtree(tiny)
    monkeypatch.setattr("graft.commands.train._train_on_host", preempted_once)
    train_here(tiny, run, checkpoint={"every_steps": 2, "keep": 1})
    assert weight_bytes(run) == expected


def test_a_copy_without_hidden_files_resumes_and_heals_its_token_cache(original, project):
    unfinish(project / "run")
    shutil.rmtree(project / "run" / ".graft")
    [part] = (project / "run" / "tokens").rglob("*.tokens")
    part.write_bytes(bytes(part.stat().st_size))
    train_here("base", "run", **DATA)
    assert losses(project / "run") == losses(original / "run")


def test_training_on_keeps_the_finished_model_its_checkpoint_and_its_dtype(original, project):
    train_here("base", "run", **DATA, steps=12, checkpoint={"every_steps": 2, "keep": 1})
    assert {folder.name for folder in (project / "run/checkpoints").iterdir()} == {"6", "12"}
    kept = project / "run/model.old-1/model.safetensors"
    assert kept.read_bytes() == (original / "run/model/model.safetensors").read_bytes()
    train_here("run/checkpoints/12", "on", **DATA, steps=13)
    assert {values.dtype for values in load_tensors(project / "on/model").values()} == {np.dtype(np.float16)}


def test_a_hand_over_knows_the_data_by_content(project):
    export(ExportConfig(model="run/checkpoints/4", format="hf", optimizer=True), "export")
    shutil.copytree("run/checkpoints/4", "moved/checkpoints/4")
    shutil.copy("text.jsonl", "same.jsonl")
    shutil.copy(SAMPLE / "ko.train.jsonl", "text.jsonl")
    for model, out in (("export", "new"), ("base", "moved")):
        assert dry_run(model, out, data="same.jsonl") is None
        with pytest.raises(InputError, match="holds other text"):
            dry_run(model, out)


@pytest.mark.parametrize("steps", [6, 8])
@pytest.mark.parametrize("changed", ["model", "text"])
def test_a_changed_input_is_refused_finished_or_not(project, changed, steps):
    if changed == "model":
        tiny_model(project / "base", seed=1, dtype=np.float16)
    else:
        shutil.copy(SAMPLE / "ko.train.jsonl", "text.jsonl")
    with pytest.raises(InputError, match="has changed since"):
        dry_run("base", "run", steps=steps)


def test_a_result_stands_while_it_is_whole_and_is_what_was_asked_for(project):
    with pytest.raises(InputError, match="Move the checkpoints from step 5 on"):
        dry_run("base", "run", skip_steps=5)
    shutil.rmtree("run/checkpoints/6")
    assert dry_run("base", "run", skip_steps=5) is None
    assert dry_run("base", "run")["model"] == str(project / "run" / "model")
    (project / "run/model/model.safetensors").unlink()
    assert dry_run("base", "run") is None


def test_nothing_is_pruned_through_a_link(project):
    before = sorted((project / "run/checkpoints").rglob("*"))
    (project / "second/checkpoints").mkdir(parents=True)
    (project / "second/checkpoints/2").symlink_to(project / "run/checkpoints/2")
    train_here("base", "second", **DATA, checkpoint={"every_steps": 2, "keep": 1})
    assert sorted((project / "run/checkpoints").rglob("*")) == before
    (project / "third").mkdir()
    (project / "third/checkpoints").symlink_to(project / "run/checkpoints")
    with pytest.raises(InputError, match="is a link"):
        dry_run("base", "third")


def test_a_starting_model_that_is_replaced_never_gives_a_blend(original, project, monkeypatch):
    save, load = CheckpointManager.save, Trainer._load_model
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "save", lambda *args: shutil.rmtree("base", ignore_errors=True) or save(*args))
        train_here("base", "gone", **DATA)
    assert (project / "gone/model/tokenizer.json").read_bytes() == (original / "base/tokenizer.json").read_bytes()

    tiny_model(project / "base")
    monkeypatch.setattr(Trainer, "_load_model", lambda self: tiny_model(project / "base", seed=1) and load(self))
    with pytest.raises(InputError, match="Host 0 has another"):
        train_here("base", "replaced", **DATA)
