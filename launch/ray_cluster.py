"""Connects this process to Ray: to a cluster of this machine alone, or to one that a back end has started."""

import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from graft.core.errors import BadHardware, InputError, Interrupted, JobError
from graft.core.hosts import usable_cores
from graft.core.progress import note, warn
from graft.launch.failures import HARDWARE_FIX, RESUME
from graft.launch.tpu_slices import without_partial_slices
from graft.trainer.hardware import HELD_VARIABLE

# Ray reads these when it is imported, so this module imports it late.
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory and install it anew
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a native stack on SIGTERM
    "RAY_enable_worker_prestart": "0",  # else Ray starts a Python for each core, and a TPU host has 240
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}
LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on 127.0.0.1
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # a host that takes no accelerator from Ray still sees them
    "RAY_prestart_worker_first_driver": "1",  # here that is one Python for each host
    "RAY_enable_metrics_collection": "0",
}
ACCELERATORS = ("TPU", "GPU")
JOIN_SECONDS = 600

Resources = dict[str, float]


@dataclass(frozen=True)
class JobSize:
    count: int  # of hosts
    cores: int  # of each host


@dataclass(frozen=True)
class HostLayout:
    """How a job's hosts are placed on a running cluster."""

    size: JobSize
    resources: Resources  # what each host takes from Ray
    environment: dict[str, str]  # added to each worker's own
    local: bool  # all hosts share this machine; if not, each has a node
    grows: bool = False  # nodes that join later may take tasks too


class RayCluster(Protocol):
    def size(self, count: int | None) -> JobSize | None:
        """The job's size, if that is known without starting anything."""

    def start(self, count: int | None) -> AbstractContextManager[HostLayout]:
        """Connects this process to Ray, until the context ends."""


