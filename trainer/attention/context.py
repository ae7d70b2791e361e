"""Shares causal attention evenly among the devices of the `context` axis.

A late query sees more keys than an early one. So the sequence is cut into two chunks for each device, and device i
attends with chunk i from the start and chunk i from the end (Llama 3, arXiv:2407.21783, section 3.3.2).
Outside attention the tokens stay in their own order, so positions, documents and targets need no reordering.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class ContextSplit:
    """A sequence of `length` tokens on `shards` devices. The methods that take arrays run inside a `shard_map`."""

    length: int
    shards: int = 1

    def order(self) -> np.ndarray:
        """Returns the queries' indices in the sequence, device after device, once they are balanced."""
        indices = np.arange(self.length, dtype=np.int32)
        if self.shards == 1:
            return indices
        chunks = sorted(range(2 * self.shards), key=lambda chunk: (self._device_of(chunk), chunk % 2))
        return indices.reshape(2 * self.shards, -1)[chunks].ravel()

    def own(self, array: Array | np.ndarray, axis: int = 0) -> Array:
        """Returns this device's part of an array that holds every device's, one after another."""
        if self.shards == 1:
            return jnp.asarray(array)
        size = array.shape[axis] // self.shards
        return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index("context") * size, size, axis)

    def balance(self, x_BS: Array) -> Array:
        """Trades this device's two neighbouring chunks for an early and a late one."""
        return self._exchange(x_BS, direction=1)

    def restore(self, x_BS: Array) -> Array:
        """Undoes `balance`."""
        return self._exchange(x_BS, direction=-1)

    def _device_of(self, chunk: int) -> int:
        return min(chunk, 2 * self.shards - 1 - chunk)

    def _exchange(self, x_BS: Array, direction: int) -> Array:
        # Each device gets one even and one odd chunk, so the move of each half is a permutation of the devices.
        halves = []
        for odd, half in enumerate(jnp.split(x_BS, 2, axis=1)):
            moves = [(device, self._device_of(2 * device + odd))[::direction] for device in range(self.shards)]
            halves.append(jax.lax.ppermute(half, "context", moves))
        return jnp.concatenate(halves, axis=1)
