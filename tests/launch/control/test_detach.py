"""Jobs that outlive their command, with real controllers and drivers, as a user runs them."""

import json
import os
import signal
import subprocess
from contextlib import chdir, suppress

import psutil
import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.core.errors import InputError
from graft.core.storage import list_names, locate
from graft.launch.control.status import status
from tests.launch.processes import gone, until
from tests.support.command import GRAFT
from tests.support.tiny import SAMPLE, tiny_model, write_json


def graft(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


def wait_for(out, condition):
    return until(lambda: condition(job := status(out)) and job, pause=0.2)


@pytest.fixture
def endless(tmp_path, tiny, monkeypatch):
    """The command of a training run that only `graft stop` ends, and its folder."""
    config = {"model": str(tiny), "data": str(SAMPLE / "ko.train.jsonl"), "sequence_length": 32, "batch_size": 2}
    write_json(tmp_path / "train.yaml", config | {"steps": 10**7, "checkpoint": {"keep": 1}})
    out = locate(tmp_path / "it's $(out)")
    monkeypatch.chdir(tmp_path)
    yield ["train", "train.yaml", out.name], out
    with suppress(InputError):
        graft("stop", out)


def test_a_detached_run_outlives_its_command_its_driver_and_its_controller(endless, tiny):
    command, out = endless
    assert "graft stop" in graft(*command, "--detach")
    for other in ([], ["--detach", "--set", "seed=1"]):
        with pytest.raises(InputError, match="Another graft is writing"):
            graft(*command, *other)

    first = wait_for(out, lambda job: job["driver"])
    os.kill(first["driver"]["pid"], signal.SIGKILL)
    second = wait_for(out, lambda job: job["driver"] and job["restarts"])
    os.kill(second["controller"]["pid"], signal.SIGKILL)
    assert "controller has died" in wait_for(out, lambda job: not job["controller"])["detail"]

    with subprocess.Popen([*GRAFT, *command, "--detach"], stderr=subprocess.PIPE, text=True) as attached:
        assert any("adopted the job" in line for line in attached.stderr)
        attached.send_signal(signal.SIGINT)
        assert attached.wait() == 130 and "The job goes on" in attached.stderr.read()
    third = wait_for(out, lambda job: job["eta_seconds"])
    assert third["driver"] == second["driver"] and third["restarts"] == 1 and 0 < third["loss"] < 8
    assert all(title in graft("status", out) for title in ("running", "Step:", "Loss:", "ETA:", "useful"))

    driver = psutil.Process(third["driver"]["pid"])
    os.kill(third["controller"]["pid"], signal.SIGKILL)
    with chdir(tiny):
        stopped = json.loads(graft("stop", out, "--json"))
    assert stopped["state"] == "stopped" and list_names(out / "checkpoints") == {str(stopped["step"])}
    assert 0 < stopped["useful_share"] < 1
    assert gone(driver)
    log = graft("logs", out, "--follow")
    assert log.count("The driver died") == 1 and log.count("adopted") == 2 and "stopped by `graft stop`" in log
    assert "No job is running" in graft("stop", out)

    with subprocess.Popen([*GRAFT, *command], stderr=subprocess.PIPE, text=True) as plain:
        wait_for(out, lambda job: job["state"] == "running" and not job["controller"])
        assert "has stopped" in graft("stop", out)
        said = plain.stderr.read()
        assert plain.wait() == 3 and "stopped by `graft stop`" in said and "error:" not in said + graft("logs", out)


def test_the_same_command_ends_as_the_job_does(tmp_path, gcs):
    models = [{"model": str(tiny_model(tmp_path / name)), "parameters": {"weight": 1}} for name in "ab"]
    write_json(tmp_path / "merge.yaml", {"merge_method": "linear", "models": models})
    command = "merge", tmp_path / "merge.yaml", gcs / "out", "--json"
    assert json.loads(graft(*command, "--detach"))["state"] in ("waiting", "running")
    assert json.loads(graft(*command, "--detach")) == json.loads(graft(*command))
    assert "model.safetensors" in list_names(gcs / "out") and status(gcs / "out")["state"] == "finished"
