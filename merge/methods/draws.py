"""Random numbers that depend only on a key and a position, so that no split of a tensor can change them."""

import numpy as np
from numpy import uint32

from graft.merge.methods.jit import kernel


@kernel
def fill_draws(key: np.uint64, start: int, draws: np.ndarray) -> None:
    """Uniform in [0, 1), for the positions from `start` on."""
    first, second = uint32(key), uint32(uint32(key >> np.uint64(32)) + uint32(start >> 32))
    position = uint32(start)
    for j in range(len(draws)):
        bits = _mix(uint32(_mix(uint32(position ^ first)) + second))
        position = uint32(position + 1)
        draws[j] = np.float32(np.int32(bits >> 8)) * np.float32(2.0**-24)


@kernel
def _mix(bits: uint32) -> uint32:
    """MurmurHash3's finalizer."""
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(0x85EBCA6B))
    bits = uint32(uint32(bits ^ (bits >> 13)) * uint32(0xC2B2AE35))
    return uint32(bits ^ (bits >> 16))
