"""Accelerators by their published figures, and targets such as v5e-16."""

import re
from dataclasses import dataclass

from graft.core.errors import InputError

GIB = 2**30
GPU_MEMORY_SHARE = 0.92  # graft lets JAX take this much of a GPU; the rest is for the driver and NCCL


@dataclass(frozen=True)
class Chip:
    """One JAX device's figures."""

    name: str
    platform: str
    memory: float  # bytes that a program can use
    flops: float | None  # dense bfloat16
    kind: str = ""  # a pattern for JAX's `device_kind`
    counted: int = 1  # how much of a target's number one device is: v4-32 counts cores, and has 16 devices
    has_bfloat16: bool = True
    has_fused_attention: bool = True
    generation: str = ""  # of a TPU, such as v6e
    compute_capability: float = 0  # of a GPU
    per_node: int = 8  # GPUs that share fast links, unless a target says otherwise
    # The tokens of a microbatch, for each device, whose arithmetic takes as long as FSDP's traffic: FLOPs / bandwidth.
    min_tokens: float = 1000


@dataclass(frozen=True)
class Topology:
    """All the devices of a run. The links between TPU slices, and between GPU nodes, are slow."""

    chip: Chip
    devices: int
    slices: int = 1  # only `data` can cross them
    nodes: int = 1  # any axis can cross them

    @property
    def islands(self) -> int:
        """The number of groups of devices that have fast links inside, and slow ones between them."""
        return self.slices * self.nodes

    @property
    def target(self) -> str:
        """The name that `parse_target` reads."""
        one = f"{self.chip.name}-{self.devices // self.islands * self.chip.counted}"
        return f"{self.islands}x{one}" if self.islands > 1 else one


def _tpu(name: str, gib: float, flops: float, kind: str, min_tokens: float, counted: int = 1) -> Chip:
    has_splash = name not in ("v2", "v3")
    return Chip(name, "tpu", gib * GIB, flops, kind, counted, True, has_splash, generation=name, min_tokens=min_tokens)


def _gpu(name: str, gib: float, flops: float, kind: str, capability: float, link: float, per_node: int = 8) -> Chip:
    """`link` is the bytes a second that one GPU can send to the others of its node."""
    memory, tokens = GPU_MEMORY_SHARE * gib * GIB, flops / link
    return Chip(name, "gpu", memory, flops, kind, compute_capability=capability, per_node=per_node, min_tokens=tokens)


# On v2 and v3 each of a chip's two cores is a device of its own, with half of the chip's figures.
# The first pattern that matches a `device_kind` wins.
CHIPS = {
    chip.name: chip
    for chip in (
        _tpu("v2", 7.48, 22.5e12, "TPU v2", 1000),
        _tpu("v3", 15.48, 61.5e12, "TPU v3", 1000),
        _tpu("v4", 30.75, 275e12, "TPU v4$", 1000, counted=2),
        _tpu("v5e", 15.75, 197e12, "TPU v5( lite|e)", 2200),
        _tpu("v5p", 95, 459e12, "TPU v5p?$", 850, counted=2),
        _tpu("v6e", 31.25, 918e12, "TPU v6( lite|e)", 5100),
        _gpu("a100-40gb", 39.4, 312e12, "A100.*40GB", 8.0, 300e9),
        _gpu("a100", 79.1, 312e12, "A100", 8.0, 300e9),
        _gpu("h100-pcie", 79.1, 756e12, "H100 PCIe", 9.0, 64e9),
        _gpu("h100", 79.1, 989e12, "H100", 9.0, 450e9),
        _gpu("gh200", 95, 989e12, "GH200", 9.0, 450e9, per_node=4),
        _gpu("h200", 139.7, 989e12, "H200", 9.0, 450e9),
        _gpu("b200", 178.3, 2250e12, "B200", 10.0, 900e9),
    )
}


def chip_of_kind(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)


def parse_target(target: str) -> Topology:
    """Parses `v5e-16` or `h100-8`. `2xv5e-256` is two slices, and `2xh100-8` two nodes, as is `h100-16`."""
    text = target.lower().replace("v5litepod", "v5e")
    match = re.fullmatch(r"(?:([1-9]\d{0,3})x)?(.+?)(?:-([1-9]\d{0,4}))?", text)
    if not match or not (chip := CHIPS.get(match[2])) or int(match[3] or 1) % chip.counted:
        fix = f"Write a chip and its number, as in v5e-16, v4-32 or h100-8. The chips are: {', '.join(CHIPS)}."
        raise InputError(f"`{target}` is not a target that graft knows.", fix)
    count, each = int(match[1] or 1), int(match[3] or 1) // chip.counted
    if chip.platform == "tpu":
        return Topology(chip, count * each, slices=count)
    if not match[1] and each % chip.per_node == 0:
        return Topology(chip, each, nodes=each // chip.per_node)
    return Topology(chip, count * each, nodes=count)
