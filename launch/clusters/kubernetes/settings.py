"""The keys of a Kubernetes cluster file."""

import math
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from graft.core.config import Config, Size
from graft.launch.clusters.backend import Shape
from graft.launch.clusters.gpus import GpuNodes
from graft.launch.clusters.kubernetes.patch import check_patch

_GKE_NAMES = {"v4": "tpu-v4-podslice", "v5e": "tpu-v5-lite-podslice", "v5p": "tpu-v5p-slice", "v6e": "tpu-v6e-slice"}
_TWO_DIMENSIONAL = ("v5e", "v6e")
_GKE_GPU_LABEL = "cloud.google.com/gke-accelerator"
_GKE_GPUS = {
    "nvidia-tesla-a100": "a100-40gb",
    "nvidia-a100-80gb": "a100",
    "nvidia-h100-80gb": "h100",
    "nvidia-h100-mega-80gb": "h100",
    "nvidia-h200-141gb": "h200",
    "nvidia-b200": "b200",
}
GIB = 2**30
ACCELERATOR_DISK, PLAIN_DISK = 32 * GIB, 10 * GIB  # GKE Autopilot gives an ordinary pod 10 GiB at most

PodPatch = Annotated[dict[str, Any], AfterValidator(check_patch)]


class TpuSliceConfig(Config):
    type: Literal["v4", "v5e", "v5p", "v6e"]
    topology: str = Field(pattern=r"^[1-9][0-9]*(x[1-9][0-9]*){1,2}$")
    chips_per_host: PositiveInt | None = None

    @model_validator(mode="after")
    def _whole_hosts(self) -> Self:
        if self.topology.count("x") != (1 if self.type in _TWO_DIMENSIONAL else 2):
            raise ValueError(f"A {self.type} topology looks like {'4x4' if self.type in _TWO_DIMENSIONAL else '2x2x4'}")
        if self.chips % self.host_chips:
            raise ValueError(f"{self.topology} does not divide into hosts of {self.host_chips} chips")
        return self

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def host_chips(self) -> int:
        return self.chips_per_host or (self.chips if self.type in _TWO_DIMENSIONAL and self.chips <= 8 else 4)

    @property
    def selector(self) -> dict[str, str]:
        return {
            "cloud.google.com/gke-tpu-accelerator": _GKE_NAMES[self.type],
            "cloud.google.com/gke-tpu-topology": self.topology,
        }


class KubernetesSettings(GpuNodes):
    context: str | None = None
    namespace: str | None = None
    tpu: TpuSliceConfig | None = None
    cpus_per_node: PositiveInt = 8
    memory: Size = 32 * GIB  # of each node
    disk: Size | None = None
    head_memory: Size = 8 * GIB
    head_disk: Size = PLAIN_DISK
    spot: bool = False
    save_seconds: PositiveInt = 120
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[dict[str, Any]] = Field(default_factory=list)
    labels: dict[str, str] = Field(default_factory=dict)
    image: str = Field(default_factory=lambda: f"python:{sys.version_info.major}.{sys.version_info.minor}")
    service_account: str | None = None
    volumes: dict[Annotated[str, Field(pattern="^/")], str] = Field(default_factory=dict)  # a claim for each path
    pod_patch: PodPatch = Field(default_factory=dict)  # for the workers' pod template
    head_pod_patch: PodPatch = Field(default_factory=dict)
    allow_other_regions: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.tpu and {"nodes", "gpus_per_node"} & self.model_dump(exclude_defaults=True).keys():
            raise ValueError("With `tpu`, the topology decides the hosts. Remove `nodes` and `gpus_per_node`")
        return self

    @property
    def accelerators_per_pod(self) -> int:
        return self.tpu.host_chips if self.tpu else self.gpus_per_node

    @property
    def pod_disk(self) -> int:
        return self.disk or (ACCELERATOR_DISK if self.accelerators_per_pod else PLAIN_DISK)

    def shapes(self) -> list[Shape]:
        platform = None if self.pod_patch else "cpu"  # a patch may claim devices in its own way
        if self.accelerators_per_pod:
            platform = "tpu" if self.tpu else "gpu"
        hosts, gpus = self.host_count(), self.gpus_per_node or None
        return [Shape(self.target(), hosts, platform, self.memory, self.pod_disk, spot=self.spot, gpus_per_host=gpus)]

    def gpu_name(self) -> str | None:
        return self.gpu or _GKE_GPUS.get(self.node_selector.get(_GKE_GPU_LABEL, ""))

    def target(self) -> str | None:
        if self.tpu is None:
            return super().target()
        counted = 1 if self.tpu.type in _TWO_DIMENSIONAL else 2  # the others' names count cores
        return f"{self.tpu.type}-{self.tpu.chips * counted}"

    def host_count(self) -> int:
        return self.tpu.chips // self.tpu.host_chips if self.tpu else self.nodes
