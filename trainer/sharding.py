"""Maps logical axes to the axes of the device mesh.

data: whole copies of the model, at least one for each slice.  fsdp: each matrix is sharded, and gathered for use.
tensor: attention heads and the MLP's intermediate size, which stay sharded in use.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from graft.models.params import Axis, Param, Role

MESH_AXES = ("data", "fsdp", "tensor")

# The mesh axes that shard each logical axis in use. Those that a mesh lacks (expert, context) are left out.
RULES: dict[str, tuple[str, ...]] = {
    Axis.LAYER: (),
    Axis.EXPERT: ("expert",),
    Axis.VOCAB: ("tensor",),
    Axis.HIDDEN: (),
    Axis.HEADS: ("tensor",),
    Axis.KV_HEADS: ("tensor",),
    Axis.HEAD_DIM: (),
    Axis.MLP: ("tensor",),
    "batch": ("data", "fsdp", "expert"),
    "sequence": ("context",),
    "loss_sequence": ("context", "tensor"),  # in the loss, every device takes tokens of its own
    "lookup_batch": ("data", "expert"),
    "lookup_hidden": ("fsdp", "tensor"),
    "split_hidden": ("tensor",),
}
REPLICATED_ROLES = (Role.NORM, Role.BIAS)  # vectors, too small to be worth gathering
STACK_AXES = (Axis.LAYER, Axis.EXPERT)  # these count a parameter's matrices or vectors

Tree = TypeVar("Tree")


def logical_spec(axes: Sequence[str | None], mesh: Mesh | AbstractMesh) -> P:
    """Returns the sharding of an array in use. None marks a dimension that every device holds whole."""
    return P(*(_mesh_axes(axis, mesh) or None for axis in axes))


def param_spec(param: Param, mesh: Mesh | AbstractMesh) -> P:
    """Returns the sharding of a parameter between uses: its axes' rules, plus FSDP over each matrix's rows.

    Rows are contiguous in safetensors, so a host reads only its own. Rows that do not divide, as in an odd vocabulary,
    pass their mesh axes to the columns. A matrix that cannot be sharded is an error: it is never replicated.
    """
    if param.role in REPLICATED_ROLES:
        return P()
    *stack, rows, columns = (_mesh_axes(axis, mesh) for axis in param.axes)
    for spec in ([*stack, (*rows, "fsdp"), columns], [*stack, (), (*columns, *rows, "fsdp")]):
        shards = [math.prod(mesh.shape[axis] for axis in axes) for axes in spec]
        if all(size % count == 0 for size, count in zip(param.shape, shards, strict=True)):
            return P(*(axes or None for axes in spec))
    raise ValueError(f"{param.name} of shape {param.shape} cannot be sharded over the mesh {dict(mesh.shape)}")


def abstract_params(table: dict[str, Param], mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes and shardings of the float32 master weights."""
    return {
        name: jax.ShapeDtypeStruct(param.shape, np.float32, sharding=NamedSharding(mesh, param_spec(param, mesh)))
        for name, param in table.items()
    }


def is_sharded() -> bool:
    """Whether the function being traced runs on several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and mesh.size > 1


def compute_spec(*axes: str | None) -> P:
    """`logical_spec` on the mesh of the function being traced."""
    return logical_spec(axes, jax.sharding.get_abstract_mesh())


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the compiler to shard an array by these logical axes."""
    return jax.lax.with_sharding_constraint(array, compute_spec(*axes)) if is_sharded() else array


def constrain_like(array: jax.Array, param: Param) -> jax.Array:
    """Tells the compiler to shard an array, such as a gradient, as its parameter is sharded."""
    if not is_sharded():
        return array
    return jax.lax.with_sharding_constraint(array, param_spec(param, jax.sharding.get_abstract_mesh()))


def local_slices(sharding: NamedSharding, shape: tuple[int, ...]) -> dict[jax.Device, tuple[slice, ...]]:
    """Returns the part of an array that each of this host's devices holds."""
    return {device: index or () for device, index in sharding.addressable_devices_indices_map(shape).items()}


def batch_sharding(ndim: int, mesh: Mesh) -> NamedSharding:
    """Returns the sharding of [batch, sequence] or [microbatch, batch, sequence]."""
    return NamedSharding(mesh, logical_spec((None, "batch", "sequence")[-ndim:], mesh))


def global_batch(read: Callable[[Sequence[int]], Tree], first: int, shape: tuple[int, ...], mesh: Mesh) -> Tree:
    """Returns the sequences from number `first` on, as sharded arrays. Each host reads only those of its devices."""
    sharding = batch_sharding(len(shape), mesh)
    numbers = first + np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
    slices = local_slices(sharding, shape)
    local = np.unique([numbers[index[:-1]] for index in slices.values()])

    def to_devices(values: np.ndarray) -> jax.Array:
        shards = [
            jax.device_put(values[np.searchsorted(local, numbers[index[:-1]]), index[-1]], device)
            for device, index in slices.items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map(to_devices, read(local.tolist()))


def _mesh_axes(axis: str | None, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    return tuple(name for name in RULES[axis] if name in mesh.axis_names) if axis else ()
