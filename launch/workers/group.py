"""A job's workers as the driver sees them: one actor for each host, each in its own bundle of a placement group.

A node that joins the cluster later becomes an extra host, outside that group. It gets only tasks that need no peer.
"""

import os
import pickle
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from graft.core.errors import Interrupted, JobError
from graft.core.progress import Activity, Event, Message, Position, emit, note
from graft.launch.failures import RESUME, Failure, FailureKind, out_of_memory, preemption
from graft.launch.policy import Limits
from graft.launch.ray_cluster import HostLayout
from graft.launch.ssh.wheel import code_digest
from graft.launch.tpu_slices import find_slices
from graft.launch.workers.actor import POLL_SECONDS, HostActor, RuntimeEnv
from graft.launch.workers.process import Call, SerializedFn, WorkerStatus
from graft.launch.workers.watchdog import Watchdog, find_timeouts

START_SECONDS = 300
NEW_NODE_SECONDS = 2  # between two looks for nodes that have joined
MAX_TICK_SECONDS = 2  # after a longer gap, it was this process that did not run


class EventRelay:
    """Shows the workers' events as one job's: each warning once, and the rest from host 0 or from `every_host`."""

    def __init__(self, every_host: bool, warned: set[str]) -> None:
        self.every_host, self.warned = every_host, warned
        self.open_bars: dict[str, Position] = {}
        self.furthest: dict[str, float] = {}

    def show(self, host: int, event: Event) -> None:
        if isinstance(event, Message) and event.warning:
            if event.text not in self.warned:
                self.warned.add(event.text)
                emit(event)
        elif host == 0 or self.every_host:
            emit(self._track(host, event) if isinstance(event, Position) else event)

    def close_bars(self) -> None:
        """Closes the progress bars that killed workers left open."""
        while self.open_bars:
            emit(replace(self.open_bars.popitem()[1], closed=True))

    def _track(self, host: int, position: Position) -> Position:
        if host:
            position = replace(position, label=f"{position.label} (host {host})")
        self.open_bars[position.label] = position
        if position.closed:
            del self.open_bars[position.label]
        if position.done > self.furthest.get(position.label, 0):
            self.furthest[position.label] = position.done
        return position


