"""The keys of `backend: tpu`, and the grant and the slices that they specify."""

import re
import time
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from graft.core.config import Config, as_list
from graft.launch.clusters.backend import Shape
from graft.launch.clusters.ssh.backend import OverSsh
from graft.launch.clusters.tpu.grant import GENERATIONS, Line, Option, Pool, SliceType, generation_name
from graft.launch.clusters.tpu.slices import OWNER_LABEL, SliceSpec
from graft.launch.clusters.tpu.startup import startup_script

DEFAULT_USER = "graft"
VALID_SECONDS = 6 * 3600  # of a request in the queue. The controller then asks again, if it is still there
_GENERATION_NAMES = ", ".join(GENERATIONS)

Zone = Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z0-9]+$")]
LabelKey = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}][\p{Ll}\p{Lo}\p{N}_-]*$", max_length=63)]
LabelValue = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}\p{N}_-]*$", max_length=63)]
Reservation = Annotated[str, Field(pattern=r"^(\w+/[^/\s]+/locations/[^/\s]+/reservations/)?[\w-]+$")]

_PLAIN_WORDS = {
    "project": "the project's ID, not its name",
    "zones": "zones as [us-central2-b]",
    "zone": "one zone, such as us-central2-b",
    "reservation": "the reservation's name, or its full path as projects/PROJECT/locations/ZONE/reservations/NAME",
}


