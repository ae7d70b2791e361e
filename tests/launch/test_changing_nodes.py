"""Work that needs no peers goes on with the nodes that are left, and takes in new ones."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from graft.core.errors import Interrupted
from graft.launch import ray_cluster
from graft.launch.failures import preemption
from graft.launch.policy import Retries
from graft.launch.ray_cluster import JobSize, RunningCluster
from graft.launch.workers.actor import WorkerReady
from graft.launch.workers.supervisor import Supervisor
from tests.launch.namespace import isolated, plain_environment
from tests.merge.support import family, model_bytes, recipe, run
from tests.support.tiny import write_json


def test_a_merge_loses_a_node_takes_in_a_fit_one_and_keeps_its_bytes(tmp_path):
    settings = recipe("karcher", None, family(tmp_path)[1])
    write_json(tmp_path / "merge.json", settings)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    command = isolated(sys.executable, Path(__file__).with_name("changing_nodes.py"), tmp_path)
    done = subprocess.run(command, env=plain_environment(tmp_path), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    assert sorted(file.name for file in tmp_path.glob("ran on *")) == ["ran on doomed", "ran on new", "ran on steady"]
    assert "was lost" in done.stderr and "joined late is left out. It has another copy." in done.stderr
    run(settings, tmp_path / "calm")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "calm")


class SpotHosts:
    """A worker group of two hosts. The second gets SIGTERM in its first task, and its node goes with its worker."""

    layout, slices = SimpleNamespace(size=JobSize(2, 1)), SimpleNamespace(single_host_env=dict)

    def __init__(self):
        self.calls, self.lost = {}, set()
        self.is_lost = self.lost.__contains__

    def hosts(self):
        return [0, 1]

    def prepare(self, host, function):
        self.calls[host] = WorkerReady("", 0)

    def run(self, host, task, *_, **__):
        self.calls[host] = preemption(host) if host else task

    def wait(self, relay):
        answers = [(host, self.calls.pop(host)) for host in self.calls.keys() - self.lost]
        assert answers, "the job waits for the lost node"
        return answers

    def kill_workers(self, hosts, relay):
        self.lost.update(hosts)
        return []


def test_the_task_of_a_node_that_goes_right_after_sigterm_moves_to_another():
    assert dict(Supervisor(SpotHosts(), Retries()).spread(str, "abc")) == dict(enumerate("abc"))


def test_only_work_without_peers_starts_with_fewer_nodes(monkeypatch):
    clock, node = [], {"Alive": True, "Resources": {"CPU": 8}, "Labels": {}, "NodeManagerAddress": "10.0.0.2"}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: [node]))
    monkeypatch.setattr(ray_cluster, "time", SimpleNamespace(sleep=clock.append, monotonic=lambda: sum(clock)))
    assert RunningCluster(nodes=2, enough_seconds=120)._wait_for_nodes(None) == [{"CPU": 8}] and sum(clock) == 120.5
    for cluster, hosts in ((RunningCluster(nodes=2), None), (RunningCluster(nodes=2, enough_seconds=120), 2)):
        with pytest.raises(Interrupted, match="Only 1 of 2 nodes joined"):
            cluster._wait_for_nodes(hosts)
