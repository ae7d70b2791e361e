"""`graft move`: the job goes on in its new folder, which never looks complete early."""

import itertools
import shutil
from functools import partial

import pytest

from graft.commands.train import TrainConfig
from graft.core.errors import InputError, JobError
from graft.core.hosts import THIS_PROCESS
from graft.core.output import Output
from graft.core.progress import Message, filtered
from graft.core.storage import list_names, locate, read_json, write_whole
from graft.launch.control import move
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.launch.control.job_state import DriverState, StateWriter
from graft.launch.control.move import move_job
from graft.launch.control.move_files import list_files
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import job_folder, status
from graft.launch.control.submit import run_here
from graft.pipeline.commands import TrainCommand
from graft.pipeline.recipes import Recipe
from graft.pipeline.run import run_recipe
from graft.trainer.metrics import read_metrics
from graft.trainer.train import Trainer
from graft.weights.writer import Writer
from tests.merge import support as merging
from tests.support.tiny import load_tensors, tiny_model
from tests.support.training import train_settings


def contents(folder):
    return {file.name: (folder / file.name).read_bytes() for file in list_files(folder)}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that reads copies of its inputs, as on a cluster, and has failed in step 7 of 8. Also its command."""
    folder = locate(tmp_path_factory.mktemp("stopped"))
    job = partial(Job, TrainCommand(TrainConfig(**train_settings(tiny_model(folder / "base"), steps=8))))
    Inputs(job(str(folder / "run"))).upload()
    check = Trainer._check_health

    def fail_in_step_7(trainer):
        if trainer.run.step == 7:
            trainer.checkpoints.wait()
            raise JobError("A fault.", "Resume.")
        check(trainer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="A fault"):
        patch.setattr(Trainer, "_check_health", fail_in_step_7)
        run_here(job(str(folder / "run")))
    return folder / "run", job


def test_a_run_goes_on_in_another_region_with_its_history(stopped, gcs, gcs_server, tmp_path):
    (run, job), far = stopped, locate(f"{str(gcs).rstrip('/')}-far/run")
    gcs_server.buckets[far.drive], gcs_server.layouts[far.drive] = (
        {},
        {"location": "US-EAST1", "locationType": "region"},
    )
    earlier = contents(run)
    assert move_job(run, gcs / "run")["bytes_across_regions"] == 0
    assert contents(run) == earlier and list_names(run / "checkpoints") == {"2", "4", "6"}
    assert list_names(gcs / "run" / "checkpoints") == {"4", "6"}  # no loss has yet shown that step 6 is healthy

    planned, said = move_job(gcs / "run", far, dry_run=True), []
    assert not gcs_server.buckets[far.drive]
    with filtered(lambda event: isinstance(event, Message) and said.append((event.text, list_names(far)))):
        assert move_job(gcs / "run", far)["bytes"] == planned["bytes"]
    assert "will cross regions" in said[0][0] and not said[0][1]
    assert planned["bytes_across_regions"] == planned["bytes"] > 0
    assert status(far)["time"] == status(run)["time"]

    calm = locate(shutil.copytree(run, tmp_path / "calm"))
    run_here(job(str(calm)))
    gcs_server.requests.clear()
    run_here(job(str(far)))
    assert not [request.path for request in gcs_server.requests if f"/{gcs.drive}/" in request.path]
    assert contents(far / "model") == contents(calm / "model")
    assert [line["loss"] for line in read_metrics(far)] == [line["loss"] for line in read_metrics(calm)]
    assert (status(far)["restarts"], move_job(gcs / "run", far)["bytes"]) == (1, 0)

    move_job(far, tmp_path / "home")
    names = {".graft", "checkpoints", "metrics.jsonl", "model", "report.html", "tensorboard"}
    assert list_names(locate(tmp_path / "home")) == names
    assert run_here(job(str(tmp_path / "home")))["model"] == str(tmp_path / "home" / "model")
    assert status(locate(tmp_path / "home"))["state"] == "finished"


@pytest.mark.parametrize("cut_at", ["metrics.jsonl", "checkpoints/6/manifest.json", ".graft/job.json"])
def test_a_move_that_is_cut_is_refused_as_a_job_and_resumes(stopped, tmp_path, monkeypatch, cut_at):
    run, job = locate(shutil.copytree(stopped[0], tmp_path / "run")), stopped[1]
    new, copy_file = locate(tmp_path / "new"), move.copy_file

    def cut(copy, **folders):
        if copy.name == cut_at:
            raise ConnectionError
        copy_file(copy, **folders)

    write_whole(run / "tokens" / "gone-later", b"")
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(move, "copy_file", cut)
        move_job(run, new)
    for use in (job_folder, lambda out: run_here(job(str(out)))):
        with pytest.raises(InputError, match="is not finished"):
            use(new)

    (run / "tokens" / "gone-later").unlink()
    write_whole(run / "tokens" / "CACHEDIR.TAG", b"changed meanwhile")
    assert move_job(run, new)["bytes"] < move_job(run, tmp_path / "whole")["bytes"]
    assert contents(new) == contents(locate(tmp_path / "whole"))


def test_a_move_overwrites_nothing_and_takes_no_running_job(tmp_path, s3):
    old, new = locate(tmp_path / "old"), locate(tmp_path / "new")
    with Output(old, "train").claim():
        (writer := StateWriter(old, DriverState(out=str(old)))).flush()
        with pytest.raises(InputError, match="has not stopped"):
            move_job(old, new)
    (old / ".graft" / writer.state.file_name).unlink()
    write_whole(locate(tmp_path / "used" / "notes.txt"), b"mine")
    old.chmod(0o700)
    move_job(old, new)
    assert new.stat().st_mode == old.stat().st_mode
    write_whole(old / "metrics.jsonl", b"")
    refusals = {
        tmp_path / "used": "did not write",
        old / "inner": "lies in the other",
        new: "has changed since",
        s3 / "run": "cannot go on",
    }
    for target, words in refusals.items():
        with pytest.raises(InputError, match=words):
            move_job(old, target)
    with pytest.raises(InputError, match="already holds a job"):
        move_job(new, old)


def test_a_merge_keeps_its_finished_tensors_between_a_disk_and_buckets(tmp_path, gcs, s3, monkeypatch):
    settings = merging.average(*merging.family(tmp_path, 2)[1], max_shard_size="60kB")
    places, write = [locate(tmp_path / "first"), gcs / "out", s3 / "out", locate(tmp_path / "last")], Writer.write
    merging.run(settings, tmp_path / "calm")
    done = []
    for old, new in itertools.pairwise(places):

        def write_a_few(*arguments, writes=itertools.count()):  # noqa: B008
            if next(writes) >= 5:
                raise JobError("A fault.", "Resume.")
            write(*arguments)

        with monkeypatch.context() as patch, pytest.raises(JobError, match="A fault"):
            patch.setattr(Writer, "write", write_a_few)
            merging.run(settings, str(old), merging.PretendHosts(1))
        done.append(len(read_json(old / ".graft" / "merge.json")["done"]))
        move_job(old, new)
        assert not any(name.endswith(".safetensors") for name in list_names(new))
    merging.run(settings, tmp_path / "last", hosts := merging.PretendHosts(1))
    redone = {plan.output.name for task in hosts.tasks for plan in task}
    assert 0 < done[0] < done[1] < done[2] == len(load_tensors(tmp_path / "calm")) - len(redone)
    assert merging.model_bytes(tmp_path / "last") == merging.model_bytes(tmp_path / "calm")


def test_a_recipe_goes_on_with_its_finished_stages_and_reports_its_time(tiny, tmp_path, gcs):
    stages = {
        "grown": {"expand": {"model": str(tiny), "special": ["<|x|>"], "init": "mean"}},
        "merged": {"merge": {"merge_method": "linear", "models": ["@grown"], "parameters": {"weight": 1}}},
    }
    recipe, old, new = Recipe.from_json("test", stages), locate(tmp_path / "run"), gcs / "run"
    StatusReporter(old).run(lambda: run_recipe(recipe, old, THIS_PROCESS, last="grown"))
    shutil.copytree(old / "grown", old / "grown.old-1")
    assert move_job(old, new)["bytes_left_behind"] > 0 and list_names(new) == {".graft", "grown"}
    result = StatusReporter(new).run(lambda: run_recipe(recipe, new, THIS_PROCESS))
    assert [stage["skipped"] for stage in result["stages"].values()] == [True, False]
    assert "<th>data wait</th>" in (new / "report.html").read_text(encoding="utf-8")
