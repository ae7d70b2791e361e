"""The back end: a `SliceAllocator` gets the slice, and a `Fleet` runs Ray on its hosts."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from pydantic import PrivateAttr
from upath import UPath

from graft.core.errors import InputError, JobError, Problems
from graft.core.extras import install_command
from graft.core.progress import warn
from graft.core.storage import is_local
from graft.launch.clusters.backend import Driver, Report, State
from graft.launch.clusters.ssh.fleet import Fleet
from graft.launch.clusters.tpu import keys
from graft.launch.clusters.tpu.settings import DEFAULT_USER, TpuSettings
from graft.launch.clusters.tpu.slices import Phase, Slice, SliceAllocator, SliceService
from graft.launch.regions import check_region
from graft.launch.ssh.install import Installation
from graft.launch.ssh.machine import Machine, Unreachable, path_option
from graft.launch.ssh.wheel import running_wheel
from graft.trainer.hardware import HELD_VARIABLE

UNREACHABLE_SECONDS = 900  # with hosts that do not answer, while the API says that they are up


@dataclass
class _Contact:
    """Whether this process has reached the hosts of one slice, and since when they have been silent."""

    reached: bool = False
    silent_since: float | None = None


class TpuCluster(TpuSettings):
    _allocators: dict[str, SliceAllocator] = PrivateAttr(default_factory=dict)
    _contacts: dict[str, _Contact] = PrivateAttr(default_factory=dict)
    services: ClassVar[tuple[str, ...]] = ("gs",)

    def driver_variables(self) -> dict[str, str]:
        return {HELD_VARIABLE: f"tpu:{self.chips_per_host()}"}  # for hosts on which Ray finds no chips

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
        with Problems() as problems:
            if "spot" not in self.model_fields_set:  # asked here, so that a running job can be stopped without it
                cause = "The cluster file does not say whether the slice is spot or on demand."
                problems.add(
                    cause, "Add `spot: true` or `spot: false`, as your grant says. A slice outside it is billed."
                )
            for place in [] if self.allow_other_regions else places:
                with problems.checking():
                    check_region(place, self.zones)
            for place in filter(is_local, places):
                cause = f"{place} is not in a bucket, and a slice's own disks go with it."
                if self.setup or self.python or self.runtime_version:
                    warn(f"{cause} Its hosts must mount that folder.")
                else:  # a plain image, which would show this only after days in the queue
                    problems.add(cause, "Use gs://BUCKET/FOLDER, or mount the folder on every host with `setup`.")

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        spec = self.spec(name, "PUBLIC_KEY")
        requests = {title: text for zone in self.zones for title, text in self._service.describe(zone, spec).items()}
        machines = [self._machine(name, f"HOST_{index}_IP", "", "ID", index) for index in range(self.host_count())]
        return requests | self._fleet_of(name, machines).describe(driver)

    def names(self) -> list[str]:
        return sorted({name for zone in self.zones for name in self._service.names(zone)})

    def state(self, name: str) -> Report:
        found = self._allocator(name).current()
        return self._report(name, found, set_up=False) if found else Report(State.ABSENT)

    def up(self, name: str) -> Report:
        running_wheel()  # so that the slice gets the code as it is before days in the queue
        found = self._allocator(name).advance(self.spec(name, keys.public_key(self.ssh_key)))
        if isinstance(found, Report):
            return found
        if found.accelerator != self.accelerator:
            cause = f"The slice {name} in {found.zone} is a {found.accelerator}, not a {self.accelerator}."
            raise InputError(cause, "Release it with `graft cluster down`, and run this again.")
        return self._report(name, found, set_up=True)

    def down(self, name: str) -> None:
        self._allocator(name).release()
        del self._allocators[name]
        keys.known_hosts(name).unlink(missing_ok=True)

    def fleet(self, name: str) -> Fleet | None:
        found = (self._service.find(zone, name) for zone in self._allocator(name).zones)
        return next((self._fleet_on(name, each) for each in found if each and each.phase is Phase.READY), None)

    def _report(self, name: str, found: Slice, set_up: bool) -> Report:
        subject = f"The {found.accelerator} {name} in {found.zone}"
        if found.phase is not Phase.READY:
            state = State.WAITING if found.phase in (Phase.QUEUED, Phase.STARTING) else State.ENDED
            return Report(state, f"{subject} {found.detail}")
        fleet, contact = self._fleet_on(name, found), self._contacts.setdefault(found.identity, _Contact())
        try:
            ray = fleet.up() if set_up else fleet.state()
        except Unreachable as error:
            return self._report_unreachable(contact, found, f"{subject} is up, but {error}", set_up)
        self._contacts[found.identity] = _Contact(reached=True)
        return Report(ray.state, f"{subject} is up. {ray.detail}")  # never ENDED: `up` starts a lost Ray again

    def _report_unreachable(self, contact: _Contact, found: Slice, detail: str, set_up: bool) -> Report:
        """Reports on silent hosts. Those that may be working, and are healthy by the API, are waited for."""
        contact.silent_since = contact.silent_since or time.monotonic()
        if time.monotonic() - contact.silent_since >= UNREACHABLE_SECONDS:
            if not found.healthy:
                return Report(State.ENDED, detail)
            if set_up and not contact.reached:
                fix = "Open port 22 in the firewall. If OS Login is enforced, set `os_login`, `user` and `ssh_key`."
                raise JobError(detail, fix)
        return Report(State.WAITING, detail)

    def _allocator(self, name: str) -> SliceAllocator:
        fresh = SliceAllocator(self._service, name, list(dict.fromkeys(self.zones)), self.minutes_per_zone * 60)
        return self._allocators.setdefault(name, fresh)

    def _fleet_on(self, name: str, found: Slice) -> Fleet:
        machines = [
            self._machine(name, host.external_ip or host.internal_ip, host.internal_ip, found.identity, index)
            for index, host in enumerate(found.hosts)
        ]
        return self._fleet_of(name, machines)

    def _fleet_of(self, name: str, machines: list[Machine]) -> Fleet:
        return Fleet(name, machines, Installation(self.python, "tpu"), self.setup)

    def _machine(self, name: str, reached_at: str, address: str, identity: str, index: int) -> Machine:
        host_keys = {
            "HostKeyAlias": f"tpu-{identity}-{index}",  # trusted at first sight, for as long as the slice lasts
            "StrictHostKeyChecking": "accept-new",
            "CheckHostIP": "no",
            "UserKnownHostsFile": path_option(keys.known_hosts(name)),
        }
        login = self._login(self.user or DEFAULT_USER, self.ssh_key or str(keys.own_key()))
        return Machine(reached_at, host_keys | login, address)

    @cached_property
    def _service(self) -> SliceService:
        try:
            from graft.launch.clusters.tpu.api import QueuedResources
        except ImportError:
            fix = f"Run `{install_command('google-cloud-tpu', 'gcsfs')}`."
            raise InputError("The `tpu` back end needs google-cloud-tpu.", fix) from None
        return QueuedResources(self.project, self.endpoint)
