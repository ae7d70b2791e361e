"""Gathers a weight inside a `shard_map`, so that its gradient is reduce-scattered.

A weight that entered whole would have its whole gradient summed on every device.
"""

from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import PartitionSpec as P

from graft.models.params import Axis, Param, Role
from graft.trainer.sharding import param_spec


class WeightGather(NamedTuple):
    in_spec: P  # for the `shard_map`
    mesh_axes: list[tuple[str, ...]]  # to gather each dimension over

    def __call__(self, shard: Array) -> Array:
        for dimension, axes in enumerate(self.mesh_axes):
            if axes:
                shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
        return shard


def plan_gather(shape: tuple[int, ...], axes: tuple[Axis, ...], in_use: P) -> WeightGather:
    """Plans the way from a parameter's sharding between uses to `in_use`."""
    at_rest = param_spec(Param("weight", shape, axes, Role.PROJECTION), jax.sharding.get_abstract_mesh())
    kept = _axes_by_dimension(in_use, len(shape))
    gathered = [
        tuple(axis for axis in dimension if all(axis not in other for other in kept))
        for dimension in _axes_by_dimension(at_rest, len(shape))
    ]
    return WeightGather(P(*(first + rest or None for first, rest in zip(kept, gathered, strict=True))), gathered)


def _axes_by_dimension(spec: P, ndim: int) -> list[tuple[str, ...]]:
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]