def _in_plain_words(value: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError(f"Write {_PLAIN_WORDS[str(info.field_name)]}") from None


class GrantLine(Config):
    """One line of a grant, as its email gives it."""

    zone: Zone
    type: str
    chips: int = Field(ge=1, le=2**16)
    spot: bool
    reservation: Reservation | None = None

    _plain_words = field_validator("zone", "reservation", mode="wrap")(_in_plain_words)

    @field_validator("type")
    @classmethod
    def _a_generation(cls, name: str) -> str:
        if generation_name(name) not in GENERATIONS:
            raise ValueError(f"Write a generation with no size: {_GENERATION_NAMES}")
        return generation_name(name)

    @model_validator(mode="after")
    def _holds_a_slice(self) -> Self:
        if self.chips < (fewest := GENERATIONS[self.type].sizes[0]):
            raise ValueError(f"The smallest {self.type} slice has {fewest} chips")
        return self


class TpuSettings(OverSsh):
    project: str = Field(pattern=r"^[a-z0-9][a-z0-9.:-]*$")
    zones: Annotated[list[Zone], BeforeValidator(as_list), Field(min_length=1)] | None = None
    accelerator: str | None = None
    spot: bool = False
    grant: Annotated[list[GrantLine], BeforeValidator(as_list), Field(min_length=1, max_length=64)] | None = None
    reservation: Reservation | None = None
    minutes_per_zone: PositiveFloat = 60
    restart_seconds: PositiveFloat | None = None
    allow_other_regions: bool = False
    runtime_version: str | None = None
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    internal_ips: bool = False
    labels: dict[LabelKey, LabelValue] = Field(default_factory=dict, max_length=63)
    os_login: bool = False
    endpoint: str = Field("https://tpu.googleapis.com", pattern=r"^https?://[^/\s]+$")

    _plain_words = field_validator("project", "zones", "reservation", mode="wrap")(_in_plain_words)

    @field_validator("accelerator")
    @classmethod
    def _as_the_api_names_it(cls, accelerator: str | None) -> str | None:
        if accelerator is None:
            return None
        count, slice_type = _parse_accelerator(accelerator)
        return f"{count}x{slice_type.api_name}" if count > 1 else slice_type.api_name

    @model_validator(mode="after")
    def _has_a_login(self) -> Self:
        if self.os_login and not (self.user and self.ssh_key):
            raise ValueError("With `os_login`, give the `user` and `ssh_key` of your OS Login profile")
        return self

    @model_validator(mode="after")
    def _says_what_may_be_used(self) -> Self:
        if self.grant and (beside := sorted({"accelerator", "zones", "spot"} & self.model_fields_set)):
            raise ValueError(f"Remove `{'`, `'.join(beside)}`: each line of `grant` says its zone, type and kind")
        if not self.grant and not (self.accelerator and self.zones):
            raise ValueError("Give `accelerator` and `zones`, or a `grant`")
        lines = self.lines()
        if len({(line.zones, line.generation, line.spot) for line in lines}) < len(lines):
            raise ValueError("Two lines of `grant` have the same zone, type and kind. Write them as one")
        if any(line.spot and line.reservation for line in lines) or (self.reservation and all(x.spot for x in lines)):
            raise ValueError("A `reservation` holds on-demand slices. Set `spot: false`, or remove it")
        if self.runtime_version and len({line.generation for line in lines}) > 1:
            raise ValueError("Remove `runtime_version`: one image cannot serve the several types of the `grant`")
        return self

    def lines(self) -> list[Line]:
        """Returns the grant. A file with one `accelerator` is a grant of one line."""
        if self.grant:
            return [
                Line((x.zone,), x.type, x.chips, x.spot, x.reservation or (None if x.spot else self.reservation))
                for x in self.grant
            ]
        assert self.accelerator and self.zones
        count, slice_type = _parse_accelerator(self.accelerator)
        zones, chips = tuple(dict.fromkeys(self.zones)), slice_type.chips
        return [Line(zones, slice_type.generation, count * chips, self.spot, self.reservation, chips)]

    def options(self) -> list[Option]:
        return [option for line in self.lines() for option in line.options()]

    def all_zones(self) -> list[str]:
        return list(dict.fromkeys(zone for line in self.lines() for zone in line.zones))

    def shapes(self) -> list[Shape]:
        return [option.to_shape() for option in self.options()]

    def target(self) -> str | None:
        return None if self.grant else self.options()[0].target

    def host_count(self) -> int:
        """The hosts of the largest shape."""
        return max(option.hosts for option in self.options())

    def spec(self, cluster: str, public_key: str, persistent: bool, name: str, pool: Pool) -> SliceSpec:
        generation = GENERATIONS[pool.type.generation]
        url = f"{self.endpoint}/v2/projects/{self.project}/locations/{pool.zone}/queuedResources/{name}"
        script = startup_script(url, generation.needs_huge_pages, self.release_time, persistent)
        # With OS Login on for the project, a VM would ignore the keys in its metadata.
        login = {"enable-oslogin": "FALSE", "ssh-keys": f"{self.user or DEFAULT_USER}:{public_key}"}
        return SliceSpec(
            name=name,
            pool=pool,
            runtime_version=self.runtime_version or generation.runtime_version,
            labels=self.labels | {OWNER_LABEL: cluster},
            metadata=({"enable-oslogin": "TRUE"} if self.os_login else login) | {"startup-script": script},
            valid_seconds=int(max(1, min(VALID_SECONDS, self.release_time - time.time()))),
            reservation=next(line.reservation for line in self.lines() if line.holds(pool)),
            network=self.network,
            subnetwork=self.subnetwork,
            service_account=self.service_account,
            external_ips=not self.internal_ips,
        )


def _parse_accelerator(accelerator: str) -> tuple[int, SliceType]:
    """Returns the number of slices, and their type."""
    match = re.fullmatch(r"(?:([1-9]\d?)x)?(.+)", accelerator.lower())
    if not match or not (slice_type := SliceType.parse(match[2])):
        raise ValueError(
            f"Write a generation ({_GENERATION_NAMES}) and a size, as in v4-32, or 2xv6e-32 for two slices"
        )
    count = int(match[1] or 1)
    if count > 1 and not GENERATIONS[slice_type.generation].has_multislice:
        raise ValueError(f"Write one slice: those of {slice_type.generation} cannot train together")
    return count, slice_type
