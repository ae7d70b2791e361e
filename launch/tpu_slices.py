"""Places hosts on TPU slices. A slice's hosts can only train all together."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from graft.core.errors import InputError
from graft.trainer.hardware import single_host_tpu_env

SLICE_NAME, WORKER_ID = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
MEGASCALE_PORT = "8081"


@dataclass(frozen=True)
class SlicePlacement:
    """Host i is the i-th of the slices' nodes, in libtpu's order. Without slices, hosts may be anywhere."""

    nodes: list[tuple[str, int]]  # each node's slice and worker id
    count: int  # how many of them the job takes
    chips: float  # of each

    def selectors(self) -> list[dict[str, str]] | None:
        """The node labels that each host's bundle asks for."""
        return [{SLICE_NAME: name, WORKER_ID: str(worker)} for name, worker in self.nodes[: self.count]] or None

    def check_whole(self) -> None:
        """Refuses a job that takes only a part of a slice."""
        names = [name for name, _ in self.nodes]
        if self.count < len(names) and names[self.count] == names[self.count - 1]:
            name = names[self.count]
            size = names.count(name)
            cause = f"The job takes only some of the {size} hosts of the TPU slice {name}, and training needs them all."
            raise InputError(cause, f"Leave out --hosts, or make it a multiple of {size}.")

    def single_host_env(self) -> dict[str, str]:
        """The variables of a host that works without the rest of its slice."""
        is_multi_host = any(worker > 0 for _, worker in self.nodes)
        return single_host_tpu_env(4) if self.chips == 4 and is_multi_host else {}

    def multislice_env(self, host: int, coordinator: str) -> dict[str, str]:
        """The variables by which several slices find each other."""
        names = sorted({name for name, _ in self.nodes[: self.count]})
        if len(names) < 2:
            return {}
        return {
            "MEGASCALE_COORDINATOR_ADDRESS": coordinator,
            "MEGASCALE_PORT": MEGASCALE_PORT,
            "MEGASCALE_NUM_SLICES": str(len(names)),
            "MEGASCALE_SLICE_ID": str(names.index(self.nodes[host][0])),
        }


def find_slices(nodes: list[dict[str, Any]], count: int, chips: float) -> SlicePlacement:
    """Places `count` hosts, each with that many `chips`, on the nodes that `ray.nodes()` lists."""
    labels = [node["Labels"] for node in without_partial_slices(nodes) if node["Resources"].get("TPU") == chips]
    found = {(node[SLICE_NAME], int(node[WORKER_ID])) for node in labels if {SLICE_NAME, WORKER_ID} <= node.keys()}
    return SlicePlacement(sorted(found) if chips and len(found) >= count else [], count, chips)


def without_partial_slices(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the live ones of `ray.nodes()`, less those of a slice that has fewer hosts than another."""
    alive = [node for node in nodes if node["Alive"]]
    sizes = Counter(node["Labels"][SLICE_NAME] for node in alive if SLICE_NAME in node["Labels"])
    partial = {name for name, size in sizes.items() if size < max(sizes.values())}
    return [node for node in alive if node["Labels"].get(SLICE_NAME) not in partial]