class WorkerGroup:
    """Each host has at most one call under way. `wait` gives its outcome: what it returned, or a `Failure`."""

    def __init__(self, layout: HostLayout, limits: Limits, shared_paths: Sequence[str]) -> None:
        self.layout, self.limits, self.shared_paths = layout, limits, shared_paths
        import_path, code = (sys.path, None) if layout.local else (None, code_digest())
        self.runtime_env = RuntimeEnv(os.getcwd(), layout.environment, import_path, code)
        self.actors: dict[int, Any] = {}
        self.placed: dict[int, bool] = {}  # whether a host's actor has answered; False if only an earlier one has
        self.calls: dict[int, Any] = {}
        self.watchdogs: dict[int, Watchdog] = {}
        self.last_tick = self.last_node_search = time.monotonic()
        self.needs_every_host = True  # for the work under way
        self.extra_hosts: dict[int, str] = {}  # the node id of each
        self.replaced: set[int] = set()  # lost at some time, and with no result since
        self.left_out: set[int] = set()
        self.next_host = layout.size.count
        self.host_check: SerializedFn | None = None  # for a new actor, which may be on another node than the last
        self.unchecked: set[int] = set()

    def __enter__(self) -> "WorkerGroup":
        size, resources = self.layout.size, self.layout.resources
        shares = {"CPU core": size.cores, **{name: amount for name, amount in resources.items() if name != "CPU"}}
        each = " and ".join(_plural(amount, name) for name, amount in shares.items())
        note(f"Ray: {_plural(size.count, 'local host' if self.layout.local else 'host')}, each with {each}")
        self.slices = find_slices(ray.nodes(), size.count, resources.get("TPU", 0))
        self.placement_group = placement_group(
            [resources] * size.count,
            "PACK" if self.layout.local else "STRICT_SPREAD",
            bundle_label_selector=self.slices.selectors(),
        )
        return self

    def __exit__(self, *_: object) -> None:
        self.restore_layout()
        self.actors.clear()
        remove_placement_group(self.placement_group)  # which ends its actors

    def hosts(self) -> list[int]:
        """Lists the hosts, after taking in the nodes that have joined since the last call."""
        if self.layout.grows and self.placed and time.monotonic() - self.last_node_search > NEW_NODE_SECONDS:
            self.last_node_search = time.monotonic()
            taken = {
                *placement_group_table(self.placement_group)["bundles_to_node_id"].values(),
                *self.extra_hosts.values(),
            }
            for node in self._suitable_nodes():
                if node["NodeID"] not in taken:
                    note(f"The node {node['NodeManagerAddress']} has joined, as host {self.next_host}.")
                    self.extra_hosts[self.next_host] = node["NodeID"]
                    self.next_host += 1
        return [host for host in (*range(self.layout.size.count), *self.extra_hosts) if host not in self.left_out]

    def is_lost(self, host: int) -> bool:
        """Whether the host's actor has gone, and no new one has answered."""
        return self.placed.get(host) is False

    def can_leave_out(self, host: int) -> bool:
        """Whether the host has come late, on a node that the job did not start with, and others can do its work."""
        others = any(placed for other, placed in self.placed.items() if other != host)
        return host in self.extra_hosts or (host in self.replaced and others)

    def leave_out(self, host: int) -> None:
        """Gives a host no more tasks."""
        if host in self.actors:
            self._kill_actor(host)
        self.calls.pop(host, None)
        self.placed[host] = False
        self.left_out.add(host)

    def restore_layout(self) -> None:
        """Goes back to the job's own hosts. That frees the extra nodes, so that Ray can place a lost host on one."""
        for host in self.extra_hosts:
            self.leave_out(host)
            self.placed.pop(host, None)
        self.extra_hosts, self.left_out = {}, set()

    def prepare(self, host: int, function: SerializedFn) -> None:
        """Gives a host the function to run, starting its actor if it has none. The outcome is a `WorkerReady`."""
        self.function = function
        self.watchdogs[host] = Watchdog(host, self.limits, 1, independent=True)
        self._send_function(host)

    def run(
        self, host: int, argument: Any, environment: dict[str, str], timeout_scale: float, independent: bool
    ) -> None:
        check = self.host_check if host in self.unchecked else None
        self.calls[host] = self.actors[host].run.remote(Call(cloudpickle.dumps(argument), environment, check))
        self.watchdogs[host] = Watchdog(host, self.limits, timeout_scale, independent)

    def terminate(self) -> None:
        for actor in self.actors.values():
            actor.terminate.remote()

    def wait(self, relay: EventRelay) -> list[tuple[int, Any]]:
        """Waits a moment, shows the workers' events, and returns the outcomes of the calls that have ended."""
        ray.wait(list(self.calls.values()), timeout=2 * POLL_SECONDS)
        answered, _ = ray.wait(list(self.calls.values()), num_returns=len(self.calls), timeout=0)
        before, self.last_tick = self.last_tick, time.monotonic()
        outcomes = {}
        for host, call in list(self.calls.items()):
            self.watchdogs[host].tick(min(self.last_tick - before, MAX_TICK_SECONDS))
            status = self._read_status(host, call, relay) if call in answered else self._on_silence(host)
            if status.outcome is not None:
                outcomes[host] = status.outcome
                if isinstance(status.outcome, bytes):
                    self.unchecked.discard(host)
                    self.replaced.discard(host)
            elif call in answered and self.placed.get(host):
                self.calls[host] = self.actors[host].poll.remote()
        watchdogs = [self.watchdogs[host] for host in self.calls if host not in outcomes]
        outcomes |= {failure.host: failure for failure in find_timeouts(watchdogs)}
        self.calls = {host: call for host, call in self.calls.items() if host not in outcomes}
        return [(host, pickle.loads(value) if isinstance(value, bytes) else value) for host, value in outcomes.items()]

    def kill_workers(self, hosts: Iterable[int], relay: EventRelay) -> list[Failure]:
        """Kills these hosts' workers. Returns, once they can write no more, the failures that they had not reported."""
        calls = []
        for host in [host for host in hosts if host in self.actors]:
            under_way = self.calls.pop(host, None)
            if self.placed.get(host):
                calls += [(host, call) for call in (under_way, self.actors[host].kill_worker.remote()) if call]
            else:
                self._kill_actor(host)
        if not calls:
            return []
        answered, _ = ray.wait([call for _, call in calls], num_returns=len(calls), timeout=self.limits.frozen_seconds)
        failures = []
        for host, call in calls:
            if host in self.actors and call in answered:
                status = self._read_status(host, call, relay)
                if isinstance(status.outcome, Failure):
                    failures.append(status.outcome)
                if status.terminated:
                    failures.append(preemption(host))
            elif host in self.actors:
                self._kill_actor(host)
        return failures

    def _send_function(self, host: int) -> None:
        if host not in self.actors:
            actor_class = ray.remote(HostActor).options(**self._actor_options(host))
            self.actors[host] = actor_class.remote(host, self.runtime_env, "TPU" in self.layout.resources)
            if self.host_check:
                self.unchecked.add(host)
        existing = [path for path in self.shared_paths if os.path.exists(path)]  # the job creates some as it goes
        self.calls[host] = self.actors[host].prepare.remote(self.function, existing)

    def _read_status(self, host: int, call: Any, relay: EventRelay) -> WorkerStatus:
        try:
            status = ray.get(call)
        except RayError as error:
            return self._on_actor_error(host, error)
        self.placed[host] = True
        self.watchdogs[host].on_status(status)
        for event in status.events:
            if not isinstance(event, Activity):
                relay.show(host, event)
        return status

    def _on_actor_error(self, host: int, error: RayError) -> WorkerStatus:
        if isinstance(error, OutOfMemoryError) or "low on memory" in str(error):
            failure = out_of_memory(host, "Ray ended it before its machine's memory was full.")
        elif isinstance(error, RayTaskError) or "creation task" in str(error):
            failure = Failure(host, FailureKind.CRASHED, f"did not start: {str(error).strip().splitlines()[-1]}")
        elif self.is_lost(host) and host not in self.extra_hosts:
            self._kill_actor(host)  # Ray placed it on the lost node again, before it noticed the loss
            self._send_function(host)
            return self._on_silence(host)
        else:
            return self._on_lost(host, "its node, or its Ray process, has gone")
        self._kill_actor(host)
        return WorkerStatus(outcome=failure)

    def _on_silence(self, host: int) -> WorkerStatus:
        waited = self.watchdogs[host].since_answer
        if self.placed.get(host):
            if waited > self.limits.frozen_seconds:
                return self._on_lost(host, "it does not answer")
        elif self.is_lost(host):
            if waited > self.limits.node_seconds and (self.needs_every_host or not self._has_host_left()):
                raise Interrupted(f"Host {host}'s node has not come back in {waited:.0f} s.", RESUME)
        elif waited > START_SECONDS and host not in self.extra_hosts:  # a lost host's bundle may have an extra's node
            if any(self.placed.values()):
                return self._on_lost(host, "it did not start")
            if not self.layout.local and len(self._suitable_nodes()) < self.layout.size.count:
                raise Interrupted("A node was lost while the job started.", RESUME)
            fix = f"Check with `ray status` that the nodes are up, and that no other job holds them. {RESUME}"
            raise JobError(f"Ray found no place for host {host} in {START_SECONDS} s.", fix)
        return WorkerStatus()

    def _has_host_left(self) -> bool:
        """Whether some host answers, or has not been silent for long."""
        recent = (self.watchdogs[host].since_answer <= self.limits.node_seconds for host in self.calls)
        return any(self.placed.values()) or any(recent)

    def _on_lost(self, host: int, why: str) -> WorkerStatus:
        self._kill_actor(host)
        self.placed[host] = False
        self.replaced.add(host)
        return WorkerStatus(outcome=Failure(host, FailureKind.LOST, f"was lost: {why}."))

    def _kill_actor(self, host: int) -> None:
        """Kills a host's actor, and with it the worker. The bundle takes a new actor only once that one has gone."""
        ray.kill(self.actors.pop(host))
        if host in self.placed:
            self.placed[host] = False

    def _actor_options(self, host: int) -> dict[str, Any]:
        resources = dict(self.layout.resources)
        strategy: object = PlacementGroupSchedulingStrategy(self.placement_group, host)
        if host in self.extra_hosts:
            strategy = NodeAffinitySchedulingStrategy(self.extra_hosts[host], soft=False)
        return {
            "num_cpus": resources.pop("CPU"),
            "num_gpus": resources.pop("GPU", 0),
            "resources": resources,
            "scheduling_strategy": strategy,
        }

    def _suitable_nodes(self) -> list[dict[str, Any]]:
        """The live nodes that are large enough for a host."""
        needs = self.layout.resources.items()
        alive = [node for node in ray.nodes() if node["Alive"]]
        return [node for node in alive if all(node["Resources"].get(name, 0) >= amount for name, amount in needs)]


def _plural(amount: float, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount:g} {noun}s"