class LocalCluster:
    """This machine, as a Ray cluster that uses only loopback and ends with the command."""

    def size(self, count: int | None) -> JobSize:
        count = count or 1
        return JobSize(count, max(1, usable_cores() // count))

    @contextmanager
    def start(self, count: int | None) -> Iterator[HostLayout]:
        size = self.size(count)
        os.environ.update(RAY_SETTINGS | LOCAL_SETTINGS)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        # In a session of its own, signals meant for the command do not reach Ray before the work has saved.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "graft.launch.ray_node", str(size.count)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={"OMP_NUM_THREADS": str(size.cores), **os.environ},
            start_new_session=True,
        ) as head:
            import ray  # while the head starts

            assert head.stdout
            address = head.stdout.readline().strip()
            if not address:
                raise JobError("Ray did not start on this machine.", "Correct the error above, and run this again.")
            with _connect(address):
                resources = {"CPU": 1, **_gpu_share(int(ray.cluster_resources().get("GPU", 0)), size.count)}
                yield HostLayout(size, resources, {"HOME": str(Path.home())} | _held(resources), local=True)


@dataclass(frozen=True)
class RunningCluster:
    """The Ray cluster on whose head this process runs, which a back end has started."""

    nodes: int | None = None  # how many will join, if the back end knows
    environment: dict[str, str] = field(default_factory=dict, repr=False)  # for the workers
    enough_seconds: float | None = None  # for work that needs no peers: after this wait, it starts with fewer nodes

    def size(self, count: int | None) -> None:
        return None

    @contextmanager
    def start(self, count: int | None) -> Iterator[HostLayout]:
        with ExitStack() as stack:
            try:
                stack.enter_context(_connect(os.environ.get("RAY_ADDRESS", "auto")))
            except RuntimeError as error:
                fix = "Give the head's Python the same graft and Ray as the cluster's."
                raise InputError(f"The Ray cluster cannot be joined: {error.__cause__ or error}", fix) from None
            yield place_hosts(self._wait_for_nodes(count), count, self.environment)

    def _wait_for_nodes(self, count: int | None) -> list[Resources]:
        import ray

        started, reported = time.monotonic(), None
        while True:
            listed, waited = ray.nodes(), time.monotonic() - started
            if self.enough_seconds is None:
                refuse_missing_chips(listed)
            nodes = [node["Resources"] for node in without_partial_slices(listed)]
            joined = len(_usable_nodes(nodes)[1])
            if joined >= (self.nodes or 0):
                return nodes
            if self.enough_seconds is not None and waited > self.enough_seconds and joined >= (count or 1):
                note(f"Starting with {joined} of {self.nodes} nodes.")
                return nodes
            if waited > JOIN_SECONDS:
                raise Interrupted(f"Only {joined} of {self.nodes} nodes joined in {JOIN_SECONDS} seconds.", RESUME)
            if joined != reported:
                note(f"Waiting for nodes: {joined} of {self.nodes} have joined.")
                reported = joined
            time.sleep(0.5)


def refuse_missing_chips(nodes: list[dict[str, Any]]) -> None:
    """Refuses those of `ray.nodes()` that have fewer accelerators than another, if the back end rented equal ones."""
    kind = os.environ.get(HELD_VARIABLE, "").partition(":")[0].upper()
    chips = {node["NodeManagerAddress"]: node["Resources"].get(kind, 0) for node in nodes if node["Alive"]}
    most = max(chips.values(), default=0)
    if lacking := sorted(address for address, count in chips.items() if count < most):
        cause = f"The host {lacking[0]} has started with {chips[lacking[0]]:g} of its {most:g} {kind}s."
        raise BadHardware(cause, f"{HARDWARE_FIX} {RESUME}", lacking)


def place_hosts(nodes: list[Resources], count: int | None, environment: dict[str, str]) -> HostLayout:
    """Places one host on each of `count` nodes, or on all usable nodes."""
    kind, usable = _usable_nodes(nodes)
    if len(usable) < (count or 1):
        raise InputError(
            f"The job needs {count or 1} nodes with a {kind}, and the cluster has {len(usable)}.",
            "Add nodes, or lower --hosts.",
        )
    chosen = usable[:count]
    if kind != "CPU" and chosen[0][kind] != chosen[-1][kind]:
        raise InputError(
            f"The cluster's nodes have from {chosen[-1][kind]:g} to {chosen[0][kind]:g} {kind}s.",
            f"Give each the same number, or use --hosts {sum(node[kind] == chosen[0][kind] for node in chosen)}.",
        )
    resources = {name: min(node[name] for node in chosen) for name in ("CPU", kind)}
    size = JobSize(len(chosen), max(1, int(resources["CPU"])))
    return HostLayout(size, resources, environment | _held(resources), local=False, grows=count is None)


def _held(resources: Resources) -> dict[str, str]:
    """Returns the variable that tells the trainer which accelerators its host holds, by Ray or else by the back end."""
    held = next((f"{kind.lower()}:{resources[kind]:g}" for kind in ACCELERATORS if resources.get(kind)), None)
    held = held or os.environ.get(HELD_VARIABLE)
    return {HELD_VARIABLE: held} if held else {}


def _usable_nodes(nodes: list[Resources]) -> tuple[str, list[Resources]]:
    """The cluster's kind of accelerator, or else "CPU", and the nodes that have it, largest first."""
    kind = next((kind for kind in ACCELERATORS if any(node.get(kind) for node in nodes)), "CPU")
    return kind, sorted((node for node in nodes if node.get(kind) and node.get("CPU")), key=lambda node: -node[kind])


def _gpu_share(gpus: int, count: int) -> Resources:
    if gpus % count:
        outcome = "each host sees them all" if gpus < count else f"{gpus % count} will be idle"
        warn(f"This machine's GPUs ({gpus}) do not divide among {count} hosts: {outcome}.")
    return {"GPU": gpus // count} if gpus >= count else {}


@contextmanager
def _connect(address: str) -> Iterator[None]:
    os.environ.update(RAY_SETTINGS)
    import ray

    # Ray prints its report of a dead worker on stdout, where it would break --json, and has no setting for that.
    with open(os.devnull, "w", encoding="utf-8") as devnull, redirect_stdout(devnull):
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        try:
            yield
        finally:
            ray.shutdown()
