"""The same command goes on after a failure, and never mixes two versions of a model."""

import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from graft.core import fingerprint
from graft.core.errors import InputError, JobError
from graft.merge import job
from graft.merge.engine import schedule
from graft.models.writing import folder
from tests.merge.support import (
    HEAD,
    MLP,
    PretendHosts,
    add_tokens,
    average,
    family,
    fine_tune,
    make_chatty,
    model_bytes,
    recipe,
    rename_token,
    run,
    spoil,
)
from tests.support.tiny import VOCABULARY, load_tensors, read_json, write_yaml

# The real command, which meets a fault at its twelfth write.
FAILING = """
import errno, itertools, os, signal
from graft.cli import main
from graft.weights.writer import Writer

def write(self, *arguments, writes=itertools.count(1), original=Writer.write):
    if next(writes) >= 12:
        {fault}
    original(self, *arguments)

Writer.write = write
main()
"""


@pytest.mark.parametrize(
    ("fault", "code"),
    [("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL), ("raise OSError(errno.ENOSPC, 'No space left')", 3)],
    ids=["kill -9", "a full disk"],
)
def test_only_unfinished_work_is_redone_and_the_bytes_are_the_same(fault, code, tmp_path):
    settings = recipe("dare_ties", *family(tmp_path)) | {"max_shard_size": "60kB"}
    out = tmp_path / "out"
    command = [
        sys.executable,
        "-c",
        FAILING.format(fault=fault),
        "merge",
        write_yaml(tmp_path / "m.yml", settings),
        out,
    ]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == code and "Traceback" not in failed.stderr
    assert code != 3 or "The disk is full" in failed.stderr
    assert not model_bytes(out)

    done = set(read_json(out / ".graft" / "merge.json")["done"])
    run(settings | {"memory": "500MB"}, out, hosts := PretendHosts(1))
    redone = {plan.output.name for task in hosts.tasks for plan in task}
    assert len(done) > 4 and redone == load_tensors(out).keys() - done
    run(settings, tmp_path / "undisturbed")
    assert model_bytes(out) == model_bytes(tmp_path / "undisturbed")


def test_a_failure_among_the_last_files_is_resumed_with_no_merging(tmp_path, monkeypatch):
    settings = average(*family(tmp_path)[1])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folder, "write_side_file", lambda *_: 1 / 0)
        run(settings, tmp_path / "out")
    run(settings, tmp_path / "out", hosts := PretendHosts(1))
    run(settings, tmp_path / "undisturbed")
    assert hosts.tasks == [] and model_bytes(tmp_path / "out") == model_bytes(tmp_path / "undisturbed")


def test_too_little_disk_is_found_before_any_work(tmp_path, monkeypatch):
    settings = average(*family(tmp_path)[1])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(JobError, match=r"needs 1\d\d.\d kB and has 1.0 kB"):
        run(settings, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def stopped(tmp_path):
    """A merge that has stopped part of the way."""
    models = [fine_tune(tmp_path / "good", 1), fine_tune(tmp_path / "bad", 2, edit=spoil(MLP, float("nan")))]
    settings = average(*models, tokenizer_source="base")
    with pytest.raises(InputError, match="NaN"):
        run(settings, tmp_path / "out")
    return settings | {"on_bad_donor": "skip"}


def test_a_model_whose_weights_changed_in_between_is_named(stopped, tmp_path):
    fine_tune(tmp_path / "good", 3)
    with pytest.raises(InputError, match=r"^\S+good has changed since .* was started"):
        run(stopped, tmp_path / "out")


def test_a_model_whose_tokens_changed_in_between_is_noticed(stopped, tmp_path):
    rename_token(tmp_path / "bad", "<|im_end|>", "<|other|>")
    with pytest.raises(InputError, match="tokenizer or config has changed"):
        run(stopped, tmp_path / "out")


def test_a_changed_recipe_is_refused_with_the_difference(stopped, tmp_path):
    with pytest.raises(InputError, match=r"parameters.weight: 1 -> 2"):
        run(stopped | {"parameters": {"weight": 2}}, tmp_path / "out")


def test_a_model_that_changes_during_the_merge_is_noticed(tmp_path, monkeypatch):
    models = family(tmp_path, 2)[1]
    monkeypatch.setattr(job, "run_plan", lambda *arguments: (schedule.run_plan(*arguments), fine_tune(models[0], 7)))
    with pytest.raises(InputError, match="have changed"):
        run(average(*models), tmp_path / "out")
    assert not model_bytes(tmp_path / "out")


def test_a_finished_merge_is_not_redone_and_outlives_its_inputs(tmp_path):
    models = family(tmp_path, 2)[1]
    result = run(average(*models), tmp_path / "out")
    shutil.rmtree(models[0])
    assert run(average(*models), tmp_path / "out", hosts=None) == result
    for change in (make_chatty, lambda model: fine_tune(model, 7)):
        change(models[1])
        with pytest.raises(InputError, match="tune2 has changed"):
            run(average(*models), tmp_path / "out")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_finished_file_that_was_cut_is_written_again(name, tmp_path):
    settings = average(*family(tmp_path, 2)[1])
    run(settings, tmp_path / "out")
    whole = model_bytes(tmp_path / "out")
    os.truncate(tmp_path / "out" / name, 1000)
    run(settings, tmp_path / "out")
    assert model_bytes(tmp_path / "out") == whole


def test_a_merge_resumes_with_an_input_under_a_new_name(stopped, tmp_path):
    moved = (tmp_path / "good").rename(tmp_path / "renamed")
    settings = stopped | {"models": [moved, tmp_path / "bad"]}
    assert HEAD not in merged_again(settings, tmp_path / "out")
    assert merged_again(settings, tmp_path / "out") == set()


def test_work_whose_files_were_deleted_is_done_again(stopped, tmp_path, said):
    run(stopped, tmp_path / "undisturbed")
    for _ in ("stopped", "finished"):
        for file in (tmp_path / "out").glob("[!.]*"):
            file.unlink()
        run(stopped, tmp_path / "out")
        assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "undisturbed")
    assert sum("starts again" in text for text in said) == 2


def merged_again(settings, out):
    """Runs the merge, and returns the names of the tensors that it computed."""
    run(settings, out, hosts := PretendHosts(1))
    return {plan.output.name for task in hosts.tasks for plan in task}


def test_a_new_date_on_an_input_loses_no_work(stopped, tmp_path):
    done = set(read_json(tmp_path / "out" / ".graft" / "merge.json")["done"])
    os.utime(tmp_path / "good" / "model.safetensors", (1, 1))
    assert done
    assert merged_again(stopped, tmp_path / "out").isdisjoint(done)
    os.utime(tmp_path / "good" / "model.safetensors", (2, 2))
    assert merged_again(stopped, tmp_path / "out") == set()


def test_a_merge_resumes_after_its_whole_project_has_moved(tmp_path, monkeypatch):
    fine_tune(tmp_path / "old" / "good", 1)
    fine_tune(tmp_path / "old" / "bad", 2, edit=spoil(MLP, float("nan")))
    monkeypatch.chdir(tmp_path / "old")
    with pytest.raises(InputError, match="NaN"):
        run(average("good", "bad"), "out")
    monkeypatch.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy))
    shutil.rmtree(tmp_path / "old")
    settings = average("good", "bad", on_bad_donor="skip")
    assert HEAD not in merged_again(settings, "out")
    run(settings, "undisturbed")
    assert model_bytes(tmp_path / "new" / "out") == model_bytes(tmp_path / "new" / "undisturbed")


def test_an_edit_that_samples_miss_is_never_mixed_with_earlier_work(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_hash_samples", lambda *_: "samples:the same")
    models = [fine_tune(tmp_path / "good", 1), fine_tune(tmp_path / "bad", 2, edit=spoil(MLP, float("nan")))]
    with pytest.raises(InputError, match="NaN"):
        run(average(*models), tmp_path / "out")
    fine_tune(tmp_path / "good", 3)
    with pytest.raises(InputError, match="good may have changed"):
        run(average(*models, on_bad_donor="skip"), tmp_path / "out")


def test_the_plan_digest_is_the_one_that_format_1_records_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tokens in {"a": ["<x>", "<y>"], "b": ["<y>", "<x>"]}.items():
        add_tokens(fine_tune(tmp_path / name, 1, vocab_size=VOCABULARY + 2), *tokens)
    tokens = {"<x>": {"source": "b", "force": True}, "<zero>": {"source": {"kind": "zero"}}}
    run(average("a", "b", tokenizer={"source": "a", "tokens": tokens}), "out")
    assert (
        read_json(tmp_path / "out" / ".graft" / "job.json")["remembered"]["plan"] == "1422a1ea7902fdf1504afa83e3489f34"
    )
