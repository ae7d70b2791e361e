"""Work that needs no peers goes on with the nodes that are left, and takes in new ones."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from graft.core.errors import Interrupted
from graft.launch import ray_cluster
from graft.launch.ray_cluster import RunningCluster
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


def test_only_work_without_peers_starts_with_fewer_nodes(monkeypatch):
    clock, node = [], {"Alive": True, "Resources": {"CPU": 8}, "Labels": {}, "NodeManagerAddress": "10.0.0.2"}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: [node]))
    monkeypatch.setattr(ray_cluster, "time", SimpleNamespace(sleep=clock.append, monotonic=lambda: sum(clock)))
    assert RunningCluster(nodes=2, enough_seconds=120)._wait_for_nodes(None) == [{"CPU": 8}] and sum(clock) == 120.5
    for cluster, hosts in ((RunningCluster(nodes=2), None), (RunningCluster(nodes=2, enough_seconds=120), 2)):
        with pytest.raises(Interrupted, match="Only 1 of 2 nodes joined"):
            cluster._wait_for_nodes(hosts)
