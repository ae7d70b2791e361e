"""The back end: a `SliceAllocator` gets the slices, and a `Fleet` runs Ray on their hosts."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar

from pydantic import PrivateAttr
from upath import UPath

from graft.core.errors import InputError, JobError, Problems
from graft.core.extras import install_command
from graft.core.progress import warn
from graft.core.storage import is_local
from graft.launch.clusters.backend import Driver, Progress, Report, Shape, State, Workload
from graft.launch.clusters.ssh.fleet import Fleet, answering
from graft.launch.clusters.tpu import keys
from graft.launch.clusters.tpu.allocator import ADDRESS_FIX, PoolHistory, SliceAllocator
from graft.launch.clusters.tpu.choice import Decision, fastest, rank
from graft.launch.clusters.tpu.grant import Option, Pool
from graft.launch.clusters.tpu.settings import DEFAULT_USER, TpuSettings
from graft.launch.clusters.tpu.slices import Endpoint, Phase, Slice, SliceService, SliceSpec, slice_name
from graft.launch.regions import check_region
from graft.launch.ssh.install import Installation
from graft.launch.ssh.machine import Denied, Machine, Unreachable, path_option
from graft.launch.ssh.wheel import running_wheel
from graft.trainer.hardware import HELD_VARIABLE

PATIENCE_SECONDS = 180, 900  # in the queue for one size of a grant's line: at first, and at most
DEFAULT_ADDRESSES = 8  # Google's quota for a new project, in each region


@dataclass
class _Cluster:
    """What this process knows of one cluster."""

    allocator: SliceAllocator
    was_reached: bool = False
    silent_since: float | None = None
    faulty: list[Slice] = field(default_factory=list)
    has_keys: set[str] = field(default_factory=set)  # the identities of the slices whose host keys were fetched


class TpuCluster(TpuSettings):
    _clusters: dict[str, _Cluster] = PrivateAttr(default_factory=dict)
    _free_zones: dict[str, list[str]] = PrivateAttr(default_factory=dict)
    services: ClassVar[tuple[str, ...]] = ("gs",)

    def driver_variables(self) -> dict[str, str]:
        in_use = [each.pool for cluster in self._clusters.values() for each in cluster.allocator.in_use]
        pool = in_use[0] if in_use else self.options()[0].pool
        return {HELD_VARIABLE: f"tpu:{pool.type.chips_per_host}"}  # for hosts on which Ray finds no chips

    def usable_shapes(self, out: UPath) -> list[Shape]:
        return [shape for shape in self.shapes() if shape.zone in self._zones_near(out)]

    def check(self, places: list[UPath]) -> None:
        with Problems() as problems:
            with problems.checking():
                self.check_places(places)
            if self.controller == "local":  # else the key and the credentials are those of the controller's machine
                with problems.checking():
                    keys.public_key(self.ssh_key)
                with suppress(ConnectionError):  # which the controller waits out
                    self.names()

    def check_places(self, places: list[UPath]) -> None:
        if not self.internal_ips and self.host_count() > DEFAULT_ADDRESSES:
            need = f"The largest shape needs {self.host_count()} external addresses"
            warn(f"{need}, and a new project may use {DEFAULT_ADDRESSES} in a region. {ADDRESS_FIX}")
        with Problems() as problems:
            # Asked here, so that a running job can be stopped without it.
            if not (self.grant or self.reservation or "spot" in self.model_fields_set):
                cause = "The cluster file does not say whether the slice is spot or on demand."
                fix = "Add `spot: true` or `spot: false`, as your grant says. A slice outside it is billed."
                problems.add(cause, fix)
            for place in [] if self.allow_other_regions else places:
                with problems.checking():
                    check_region(place, self._zones_near(places[0]))
            for place in filter(is_local, places):
                cause = f"{place} is not in a bucket, and a slice's own disks go with it."
                if self.setup or self.python or self.runtime_version:
                    warn(f"{cause} Its hosts must mount that folder.")
                else:  # a plain image, which would show this only after days in the queue
                    problems.add(cause, "Use gs://BUCKET/FOLDER, or mount the folder on every host with `setup`.")

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        """Describes the largest shape of each line and zone. The requests for smaller ones differ only in the type."""
        largest: dict[tuple[str, str, bool], Option] = {}
        for option in self.options():
            largest.setdefault((option.pool.zone, option.pool.type.generation, option.pool.spot), option)
        requests: dict[str, str] = {}
        for option in largest.values():
            for index in range(option.count):
                spec = self.spec(name, "PUBLIC_KEY", False, slice_name(name, index), option.pool)
                kind = f"{'spot' if option.pool.spot else 'on-demand'} {option.pool.type}"
                which = f" ({kind}, {spec.name})" if self.grant or option.count > 1 else ""
                requests |= {title + which: text for title, text in self._service.describe(spec).items()}
        first = self.options()[0]
        hosts = tuple(Endpoint("", f"HOST_{index}_IP") for index in range(first.hosts))
        example = Slice(name, first.pool, Phase.READY, identity="ID", hosts=hosts)
        return requests | self._fleet_on(name, [example]).describe(driver)

    def names(self) -> list[str]:
        listed = [each for zone in self.all_zones() for each in self._service.requests(zone)]
        return sorted({each.cluster for each in listed if each.cluster})

    def assign(self, name: str, workload: Workload) -> None:
        cluster, zones = self._cluster(name), self._zones_near(workload.out)
        speeds = rank([option for option in self.options() if option.pool.zone in zones], workload)
        if not speeds:
            cause = f"The job fits no shape that the cluster file allows in {', '.join(zones)}."
            raise InputError(cause, "See `graft plan CONFIG --cluster FILE`.")
        allocator, cluster.silent_since, cluster.faulty = cluster.allocator, None, []
        allocator.speeds, allocator.members, allocator.is_persistent = speeds, workload.members, workload.persistent
        if not workload.persistent:  # so that an outage in another region does not hold the job up
            allocator.lines = [line for line in self.lines() if line.zones[0] in zones]

    def state(self, name: str) -> Report:
        allocator = self._cluster(name).allocator
        allocator.observe()
        if allocator.loss:
            return Report(State.ENDED, allocator.loss)
        if slices := self._working_slices(allocator):
            return self._report(name, slices, set_up=False)
        if not allocator.slices:
            return Report(State.ABSENT)
        is_coming = any(each.phase.is_live for each in allocator.slices.values())
        return Report(State.WAITING if is_coming else State.ENDED, _states(allocator))

    def up(self, name: str) -> Report:
        running_wheel()  # so that the slice gets the code as it is before days in the queue
        allocator = self._cluster(name).allocator
        allocator.observe()
        if allocator.loss:
            return Report(State.ENDED, allocator.loss)
        if allocator.is_persistent:
            self._keep_to_one_pool(allocator)
        decision = allocator.step(self._specs(name))
        if not allocator.members and decision.use:  # the set-up is the next step, so that it is not counted as queue
            allocator.members = [each.key for each in decision.use]
            return Report(State.WAITING, f"Got a {_shape(decision.use)}")
        if not allocator.members:
            is_granted = any(each.phase.is_billed or each.phase is Phase.STARTING for each in allocator.slices.values())
            return Report(State.WAITING, _waiting_for(allocator, decision), queued=not is_granted)
        pool = allocator.in_use[0].pool
        if allocator.is_persistent and any(each.pool != pool for each in allocator.slices.values()):
            return Report(State.WAITING, "Withdrawing the other requests")  # nothing would do so later
        return self._report(name, allocator.in_use, set_up=True)

    def improve(self, name: str, progress: Progress) -> str | None:
        allocator = self._cluster(name).allocator
        if len(self.options()) == 1:
            return None
        allocator.observe()
        if allocator.loss or not allocator.members:
            return None
        if allocator.is_persistent:
            self._keep_to_one_pool(allocator)
        progress = replace(progress, restart_seconds=self.restart_seconds or progress.restart_seconds)
        better = allocator.step(self._specs(name), progress).use
        if better == allocator.in_use:
            return None
        return f"A restart on {_shape(better)} pays, in place of {_shape(allocator.in_use)}."

    def driver_state(self, name: str, driver: Driver) -> Report:
        report = super().driver_state(name, driver)
        if report.state is State.RUNNING:
            self._cluster(name).allocator.vouch()
        return report

    def drop_lost(self, name: str) -> None:
        cluster = self._cluster(name)
        self._drop(name, [each for each in cluster.allocator.in_use if not each.phase.is_billed] + cluster.faulty)

    def drop_faulty(self, name: str, addresses: list[str]) -> None:
        cluster = self._cluster(name)
        slices = cluster.allocator.in_use
        named = [each for each in slices if any(host.internal_ip in addresses for host in each.hosts)]
        self._drop(name, named or cluster.faulty or slices)

    def down(self, name: str) -> None:
        self._cluster(name).allocator.release()
        keys.forget_cluster(name)

    def fleet(self, name: str) -> Fleet | None:
        allocator = self._cluster(name).allocator
        if not allocator.slices:
            allocator.observe()
        slices = self._working_slices(allocator)
        is_up = slices and not allocator.loss and all(each.phase is Phase.READY for each in slices)
        return self._fleet_on(name, slices) if is_up else None

    def _drop(self, name: str, slices: Sequence[Slice]) -> None:
        """Deletes these slices, and ends the driver and Ray on the others, which `up` will use again."""
        cluster = self._cluster(name)
        allocator, dropped = cluster.allocator, {each.key for each in slices}
        left = [each for each in allocator.in_use if each.key not in dropped and each.phase is Phase.READY]
        allocator.delete(slices)
        if left:
            self._fleet_on(name, left).down()
        allocator.members, cluster.faulty, cluster.silent_since = (), [], None

    def _report(self, name: str, slices: list[Slice], set_up: bool) -> Report:
        cluster, subject = self._cluster(name), slices[0] if len(slices) == 1 else f"The {_shape(slices)}"
        if repairing := [each for each in slices if each.phase is not Phase.READY]:
            for each in repairing:  # its hosts may come back with new keys
                keys.known_hosts(each).unlink(missing_ok=True)
                cluster.has_keys.discard(each.identity)
            return self._report_silence(cluster, repairing, f"{repairing[0]} {repairing[0].detail}")
        for each in slices:
            if each.identity not in cluster.has_keys:
                keys.trust(each, self._service.host_keys(each))
                cluster.has_keys.add(each.identity)
        fleet = self._fleet_on(name, slices)
        try:
            ray = fleet.up() if set_up else fleet.state()
        except Unreachable as error:
            silent = [each for each in slices if any(host.reached_at == error.machine for host in each.hosts)]
            if isinstance(error, Denied):
                cluster.has_keys -= {each.identity for each in silent or slices}
            report = self._report_silence(cluster, silent or slices, f"{subject} is up, but {error}")
            if report.faulty and set_up and not (cluster.was_reached or answering(fleet.machines)):
                # Another slice would fare no better.
                fix = "Open port 22 in the firewall. If OS Login is enforced, set `os_login`, `user` and `ssh_key`."
                raise JobError(report.detail, fix) from None
            return report
        cluster.was_reached, cluster.silent_since = True, None
        if ray.state is State.RUNNING:  # else only the head is known to answer
            cluster.faulty = []
        if set_up:
            cluster.allocator.vouch()
        members, hosts = tuple(each.key for each in slices), len(fleet.machines)
        # Never ENDED: `up` starts a lost Ray again.
        return Report(ray.state, f"{subject} is up. {ray.detail}", members=members, hosts=hosts)

    def _report_silence(self, cluster: _Cluster, slices: list[Slice], detail: str) -> Report:
        cluster.silent_since = cluster.silent_since or time.monotonic()
        if time.monotonic() - cluster.silent_since < self.limits.unreachable_seconds:
            return Report(State.WAITING, detail)
        cluster.faulty = slices
        return Report(State.ENDED, detail, faulty=True)

    def _working_slices(self, allocator: SliceAllocator) -> list[Slice]:
        """Returns the slices in use. A process that has not been told takes those that a job would have chosen."""
        billed = [each for each in allocator.slices.values() if each.phase.is_billed]
        return allocator.in_use or fastest(allocator.speeds, billed)

    def _keep_to_one_pool(self, allocator: SliceAllocator) -> None:
        """Lets a persistent cluster replace and add slices, but not trade those that it has for others."""
        ready = [each for each in allocator.slices.values() if each.phase is Phase.READY]
        if ready:
            pool = (allocator.in_use or fastest(allocator.speeds, ready) or ready)[0].pool
            speeds = {option: speed for option, speed in allocator.speeds.items() if option.pool == pool}
            if not speeds and any(option.pool == pool for option in self.options()):
                cause = f"{ready[0]} does not fit this job, or is in another region than its output."
                raise InputError(cause, "Release it with `graft cluster down`, and run this again.")
            allocator.speeds = speeds

    def _zones_near(self, out: UPath) -> list[str]:
        """Returns the zones that a job may use. Of a grant, those are the ones that reach its output for free."""
        if not self.grant or self.allow_other_regions:
            return self.all_zones()
        if str(out) not in self._free_zones:
            near = []
            for zone in self.all_zones():
                with suppress(InputError):
                    check_region(out, [zone])
                    near.append(zone)
            if not near:
                check_region(out, self.all_zones())  # which says why
            self._free_zones[str(out)] = near
        return self._free_zones[str(out)]

    def _cluster(self, name: str) -> _Cluster:
        if name not in self._clusters:
            limit = self.minutes_per_zone * 60
            first, longest = (min(seconds, limit) for seconds in PATIENCE_SECONDS) if self.grant else (limit, limit)
            history = PoolHistory(first, longest)
            speeds = rank(self.options(), None)
            allocator = SliceAllocator(self._service, name, self.lines(), speeds, history, is_shared=bool(self.grant))
            allocator.wrap_up_time = self.wrap_up_time
            allocator.is_persistent = True  # until a job says otherwise: `graft cluster up` has none
            self._clusters[name] = _Cluster(allocator)
        return self._clusters[name]

    def _specs(self, name: str) -> Callable[[str, Pool], SliceSpec]:
        return partial(self.spec, name, keys.public_key(self.ssh_key), self._cluster(name).allocator.is_persistent)

    def _fleet_on(self, name: str, slices: Sequence[Slice]) -> Fleet:
        machines = [self._machine(each, index) for each in slices for index in range(len(each.hosts))]
        return Fleet(name, machines, Installation(self.python, "tpu"), self.setup)

    def _machine(self, found: Slice, index: int) -> Machine:
        host_keys = {
            "HostKeyAlias": keys.alias(found, index),
            "StrictHostKeyChecking": "accept-new",  # for a host that has published no key
            "CheckHostIP": "no",
            "UserKnownHostsFile": path_option(keys.known_hosts(found)),
        }
        login, host = self._login(self.user or DEFAULT_USER, self.ssh_key or str(keys.own_key())), found.hosts[index]
        return Machine(host.reached_at, host_keys | login, host.internal_ip)

    @cached_property
    def _service(self) -> SliceService:
        try:
            from graft.launch.clusters.tpu.api import QueuedResources
        except ImportError:
            fix = f"Run `{install_command('google-cloud-tpu', 'gcsfs')}`."
            raise InputError("The `tpu` back end needs google-cloud-tpu.", fix) from None
        return QueuedResources(self.project, self.endpoint)


def _shape(slices: Sequence[Slice]) -> str:
    return f"{Option(slices[0].pool, len(slices)).target} in {slices[0].pool.zone}"


def _states(allocator: SliceAllocator) -> str:
    return ". ".join(f"{each} {each.detail}" for each in allocator.slices.values())


def _waiting_for(allocator: SliceAllocator, decision: Decision) -> str:
    if asked := decision.create:
        shapes = [f"{Option(pool, asked.count(pool)).target} in {pool.zone}" for pool in dict.fromkeys(asked)]
        return f"Asked for a {', and a '.join(shapes)}"
    if allocator.slices:
        return _states(allocator)
    reasons = allocator.refusal_reasons()
    if allocator.others:
        reasons = f"Other requests of the project hold chips of the grant. {reasons}".strip()
    return f"No slice yet. {reasons}".strip()
