"""Jobs that the release left running, under its own controller and driver."""

import base64
import json
import re
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest

from tests.compatibility.release import Snapshot
from tests.compatibility.support import (
    TRAIN,
    assert_keeps_keys,
    assert_keeps_values,
    assert_same_training,
    current,
    current_json,
    read_metrics,
    shard_bytes,
    weighted,
    write_inputs,
)
from tests.support.tiny import read_json, write_yaml

TIMEOUT_SECONDS = 300


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    """Two configs, and their uninterrupted results."""
    folder = write_inputs(tmp_path_factory.mktemp("detached"))
    write_yaml(folder / "train.yaml", TRAIN | {"model": "base", "steps": 8})
    write_yaml(folder / "merge.yaml", {"merge_method": "linear", "models": weighted("first", "second")})
    release.run(folder, {"train": "train train.yaml trained", "merge": "merge merge.yaml merged"})
    return folder


@pytest.fixture
def detach(release, old):
    """Starts a job of the release, and returns once its driver waits at a given write."""
    processes = []

    def start(command, snapshot):
        release.run(old, {"start": f"{command} --detach"}, [snapshot])
        records = snapshot.folder / ".graft"
        processes.append(psutil.Process(read_json(records / "controller.json")["pid"]))
        wait_until(lambda: snapshot.copy.exists() or has_ended(processes[0]))
        assert snapshot.copy.exists(), read_json(records / "controller.json")
        processes.append(psutil.Process(read_json(records / "driver.json")["pid"]))
        release.assert_ran("graft.launch.control.daemon", "graft.launch.control.driver")
        return SimpleNamespace(controller=processes[0], driver=processes[1], kill=kill)

    def kill():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(map(has_ended, processes)))

    yield start
    kill()


def test_a_running_job_is_watched_stopped_and_finished(release, old, detach):
    out, command = old / "running", "train train.yaml running"
    job = detach(command, Snapshot(out, "checkpoints/4/unfinished", pause=True))
    wait_until(lambda: read_json(out / ".graft" / "driver.json").get("step") == 4)

    status, old_status = current_json(old, "status running"), release.run(old, {"": "status running"})[""]
    assert_keeps_keys(status, old_status)
    assert_keeps_values(status, {key: old_status[key] for key in ("loss", "restarts", "controller", "driver")})
    assert_keeps_values(status, {"state": "running", "step": 4, "steps": 8, "driver": {"pid": job.driver.pid}})
    assert "Compiling steps 1 to 8" in current(old, "logs running").stdout
    current(old, f"{command} --detach --set seed=4", code=2)

    assert_keeps_values(current_json(old, "stop running"), {"state": "stopped", "step": 5})
    wait_until(lambda: has_ended(job.controller) and has_ended(job.driver))
    saved_lines = read_metrics(out)

    current(old, f"{command} --detach")
    assert "Compiling steps 1 to 8" in current(old, "logs running --follow").stdout
    assert_keeps_values(current_json(old, "status running"), {"state": "finished", "step": 8, "restarts": 1})
    assert read_metrics(out)[:5] == saved_lines
    assert_same_training(out, old / "trained")


def test_a_driver_whose_controller_has_died_is_stopped_by_a_new_one(old, detach):
    out = old / "orphan"
    job = detach("train train.yaml orphan", Snapshot(out, "checkpoints/4/unfinished", pause=True))
    job.controller.kill()
    wait_until(lambda: has_ended(job.controller))

    assert_keeps_values(current_json(old, "stop orphan"), {"state": "stopped", "step": 5})
    wait_until(lambda: has_ended(job.driver))
    assert read_json(out / ".graft" / "controller.json")["format"] == 1


def test_an_abandoned_training_run_is_adopted_and_finished(old, detach):
    out, command = old / "abandoned-run", "train train.yaml abandoned-run"
    detach(command, Snapshot(out, "checkpoints/4/unfinished", pause=True)).kill()
    saved_lines = read_metrics(out)[:2]
    assert current_json(old, "status abandoned-run")["state"] == "abandoned"

    assert current_json(old, f"{command} --detach")["steps"] == 8

    assert current_json(old, "status abandoned-run")["state"] == "finished"
    assert read_metrics(out)[:2] == saved_lines
    assert_same_training(out, old / "trained")


def test_an_abandoned_merge_is_adopted_and_finished(old, detach):
    out, command = old / "abandoned-merge", "merge merge.yaml abandoned-merge"
    detach(command, Snapshot(out, ".graft/merge.json", count=6, pause=True)).kill()
    current(old, f"{command} --detach --set dtype=float16", code=2)
    current(old, f"{command} --detach")
    assert current_json(old, "status abandoned-merge")["state"] == "finished"
    assert shard_bytes(out) == shard_bytes(old / "merged")


@pytest.fixture(scope="module")
def scripts(release, old):
    """What `--dry-run` prints for each kind of cluster. People save these scripts, and run them later."""
    files = {
        name: release.root / "configs" / "clusters" / f"{name}.yaml" for name in ("slurm", "kubernetes-gpu", "ssh")
    }
    plans = release.run(old, {name: f"merge merge.yaml queued --dry-run --cluster {files[name]}" for name in files})
    return {name: "\n".join(plan["cluster"]["requests"].values()) for name, plan in plans.items()}


def test_the_modules_that_saved_scripts_start_exist(scripts):
    modules = set(re.findall(r"\bgraft\.launch[\w.]+", "\n".join(scripts.values())))
    assert {name.removeprefix("graft.launch.") for name in modules} == {
        "control.driver",
        "clusters.slurm.task",
        "clusters.kubernetes",
        "clusters.kubernetes.evicted",
        "ssh.node",
    }
    for name in modules:
        module = find_spec(name)
        assert module, name
        assert not module.submodule_search_locations or find_spec(f"{name}.__main__"), name


def test_the_driver_runs_the_job_in_a_saved_script(old, scripts):
    module, word = re.search(r"-m (graft\.launch\.control\.driver) (\S+)", scripts["slurm"]).groups()
    job = json.loads(zlib.decompress(base64.urlsafe_b64decode(word))) | {"part": "all"}  # here, and not on a cluster
    word = base64.urlsafe_b64encode(zlib.compress(json.dumps(job).encode())).decode()
    done = subprocess.run([sys.executable, "-P", "-m", module, word], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert shard_bytes(old / "queued") == shard_bytes(old / "merged")
