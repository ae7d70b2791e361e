"""A job that the release left running on a pretend slice, with its own Ray, driver and controller."""

import json
import shlex
import sys

import pytest

from tests.compatibility.release import Snapshot
from tests.compatibility.support import TRAIN, read_metrics, write_inputs
from tests.launch.chaos.job import ChaosJob
from tests.launch.pretend_tpu import pretend_tpu
from tests.launch.processes import kill, until
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.tiny import write_yaml


def write_python(file, **variables):
    """Writes the hosts' `python`, which stands for the graft that is installed there."""
    assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
    file.write_text(f'#!/bin/sh\nexec env {assignments} {sys.executable} "$@"\n', encoding="utf-8")
    file.chmod(0o755)


@pytest.mark.skipif(not EXHAUSTIVE, reason="test_tpu_states.py adopts such a slice without hosts")
def test_the_job_is_found_resumed_on_the_same_slice_and_released(release, tmp_path):
    folder, python, out = write_inputs(tmp_path), tmp_path / "python", tmp_path / "out"
    data = [source | {"path": str(folder / source["path"])} for source in TRAIN["data"]]
    settings = TRAIN | {"model": str(folder / "base"), "data": data, "steps": 8, "accelerator": "cpu"}
    config = write_yaml(folder / "train.yaml", settings)
    pause = Snapshot(out, "checkpoints/4/unfinished", pause=True)
    snapshots = json.dumps([pause.as_json()])
    write_python(python, PYTHONPATH=release.root, RELEASE_IMPORT_LOG=folder / "imports", RELEASE_SNAPSHOTS=snapshots)

    with pretend_tpu(folder / "lab") as tpu:
        file = tpu.cluster_file(accelerator="v4-8", python=str(python), limits={"frozen_seconds": 600})
        job = ChaosJob(tpu, config, out, file)
        try:
            release.run(folder, {"start": f"train {config} {out} --cluster {file} --detach"})
            until(lambda: pause.copy.exists() or not job.controller())
            driver = job.driver()
            job.controller().kill()

            write_python(python)
            job.start()
            job.until(lambda: any("has adopted the job" in line.text for line in job.log()), pause=0.3)
            job.until(lambda: any("getGuestAttributes" in request.path for request in list(tpu.requests)), pause=0.3)
            assert job.driver() == driver
            driver.terminate()
            assert job.command.wait(900) == 0, job.transcript.read_text(encoding="utf-8")
        finally:
            kill(job.local_processes())
        assert len(tpu.asked) == 1 and not tpu.resources and not tpu.lab.processes()
    assert [line["step"] for line in read_metrics(out)] == list(range(1, 9))
    assert any(line.text.startswith("Resuming after step") for line in job.log())
