"""Accelerators by their published figures, and targets such as v5e-16."""

import re
from dataclasses import dataclass

from graft.core.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    name: str
    platform: str
    memory: float  # bytes that a program can use, for each JAX device
    flops: float | None  # dense bfloat16, for each JAX device
    kind: str = ""  # a pattern for JAX's `device_kind`
    counted: int = 1  # how much of a target's number one device is: v4-32 counts cores, and has 16 devices
    has_bfloat16: bool = True
    has_fused_attention: bool = True


@dataclass(frozen=True)
class Topology:
    """All the devices of a run."""

    chip: Chip
    devices: int
    slices: int = 1


# On v2 and v3 each of a chip's two cores is a device of its own, with half of the chip's figures.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v2", "tpu", 7.48 * GIB, 22.5e12, "TPU v2", has_fused_attention=False),
        Chip("v3", "tpu", 15.48 * GIB, 61.5e12, "TPU v3", has_fused_attention=False),
        Chip("v4", "tpu", 30.75 * GIB, 275e12, "TPU v4$", counted=2),
        Chip("v5e", "tpu", 15.75 * GIB, 197e12, "TPU v5( lite|e)"),
        Chip("v5p", "tpu", 95 * GIB, 459e12, "TPU v5p?$", counted=2),
        Chip("v6e", "tpu", 31.25 * GIB, 918e12, "TPU v6( lite|e)"),
        # graft lets JAX take 92% of a GPU; the rest is for the driver and NCCL.
        Chip("a100-40gb", "gpu", 0.92 * 39.4 * GIB, 312e12, "A100.*40GB"),
        Chip("a100", "gpu", 0.92 * 79.1 * GIB, 312e12, "A100"),
        Chip("h100-pcie", "gpu", 0.92 * 79.1 * GIB, 756e12, "H100 PCIe"),
        Chip("h100", "gpu", 0.92 * 79.1 * GIB, 989e12, "H100"),
        Chip("h200", "gpu", 0.92 * 139.7 * GIB, 989e12, "H200"),
    )
}


def chip_of_kind(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)


def parse_target(target: str) -> Topology:
    """Parses `v5e-16`, `h100-8`, or `2xv5e-256` for two slices."""
    text = target.lower().replace("v5litepod", "v5e")
    match = re.fullmatch(r"(?:([1-9]\d?)x)?(.+?)(?:-([1-9]\d{0,4}))?", text)
    if not match or not (chip := CHIPS.get(match[2])) or int(match[3] or 1) % chip.counted:
        fix = f"Write a chip and its number, as in v5e-16, v4-32 or h100-8. The chips are: {', '.join(CHIPS)}."
        raise InputError(f"`{target}` is not a target that graft knows.", fix)
    slices = int(match[1] or 1)
    return Topology(chip, slices * int(match[3] or 1) // chip.counted, slices)
