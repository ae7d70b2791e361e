"""A training job on pretend slices: real Ray nodes behind real sshd, asked for through the real TPU client."""

import shlex
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
import pytest

from graft.commands.train import train
from graft.core.storage import locate
from graft.launch.clusters import ClusterFile
from graft.launch.control.status import status
from graft.trainer.config import TrainConfig
from tests.launch.chaos.faults import killed_controller
from tests.launch.chaos.job import ChaosJob
from tests.launch.pretend_tpu import pretend_tpu
from tests.launch.processes import kill, matching, named, until
from tests.support.servers.tpu import NO_CAPACITY, Fate
from tests.support.tiny import tiny_model, write_yaml
from tests.support.training import losses, metrics, train_settings

STEPS = 100
TOKEN = "hf_never_to_be_shown"
WEBHOOK = "hooks.example.org/never-to-be-shown"
V4, V6E = "us-central2-b", "us-central2-c"
GRANT = [{"zone": V4, "type": "v4", "chips": 8, "spot": True}, {"zone": V6E, "type": "v6e", "chips": 4, "spot": True}]


def has_token(process):
    assert TOKEN not in " ".join(process.cmdline())
    return process.environ().get("HF_TOKEN") == TOKEN


def said(job, start):
    return [line.text for line in job.log() if line.text.startswith(start)]


@contextmanager
def held(job, hosts):
    """Waits for some more steps on so many hosts, and holds them still, since the job takes only seconds."""
    job.until(lambda: len(named("graft-worker", job.tpu.lab.processes())) == hosts, pause=0.3)
    first = job.step
    job.until(lambda: job.step >= first + 8)
    workers = named("graft-worker", job.tpu.lab.processes())
    for worker in workers:
        worker.suspend()
    yield
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.resume()


def test_a_job_starts_on_one_slice_grows_loses_one_and_moves_to_another_line(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", num_hidden_layers=1)
    settings = train_settings(model, steps=STEPS, batch_size=2, accelerator="cpu", checkpoint={"every_steps": 4})
    train(TrainConfig(**settings), tmp_path / "calm")
    out, told = tmp_path / 'it\'s $(touch pwned) "here"', tmp_path / "told"
    notify = f'printf "%s\\n" "$GRAFT_EVENT" "$GRAFT_OUT" >{shlex.quote(str(told))} # {WEBHOOK}'
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)

    with pretend_tpu(tmp_path / "lab") as tpu:
        tpu.capacity = Counter({(V4, "v4-8"): 1})
        tpu.fates[V4] = [Fate(error=NO_CAPACITY)]  # for the whole v4-16
        limits = {"frozen_seconds": 600, "step_seconds": 600}
        file = tpu.cluster_file(grant=GRANT, restart_seconds=1e-4, limits=limits, notify=notify)
        job = ChaosJob(tpu, write_yaml(tmp_path / "train.yaml", settings), out, file)
        try:
            job.start()
            with held(job, hosts=1):
                assert not matching(tpu.lab.processes(), has_token)  # the job needs no Hub
                driver = job.driver()
                killed_controller(job, 0)
                tpu.capacity[V4, "v4-8"] = 1
                job.until(lambda: said(job, "Asking the hosts to save"), pause=0.3)
                assert job.driver() == driver
            with held(job, hosts=2):
                tpu.preempt(tpu.active()[1])
            job.until(lambda: status(locate(out))["preemptions"], pause=0.3)
            with held(job, hosts=1):
                tpu.capacity[V6E, "v6e-4"] = 1
                job.until(lambda: len(said(job, "Asking the hosts to save")) == 2, pause=0.3)
            assert job.command.wait(900) == 0, job.transcript.read_text(encoding="utf-8")
            until(lambda: not job.local_processes())
        finally:
            kill(job.local_processes())
        assert not tpu.resources and not tpu.lab.processes()
        assert tpu.peak == {(V4, "v4-8"): 2, (V6E, "v6e-4"): 1}

    assert [line["step"] for line in metrics(out)] == list(range(1, STEPS + 1))
    assert losses(out) == pytest.approx(losses(tmp_path / "calm"), abs=1e-4)
    assert [text.split()[3] for text in said(job, "A restart on")] == ["2xv4-8", "v6e-4"]
    assert ["2 hosts" in text for text in said(job, "Training on")] == [False, True, False, False]
    assert (status(locate(out))["state"], status(locate(out))["preemptions"]) == ("finished", 1)
    assert told.read_text(encoding="utf-8").splitlines() == ["finished", str(out)]
    assert not list(tmp_path.rglob("pwned"))
    written = b"".join(file.read_bytes() for file in [job.transcript, *out.rglob("*")] if file.is_file())
    assert TOKEN.encode() not in written and WEBHOOK.encode() not in written


def test_a_host_whose_key_has_changed_is_reached_again(tmp_path):
    with pretend_tpu(tmp_path / "lab") as tpu:
        cluster = ClusterFile.read(str(tpu.cluster_file(accelerator="v4-8"))).backend
        until(lambda: cluster.up("graft-a").detail.startswith("Got"), pause=0)
        assert "Ray is not running" in cluster.state("graft-a").detail
        tpu.hosts[0].change_key()
        until(lambda: "Host key verification failed" in cluster.state("graft-a").detail, seconds=60)
        assert "Ray is not running" in cluster.state("graft-a").detail
