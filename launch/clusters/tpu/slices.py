"""A TPU slice as graft sees it, and the service that provides slices."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from graft.launch.clusters.tpu.grant import Pool

OWNER_LABEL = "graft-cluster"  # its value is the cluster's name


def slice_name(cluster: str, index: int) -> str:
    return f"{cluster}-s{index}" if index else cluster


def is_slice_of(cluster: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(cluster)}(-s[1-9]\d*)?", name))


@dataclass(frozen=True)
class SliceSpec:
    name: str
    pool: Pool
    runtime_version: str
    labels: dict[str, str]
    metadata: dict[str, str]
    valid_seconds: int  # the request fails if it is still waiting after that long
    reservation: str | None = None
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    external_ips: bool = True


class Phase(Enum):
    """A slice's phases, from the nearest to being of use. It holds quota in all of them."""

    READY = auto()
    REPAIRING = auto()  # granted and billed, but its hosts are not up
    STARTING = auto()  # past the queue
    QUEUED = auto()
    ENDING = auto()  # the service is taking it down, and has not said why: it was preempted, or has failed to start
    LOST = auto()  # the service took it back
    REMOVED = auto()  # someone stopped or deleted it
    FAILED = auto()

    @property
    def is_billed(self) -> bool:
        return self in (Phase.READY, Phase.REPAIRING)

    @property
    def is_live(self) -> bool:
        return self.value <= Phase.QUEUED.value


@dataclass
class Refusal(Exception):
    reason: str
    permanent: bool  # asking for the same slice again cannot help
    of_addresses: bool = False  # the region's quota of external addresses is too small


@dataclass(frozen=True)
class Endpoint:
    internal_ip: str
    external_ip: str

    @property
    def reached_at(self) -> str:
        return self.external_ip or self.internal_ip


@dataclass(frozen=True)
class Slice:
    name: str
    pool: Pool
    phase: Phase
    detail: str = ""
    age: float = 0  # seconds since it was asked for
    refusal: Refusal | None = None  # why it FAILED, unless its request only expired
    identity: str = ""  # differs between two slices of one name
    hosts: tuple[Endpoint, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.pool.zone}/{self.name}"

    def __str__(self) -> str:
        return f"The {self.pool.type} {self.name} in {self.pool.zone}"


@dataclass(frozen=True)
class Listed:
    """A request, or a slice that was made without one, of anyone in the project."""

    name: str
    cluster: str | None  # None if graft did not make it
    pools: tuple[Pool, ...]  # one for each of its slices


class SliceService(Protocol):
    """A service that provides TPU slices. It raises ConnectionError for a transient failure."""

    def requests(self, zone: str) -> list[Listed]: ...

    def unqueued(self, zone: str) -> list[Listed]:
        """Lists the slices that were made without a request."""

    def find(self, zone: str, name: str, cluster: str) -> Slice | None:
        """Returns the slice, if it exists and graft made it for this cluster."""

    def host_keys(self, found: Slice) -> list[list[str]]:
        """Returns each host's public SSH keys, as far as the hosts have published them."""

    def create(self, spec: SliceSpec) -> None:
        """Requests a slice; asking twice makes one. Raises Refusal only if no slice will come of it."""

    def delete(self, found: Slice, even_if_started: bool) -> None:
        """Requests the deletion, which the service may decline for the moment."""

    def describe(self, spec: SliceSpec) -> dict[str, str]: ...
