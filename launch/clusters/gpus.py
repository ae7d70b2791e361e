"""The keys by which a scheduler's cluster file describes its GPU nodes."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from graft.launch.clusters.backend import Backend
from graft.trainer.topology import CHIPS


class GpuNodes(Backend):
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 0
    gpu: str | None = None  # which kind the nodes have, so that a launch can plan for it

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, name: str | None) -> str | None:
        known = [chip.name for chip in CHIPS.values() if chip.platform == "gpu"]
        if name is not None and name.lower() not in known:
            raise ValueError(f"Write one of {', '.join(known)}. For any other GPU, remove the key")
        return name and name.lower()

    @model_validator(mode="after")
    def _gpu_has_a_count(self) -> Self:
        if self.gpu and not self.gpus_per_node:
            raise ValueError("`gpu` only names the kind of GPU. Add `gpus_per_node`")
        return self

    def gpu_name(self) -> str | None:
        return self.gpu

    def target(self) -> str | None:
        name = self.gpu_name()
        return f"{self.nodes}x{name}-{self.gpus_per_node}" if name and self.gpus_per_node else None

    def host_count(self) -> int:
        return self.nodes
