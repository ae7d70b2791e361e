"""Checkpoints: a run that is stopped, killed or damaged ends as one left alone."""

import shutil
import signal
import subprocess
import time
from concurrent.futures import Future

import numpy as np
import pytest
from gcsfs.retry import HttpError

from graft.commands.train import TrainConfig, preflight
from graft.core.errors import InputError, Interrupted, TransientError
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.orbax_arrays import checksums
from tests.support.command import GRAFT, graft
from tests.support.files import amend
from tests.support.tiny import read_json, tiny_model, write_json, write_yaml
from tests.support.training import (
    flip_a_bit,
    largest_file,
    losses,
    metrics,
    saved_run,
    train_here,
    train_settings,
    weight_bytes,
)

LONG = {"steps": 300, "checkpoint": {"every_steps": 70, "keep": 2}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def calm(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("calm")
    train_here(model, out, **LONG)
    return out


@pytest.fixture
def unfinished(calm, tmp_path):
    """The calm run as it was after its last save."""
    out = shutil.copytree(calm, tmp_path / "out")
    shutil.rmtree(out / "model")
    return out


def interrupt(config, out, sent, after_step):
    process = subprocess.Popen([*GRAFT, "train", config, out], stderr=subprocess.PIPE, text=True)
    while not (out / "checkpoints" / str(after_step) / "manifest.json").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(sent)
    return process.communicate()[1], process.returncode


def test_sigterm_and_ctrl_c_save_and_a_kill_loses_nothing(model, calm, tmp_path):
    config, out = write_yaml(tmp_path / "train.yaml", train_settings(model, **LONG)), tmp_path / "out"
    said, code = interrupt(config, out, signal.SIGTERM, 70)
    step = metrics(out)[-1]["step"]
    assert code == 3 and f"after step {step}, which is saved" in said and "Traceback" not in said

    said, code = interrupt(config, out, signal.SIGINT, (step // 70 + 1) * 70)
    step = metrics(out)[-1]["step"]
    assert code == 130 and f"after step {step}, which is saved" in said and "error" not in said

    said, code = interrupt(config, out, signal.SIGKILL, (step // 70 + 1) * 70)
    assert code == -9 and f"Resuming after step {step}," in said and not (out / "model" / "config.json").exists()

    graft("train", config, out)
    assert [line["step"] for line in metrics(out)] == list(range(1, 301))
    assert losses(out) == losses(calm) and weight_bytes(out) == weight_bytes(calm)
    assert sorted(folder.name for folder in (out / "checkpoints").iterdir()) == ["280", "300"]


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a cut file": lambda folder: largest_file(folder).write_bytes(b"short"),
    "no arrays": lambda folder: shutil.rmtree(folder / "state"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "an edited manifest": lambda f: write_json(f / "manifest.json", read_json(f / "manifest.json") | {"format": 99}),
    "a changed tokenizer": lambda folder: (folder / "tokenizer.json").write_bytes(b"{}"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(model, calm, unfinished, damage, capsys):
    DAMAGE[damage](unfinished / "checkpoints" / "300")
    train_here(model, unfinished, **LONG)
    said = capsys.readouterr().err
    assert "checkpoints/300 is damaged" in said and "Resuming after step 280" in said
    assert len(list((unfinished / "checkpoints").glob("300.damaged-*"))) == 1
    assert losses(unfinished) == losses(calm) and weight_bytes(unfinished) == weight_bytes(calm)


def test_a_save_that_was_cut_short_is_not_damage(model, calm, unfinished, capsys):
    (unfinished / "checkpoints" / "300" / "manifest.json").rename(unfinished / "checkpoints" / "300" / "unfinished")
    train_here(model, unfinished, **LONG)
    assert "damaged" not in capsys.readouterr().err and weight_bytes(unfinished) == weight_bytes(calm)


def test_a_run_with_no_good_checkpoint_never_starts_again(model, calm, unfinished):
    for folder in (unfinished / "checkpoints").iterdir():
        flip_a_bit(folder)
    for _ in range(2):  # the second time, the user has deleted them
        with pytest.raises(InputError, match=r"Every checkpoint .* is damaged or gone"):
            train_here(model, unfinished, **LONG)
        shutil.rmtree(unfinished / "checkpoints", ignore_errors=True)
    assert losses(unfinished) == losses(calm)


def test_a_network_failure_is_not_damage(model, unfinished, monkeypatch):
    def fail(*_):
        raise ValueError("UNAVAILABLE: the bucket answered 503")

    monkeypatch.setattr("graft.trainer.orbax_arrays.orbax.load", fail)
    with pytest.raises(ConnectionError, match="could not be read just now"):
        train_here(model, unfinished, **LONG)
    assert sorted(folder.name for folder in (unfinished / "checkpoints").iterdir()) == ["280", "300"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_sigterm_during_a_restore_is_not_damage(model, unfinished, monkeypatch, wrapped):
    def load(*_):
        try:
            raise Interrupted("The job was stopped by SIGTERM.", "Run it again.")
        except Interrupted:
            if wrapped:
                raise ValueError("The array was not read.") from None
            raise

    before = sorted((unfinished / "checkpoints").iterdir())
    monkeypatch.setattr("graft.trainer.orbax_arrays.orbax.load", load)
    with pytest.raises(Interrupted):
        train_here(model, unfinished, **LONG)
    assert sorted((unfinished / "checkpoints").iterdir()) == before


def test_only_safe_changes_are_accepted(model, unfinished, capsys):
    with pytest.raises(InputError, match="seed: 0 -> 1"):
        train_here(model, unfinished, **LONG, seed=1)
    with pytest.raises(InputError, match="steps: 300 -> 200"):
        train_here(model, unfinished, steps=200)
    with pytest.raises(InputError, match="checkpoint 300 has already learned from it"):
        train_here(model, unfinished, **LONG, skip_steps=[290])
    train_here(model, unfinished, steps=330, checkpoint={"every_minutes": 1e-3, "keep": 50})
    assert "the learning rate goes on from" in capsys.readouterr().err and len(metrics(unfinished)) == 330
    assert {int(folder.name) for folder in (unfinished / "checkpoints").iterdir()} > {280, 300, 330}


def test_a_save_that_was_cut_short_has_learned_nothing(model, unfinished):
    config = TrainConfig(**train_settings(model, **LONG, skip_steps=[290]))
    for name in ("manifest.json", "train_config.json"):
        (unfinished / "checkpoints" / "300" / name).unlink()
    assert preflight(config, unfinished) is None


def test_the_preflight_notices_another_starting_model(tmp_path):
    out = saved_run(tmp_path)
    amend(tmp_path / "base" / "config.json", rms_norm_eps=0.1)
    for steps in (6, 8):
        with pytest.raises(InputError, match="has changed since"):
            preflight(TrainConfig(**train_settings(tmp_path / "base", steps=steps)), out)


def test_the_starting_model_is_compared_by_meaning_and_not_by_spelling(tmp_path):
    out, config = saved_run(tmp_path), TrainConfig(**train_settings(tmp_path / "base", steps=8))
    amend(tmp_path / "base" / "config.json", transformers_version="5.0.0", hidden_act="silu", head_dim=8)
    assert preflight(config, out) is None
    amend(tmp_path / "base" / "config.json", eos_token_id=2)
    with pytest.raises(InputError, match="has changed since"):
        preflight(config, out)


def test_a_run_stored_before_a_key_existed_resumes(model, calm, unfinished):
    record = read_json(unfinished / ".graft" / "job.json")
    del record["settings"]["optimizer"]["z_loss"]
    write_json(unfinished / ".graft" / "job.json", record)
    train_here(model, unfinished, **LONG)
    assert weight_bytes(unfinished) == weight_bytes(calm)


def test_a_bucket_that_fails_a_save_is_worth_another_attempt(gcs):
    checkpoints = CheckpointManager(gcs / "checkpoints", None, None, {})
    checkpoints._saving = Future()
    checkpoints._saving.set_exception(HttpError({"code": 503, "message": "Backend Error"}))
    with pytest.raises(TransientError, match="Backend Error"):
        checkpoints.wait()


def test_the_stored_format_stays_as_documented(calm):
    manifest = read_json(calm / "checkpoints" / "300" / "manifest.json")
    assert (manifest["format"], manifest["step"]) == (3, 300)
    assert {"config.json", "tokenizer.json", "train_config.json"} <= manifest["files"].keys()
    names = {
        "weights:norm.weight",
        "optimizer:count",
        "optimizer:mu:lm_head.weight",
        "optimizer:nu:embed_tokens.weight",
    }
    assert names <= manifest["arrays"].keys() and len(manifest["arrays"]) == 3 * 12 + 1


def test_checksums_follow_their_formula_and_see_swaps():
    def mix(word):
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            word = (word ^ word >> 16) * multiplier % 2**32
        return word ^ word >> 16

    values = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
    words = values.view(np.uint32).ravel().tolist()
    sums = checksums({"plain": values, "swapped": values[::-1]})
    assert int(sums["plain"]) == sum(mix((word + i * 0x9E3779B1) % 2**32) for i, word in enumerate(words)) % 2**32
    assert sums["plain"] != sums["swapped"]
