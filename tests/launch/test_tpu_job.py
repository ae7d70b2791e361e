"""A training job on a pretend v4-16: real Ray nodes behind real sshd, asked for through the real TPU client."""

import json
import os
import signal
import subprocess
from contextlib import suppress

from graft.core.storage import locate
from graft.launch.control.status import status
from tests.launch.pretend_tpu import pretend_tpu
from tests.launch.processes import matching, until
from tests.support.command import GRAFT, graft
from tests.support.servers.tpu import NO_CAPACITY, Fate
from tests.support.tiny import write_yaml
from tests.support.training import metrics, train_settings

STEPS = 60
TOKEN = "hf_never_to_be_shown"
ZONES = ["us-central2-a", "us-central2-b"]


def has_token(process):
    assert TOKEN not in " ".join(process.cmdline())
    return process.environ().get("HF_TOKEN") == TOKEN


def test_a_job_outlives_its_controller_and_its_slice(tiny, tmp_path):
    out = tmp_path / 'it\'s $(touch pwned) "here"'
    config = write_yaml(
        tmp_path / "train.yaml", train_settings(tiny, steps=STEPS, accelerator="cpu", checkpoint={"every_steps": 10})
    )

    def job():
        found = status(locate(out))
        assert found["state"] != "failed", found["detail"]
        return found

    with pretend_tpu(tmp_path / "lab") as tpu:
        tpu.fates[ZONES[0]] = [Fate(error=NO_CAPACITY)]
        command = ["train", config, out, "--cluster", tpu.cluster_file(zones=ZONES), "--json"]
        user = {"env": os.environ | {"HF_TOKEN": TOKEN}, "cwd": tmp_path}
        again = None
        try:
            graft(*command, "--detach", **user)
            until(lambda: job() and tpu.hosts and (job()["driver"] or {}).get("host") == tpu.hosts[0].name)
            driver, controller = job()["driver"], job()["controller"]
            os.kill(controller["pid"], signal.SIGKILL)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            again = subprocess.Popen([*GRAFT, *command], **pipes, **user)
            until(lambda: job()["controller"] not in (None, controller))
            until(lambda: job() and len(list(out.glob("checkpoints/*0"))) > 1)
            assert job()["driver"] == driver and tpu.asked == ZONES
            assert not any(matching(host.processes(), has_token) for host in tpu.hosts)  # the job needs no Hub
            tpu.preempt()
            result, said = again.communicate(timeout=900)
        finally:
            if again:  # first, or it would start another controller
                again.kill()
            if left := status(locate(out))["controller"]:
                with suppress(ProcessLookupError):
                    os.kill(left["pid"], signal.SIGKILL)
        assert again.returncode == 0, said
        assert not tpu.resources and tpu.most == 1 and len(tpu.asked) == 3 and not tpu.lab.processes()

    assert "2 hosts" in json.loads(result)["device"] and "preempted" in said and "Resuming after step" in said
    assert [line["step"] for line in metrics(out)] == list(range(1, STEPS + 1))
    assert (job()["state"], job()["preemptions"]) == ("finished", 1)
    assert not list(tmp_path.rglob("pwned"))
    assert TOKEN not in said and not any(
        TOKEN.encode() in file.read_bytes() for file in out.rglob("*") if file.is_file()
    )
