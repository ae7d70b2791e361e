"""`backend: tpu` against the mock API, with hosts that only pretend to answer."""

import time

from graft.launch.clusters.backend import State
from graft.launch.clusters.ssh.fleet import Fleet
from graft.launch.clusters.tpu import backend
from graft.launch.clusters.tpu.backend import TpuCluster
from tests.support.servers.tpu import Resource

A, B = "us-central2-b", "us-central2-c"
NAME = "graft-trial"
KEYS = {"project": "trial", "zones": [A, B], "accelerator": "v4-16", "spot": True}


def hosts_answer(monkeypatch, outcome):
    def answer(_):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    for method in ("up", "state"):
        monkeypatch.setattr(Fleet, method, answer)
    monkeypatch.setattr(Fleet, "down", lambda _: None)
    monkeypatch.setattr(backend, "answering", lambda machines: [])


def cluster(api, **changes):
    """As a new process would have it."""
    return TpuCluster(**({"project": "trial"} if "grant" in changes else KEYS) | {"endpoint": api.url} | changes)


def bring_up(tpu, steps=30):
    for _ in range(steps):
        if (report := tpu.up(NAME)).state is not State.WAITING:
            break
    return report


def pass_time(tpu, seconds):
    """Moves the back end's clocks on."""
    known = tpu._cluster(NAME)
    offset = known.allocator.clock() - time.time() + seconds
    known.allocator.clock = lambda: time.time() + offset
    if known.silent_since:
        known.silent_since -= seconds


def plant(api, zone, name, labels, state="ACTIVE", accelerator="v4-16", **more):
    parent = f"projects/trial/locations/{zone}"
    spec = {"parent": parent, "node": {"acceleratorType": accelerator, "labels": labels}} | (more or {"nodeId": name})
    path = f"{parent}/queuedResources/{name}"
    api.resources[path] = Resource(path, {"tpu": {"nodeSpec": [spec]}, "spot": {}}, [state])
    return path
