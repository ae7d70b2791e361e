"""`backend: kubernetes`: each attempt is a KubeRay RayJob named after its driver, made through kubectl."""

import json
import shlex
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import ClassVar

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.storage import Json, is_bucket, is_local
from graft.core.yaml_files import dump_yaml
from graft.launch.clusters.backend import Driver, Report, State
from graft.launch.clusters.kubernetes.manifests import code_maps, own_labels, ray_job, secret
from graft.launch.clusters.kubernetes.patch import INSTALL_CONTAINER
from graft.launch.clusters.kubernetes.regions import NodeLocation, check_bucket
from graft.launch.clusters.kubernetes.settings import KubernetesSettings
from graft.launch.clusters.programs import run_program

FIX = "Check the cluster file, your rights in its namespace, and that the cluster runs KubeRay 1.5.1 or later."
INSTALL_TRIES = 3


class KubernetesCluster(KubernetesSettings):
    poll_seconds: ClassVar[float] = 2

    def check(self, places: list[UPath]) -> None:
        with Problems() as problems:
            with problems.checking():
                self.check_places(places)
            if self.controller == "local":
                self._create([ray_job(self, Driver("graft-check", []))], "--dry-run=server")
                if self._buckets_to_check(places) and self._stated_location() is None:
                    self._check_regions(places, self._location_of_nodes())

    def check_places(self, places: list[UPath]) -> None:
        with Problems() as problems:
            if places and is_local(places[0]) and not any(map(Path(places[0].path).is_relative_to, self.volumes)):
                fix = "Write to a bucket, or to a volume in `volumes` that this machine has at the same path."
                problems.add(f"The pods cannot write to {places[0]}.", fix)
            stated = self._stated_location()
            if stated or self.controller != "local":  # this machine's kubectl may reach another cluster
                self._check_regions(places, stated)

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        kubectl = shlex.join(self._kubectl)
        code = shlex.join([sys.executable, "-m", __name__, driver.id])
        lines = ["#!/bin/bash", "set -e", *(f': "${{{variable}?}}"' for variable in driver.secrets)]
        lines.append(f"{code} | {kubectl} create -f -")
        if driver.secrets:
            files = [f'--from-file={variable}=<(printf %s "${variable}")' for variable in driver.secrets]
            lines.append(" \\\n  ".join([f"{kubectl} create secret generic {driver.id}", *files]))
            labels = [f"{key}={value}" for key, value in own_labels(driver.id).items()]
            lines.append(f"{kubectl} label secret {driver.id} {' '.join(labels)}")
        manifest = dump_yaml(ray_job(self, driver))
        lines.append(f"{kubectl} create -f - <<'MANIFEST'\n{manifest}MANIFEST\n")
        return {f"{driver.id}.sh": "\n".join(lines)}

    def submit(self, name: str, driver: Driver) -> None:
        self.cancel(name, driver)  # what a submission that was cut short has left
        self._create([*code_maps(driver.id), secret(driver)])
        self._create([ray_job(self, driver)])

    def driver_state(self, name: str, driver: Driver) -> Report:
        if not (jobs := self._get("rayjobs.ray.io", own_labels(driver.id))):
            return Report(State.ABSENT)
        status = jobs[0].get("status", {})
        phase = status.get("jobDeploymentStatus") or "New"
        if phase in ("Complete", "Failed", "ValidationFailed"):
            return Report(State.ENDED, status.get("message", phase))
        if phase == "Running":
            return Report(State.RUNNING, f"RayJob {driver.id} is running.")
        pods = self._get("pods", {"app.kubernetes.io/instance": driver.id})
        reasons = sorted(set(map(_pending_reason, pods)) - {""})
        held = [seconds for pod in pods if (seconds := _seconds_on_a_worker_node(pod)) is not None]
        if max(held, default=0) > self.limits.quiet_seconds:
            cause = (
                f"RayJob {driver.id} has held a node for {max(held):.0f} s without starting (`limits.quiet_seconds`)."
            )
            return Report(State.ENDED, " ".join([cause, *reasons]))
        detail = " ".join([f"RayJob {driver.id} is {phase.lower()}.", *reasons])
        return Report(State.WAITING, detail, queued=len(held) < self.host_count())

    def cancel(self, name: str, driver: Driver) -> None:
        self._run_kubectl("delete", "rayjobs.ray.io,configmaps,secrets", _selector(own_labels(driver.id)))

    def _buckets_to_check(self, places: list[UPath]) -> list[UPath]:
        return [] if self.allow_other_regions else [place for place in places if is_bucket(place)]

    def _check_regions(self, places: list[UPath], nodes: NodeLocation | None) -> None:
        with Problems() as problems:
            for place in self._buckets_to_check(places):
                with problems.checking():
                    check_bucket(place, nodes)

    def _stated_location(self) -> NodeLocation | None:
        return NodeLocation.stated(self.node_selector, self.context)

    def _location_of_nodes(self) -> NodeLocation | None:
        try:
            provider_ids = [node["spec"].get("providerID", "") for node in self._get("nodes", {})]
        except InputError:
            return None
        return NodeLocation.of_nodes(provider_ids) if provider_ids else None

    def _create(self, objects: list[Json], *options: str) -> None:
        """Creates the objects. Unlike `apply`, it changes none that exists, and copies no Secret to an annotation."""
        self._run_kubectl(
            "create", "--validate=strict", *options, "--filename=-", stdin="\n".join(map(json.dumps, objects))
        )

    def _get(self, kind: str, labels: dict[str, str]) -> list[Json]:
        return json.loads(self._run_kubectl("get", kind, _selector(labels), "--output=json"))["items"]

    def _run_kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run_program([*self._kubectl, *arguments], FIX, stdin)

    @property
    def _kubectl(self) -> list[str]:
        chosen = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{option}={value}" for option, value in chosen.items() if value)]


def _selector(labels: dict[str, str]) -> str:
    return "--selector=" + ",".join(f"{key}={value}" for key, value in labels.items())


def _seconds_on_a_worker_node(pod: Json) -> float | None:
    """How long a worker's pod has had a node. None for the head's pod, and for one that waits for a node."""
    if pod["metadata"]["labels"].get("ray.io/node-type") == "worker":
        for condition in pod.get("status", {}).get("conditions", []):
            if (condition.get("type"), condition.get("status")) == ("PodScheduled", "True"):
                return time.time() - datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()
    return None


def _pending_reason(pod: Json) -> str:
    """Why a pod has not started, if Kubernetes says. Raises if graft cannot be installed in it."""
    status = pod.get("status", {})
    for container in status.get("initContainerStatuses", []):
        failure = container.get("lastState", {}).get("terminated", {})
        if (
            container["name"] == INSTALL_CONTAINER
            and container["restartCount"] >= INSTALL_TRIES
            and not container["ready"]
        ):
            raise InputError(
                f"graft could not be installed in the pod {pod['metadata']['name']}:\n{failure.get('message', '')}",
                "Use an `image` with Python 3.11 or 3.12, pip and venv, that can reach a package index.",
            )
        if message := container.get("state", {}).get("waiting", {}).get("message"):
            return message
    conditions = status.get("conditions", [])
    return "".join(each.get("message", "") for each in conditions if each.get("reason") == "Unschedulable")
