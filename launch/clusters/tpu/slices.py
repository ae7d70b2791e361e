"""Gets one TPU slice, from the first zone that has it, and releases it.

The slice is found by its name, so nothing is recorded: a new process adopts whatever the last one asked for.
"""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from graft.core.errors import InputError, JobError
from graft.core.progress import note, warn
from graft.launch.clusters.backend import Report, State

OWNER_LABEL = "graft-cluster"  # its value is the slice's own name


@dataclass(frozen=True)
class SliceSpec:
    name: str
    accelerator: str
    runtime_version: str
    spot: bool
    labels: dict[str, str]
    metadata: dict[str, str]
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    external_ips: bool = True


class Phase(Enum):
    QUEUED = auto()
    STARTING = auto()  # past the queue, but its hosts are not up, or are being repaired
    READY = auto()
    LOST = auto()  # the service took it back
    REMOVED = auto()  # someone stopped or deleted it
    FAILED = auto()


@dataclass
class ZoneRefusal(Exception):
    reason: str
    permanent: bool  # asking the same zone again cannot help


@dataclass(frozen=True)
class Endpoint:
    internal_ip: str
    external_ip: str


@dataclass(frozen=True)
class Slice:
    zone: str
    phase: Phase
    detail: str
    ours: bool  # it has graft's label
    accelerator: str
    age: float  # seconds since it was asked for
    refusal: ZoneRefusal | None = None  # why it FAILED
    identity: str = ""  # differs between two slices of one name
    hosts: tuple[Endpoint, ...] = ()
    healthy: bool = True


class SliceService(Protocol):
    """A service that provides TPU slices. It raises ConnectionError for a transient failure."""

    def names(self, zone: str) -> list[str]:
        """Lists the slices that have graft's label."""

    def find(self, zone: str, name: str) -> Slice | None: ...

    def create(self, zone: str, spec: SliceSpec) -> None:
        """Requests a slice; asking twice makes one. Raises ZoneRefusal only if no slice will come of it."""

    def delete(self, zone: str, name: str, even_if_started: bool) -> None:
        """Requests the deletion, which the service may decline for the moment."""

    def describe(self, zone: str, spec: SliceSpec) -> dict[str, str]: ...


PAUSE_SECONDS = 60  # before a zone that refused is asked again
POLL_SECONDS = 5
_PREFERRED = [Phase.READY, Phase.STARTING, Phase.QUEUED]


@dataclass
class SliceAllocator:
    service: SliceService
    name: str
    zones: list[str]  # the next to be asked comes first
    seconds_per_zone: float  # spent in one zone's queue, if there is another zone
    held: bool = False  # this process has seen the slice alive, and has not given it up
    leaving: set[str] = field(default_factory=set)  # the zones in which this process is deleting it
    refusals: dict[str, tuple[float, ZoneRefusal]] = field(default_factory=dict)

    def current(self) -> Slice | None:
        """Returns the slice that is nearest to ready, and changes nothing."""
        return self._best(self._find())

    def advance(self, spec: SliceSpec) -> Slice | Report:
        """Takes one step towards a slice. Returns a report while there is none."""
        found = self._find()
        if foreign := [other.zone for other in found if not other.ours]:
            cause = f"A queued resource named {self.name} exists in {foreign[0]}, and graft did not make it."
            raise InputError(cause, "Delete it, or use another name: a job's comes from its output folder.")
        best = self._best(found)
        if best and (best.refusal or self._has_queued_too_long(best)):
            self._move_last(best.zone, best.refusal)
            self.held, best = False, None
        for other in found:
            if other is not best:  # given up, or asked for by a process that was killed as it did so
                self.leaving.add(other.zone)
                self.service.delete(other.zone, self.name, even_if_started=other.phase is not Phase.QUEUED)
        if found:
            return best or Report(State.WAITING, f"Withdrawing the request in {found[0].zone}")
        return self._ask(spec)

    def release(self) -> None:
        """Deletes the slice, and returns once it has gone, since a dead slice holds quota too."""
        self.held, announced = False, set()
        while found := [other for other in self._find() if other.ours]:
            for other in found:
                self.leaving.add(other.zone)
                self.service.delete(other.zone, self.name, even_if_started=True)
                if other.zone not in announced:
                    note(f"Deleting the slice {self.name} in {other.zone}.")
                elif other is found[-1]:
                    time.sleep(POLL_SECONDS)
                announced.add(other.zone)

    def _find(self) -> list[Slice]:
        found = [other for zone in self.zones if (other := self.service.find(zone, self.name))]
        # A request may leave the queue just as it is withdrawn, and is then worth keeping.
        self.leaving &= {other.zone for other in found if other.phase not in (Phase.STARTING, Phase.READY)}
        return found

    def _best(self, found: list[Slice]) -> Slice | None:
        kept = [other for other in found if other.ours and other.zone not in self.leaving]
        best = min(kept, key=lambda other: [*_PREFERRED, other.phase].index(other.phase), default=None)
        if self.held and (not best or best.phase is Phase.REMOVED):
            cause = f"Someone has stopped or deleted the slice {self.name}, so graft does not ask for another."
            raise JobError(cause, "Run the same command to resume on a new slice.")
        self.held = bool(best and best.phase in _PREFERRED)
        if best:
            self._move_first(best.zone)  # so that it wins a later tie
        return best

    def _has_queued_too_long(self, found: Slice) -> bool:
        other_zones = self._askable_zones() - {found.zone}
        return found.phase is Phase.QUEUED and found.age > self.seconds_per_zone and bool(other_zones)

    def _askable_zones(self) -> set[str]:
        """The zones that may be asked now."""
        now = time.monotonic()
        refusing = {zone for zone, (when, why) in self.refusals.items() if why.permanent or now - when < PAUSE_SECONDS}
        return set(self.zones) - refusing

    def _ask(self, spec: SliceSpec) -> Report:
        if zone := next((zone for zone in self.zones if zone in self._askable_zones()), None):
            self._move_first(zone)  # if the answer is lost, the same zone is asked again
            try:
                self.service.create(zone, spec)
                return Report(State.WAITING, f"Asked for a {spec.accelerator} in {zone}")
            except ZoneRefusal as refusal:
                self._move_last(zone, refusal)
        reasons = "; ".join(f"{zone}: {why.reason.rstrip('.')}" for zone, (_, why) in sorted(self.refusals.items()))
        if sum(why.permanent for _, why in self.refusals.values()) == len(self.zones):
            fix = "Check `accelerator`, `spot` and `zones` against your grant or quota."
            raise InputError(f"No zone will give a {spec.accelerator}. {reasons}.", fix)
        return Report(State.WAITING, f"No {spec.accelerator} yet. {reasons}")

    def _move_first(self, zone: str) -> None:
        self.zones.sort(key=lambda other: other != zone)

    def _move_last(self, zone: str, refusal: ZoneRefusal | None) -> None:
        self.zones.sort(key=lambda other: other == zone)
        if refusal:
            self.refusals[zone] = time.monotonic(), refusal
            if refusal.permanent and len(self.zones) > 1:
                warn(f"{zone} will not be asked again: {refusal.reason}")
