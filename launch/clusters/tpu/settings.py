"""The keys of `backend: tpu`, and the slice that they specify."""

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

from graft.core.config import as_list
from graft.launch.clusters.ssh.backend import OverSsh
from graft.launch.clusters.tpu.slices import OWNER_LABEL, SliceSpec

RUNTIME_VERSIONS = {
    **dict.fromkeys(["v2", "v3", "v4"], "tpu-ubuntu2204-base"),
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
COUNTED_IN_CHIPS = ("v5litepod", "v6e")  # the others' names count cores, two to a chip
DEFAULT_USER = "graft"

Zone = Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z0-9]+$")]
LabelKey = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}][\p{Ll}\p{Lo}\p{N}_-]*$", max_length=63)]
LabelValue = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}\p{N}_-]*$", max_length=63)]


class TpuSettings(OverSsh):
    project: str = Field(pattern=r"^[a-z0-9][a-z0-9.:-]*$")
    zones: Annotated[list[Zone], BeforeValidator(as_list), Field(min_length=1)]
    accelerator: str
    spot: bool = False
    minutes_per_zone: PositiveFloat = 60
    allow_other_regions: bool = False
    runtime_version: str | None = None
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    internal_ips: bool = False
    labels: dict[LabelKey, LabelValue] = Field(default_factory=dict, max_length=63)
    os_login: bool = False
    endpoint: str = Field("https://tpu.googleapis.com", pattern=r"^https?://[^/\s]+$")

    @field_validator("project", "zones", mode="wrap")
    @classmethod
    def _in_plain_words(cls, value: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return check(value)
        except ValidationError:
            wanted = "the project's ID, not its name" if info.field_name == "project" else "zones as [us-central2-b]"
            raise ValueError(f"Write {wanted}") from None

    @field_validator("accelerator")
    @classmethod
    def _as_the_api_names_it(cls, accelerator: str) -> str:
        family, _, size = accelerator.lower().replace("v5e", "v5litepod").partition("-")
        if family not in RUNTIME_VERSIONS or not size.isdecimal() or not int(size):
            raise ValueError("Write a generation (v2, v3, v4, v5e, v5p or v6e) and a size, as in v4-32")
        return f"{family}-{int(size)}"

    @model_validator(mode="after")
    def _has_a_login(self) -> Self:
        if self.os_login and not (self.user and self.ssh_key):
            raise ValueError("With `os_login`, give the `user` and `ssh_key` of your OS Login profile")
        return self

    def target(self) -> str:
        return self.accelerator

    def host_count(self) -> int:
        family, _, size = self.accelerator.partition("-")
        return 1 if int(size) <= 8 else int(size) // (4 if family in COUNTED_IN_CHIPS else 8)

    def chips_per_host(self) -> int:
        family, _, size = self.accelerator.partition("-")
        return max(1, int(size) // (1 if family in COUNTED_IN_CHIPS else 2) // self.host_count())

    def spec(self, name: str, public_key: str) -> SliceSpec:
        # With OS Login on for the project, a VM would ignore the keys in its metadata.
        login = {"enable-oslogin": "FALSE", "ssh-keys": f"{self.user or DEFAULT_USER}:{public_key}"}
        return SliceSpec(
            name=name,
            accelerator=self.accelerator,
            runtime_version=self.runtime_version or RUNTIME_VERSIONS[self.accelerator.partition("-")[0]],
            spot=self.spot,
            labels=self.labels | {OWNER_LABEL: name},
            metadata={"enable-oslogin": "TRUE"} if self.os_login else login,
            network=self.network,
            subnetwork=self.subnetwork,
            service_account=self.service_account,
            external_ips=not self.internal_ips,
        )
