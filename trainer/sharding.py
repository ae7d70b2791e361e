"""Maps logical axes to the axes of the device mesh.

data: whole copies of the model. Only this axis crosses slow links, between TPU slices or GPU nodes.
fsdp: sequences.  expert: sequences, and in an expert block the experts.  context: the tokens of each sequence.
tensor: attention heads and the MLP's intermediate size.
At rest, each matrix is sharded over every axis but data. For use it is gathered, except over tensor and expert.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from graft.models.params import Axis, Param, Role
from graft.trainer.compute import CAST_ROLES, gathers_embedding

MESH_AXES = ("data", "fsdp", "expert", "context", "tensor")  # those that need the fastest links come last
FSDP_AXES = ("fsdp", "expert", "context")  # these shard a matrix at rest only

# The mesh axes that shard each logical axis in use.
RULES: dict[str, tuple[str, ...]] = {
    Axis.LAYER: (),
    Axis.EXPERT: ("expert",),
    Axis.VOCAB: ("tensor",),
    Axis.HIDDEN: (),
    Axis.HEADS: ("tensor",),
    Axis.KV_HEADS: ("tensor",),
    Axis.HEAD_DIM: (),
    Axis.MLP: ("tensor",),
    Axis.OTHER: (),
    "batch": ("data", "fsdp", "expert"),
    "sequence": ("context",),
    "loss_sequence": ("context", "tensor"),  # in the loss, every device takes tokens of its own
    "lookup_batch": ("data",),
    "lookup_columns": ("tensor", *FSDP_AXES),
    "split_hidden": ("tensor",),
}
REPLICATED_ROLES = (Role.NORM, Role.BIAS, Role.OTHER, Role.BUFFER)  # vectors, too small to be worth gathering
STACK_AXES = (Axis.LAYER, Axis.EXPERT)  # these count a parameter's matrices or vectors

Tree = TypeVar("Tree")


def logical_spec(axes: Sequence[str | None], mesh: Mesh | AbstractMesh) -> P:
    """Returns the sharding of an array in use. None marks a dimension that every device holds whole."""
    return P(*(_mesh_axes(axis, mesh) or None for axis in axes))


def param_spec(param: Param, mesh: Mesh | AbstractMesh) -> P:
    """Returns the sharding of a parameter at rest: its axes' rules, plus FSDP over each matrix's rows.

    Rows are contiguous in safetensors, so a host reads only its own. Rows that do not divide, as in an odd vocabulary,
    pass their mesh axes to the columns. A matrix that cannot be sharded is an error, unless it is an adapter's.
    """
    if param.role in REPLICATED_ROLES or len(param.tensor_shape) < 2:
        return P()
    *stack, rows, columns = in_use = [_mesh_axes(axis, mesh) for axis in param.axes]
    fsdp = [name for name in FSDP_AXES if name in mesh.axis_names and not any(name in axes for axes in in_use)]
    for spec in ([*stack, (*rows, *fsdp), columns], [*stack, (), (*columns, *rows, *fsdp)]):
        shards = [math.prod(mesh.shape[axis] for axis in axes) for axes in spec]
        if all(size % count == 0 for size, count in zip(param.shape, shards, strict=True)):
            return P(*(axes or None for axes in spec))
    if param.axes[-2:] == (Axis.OTHER, Axis.OTHER):
        return P()
    raise ValueError(f"{param.name} of shape {param.shape} cannot be sharded over the mesh {dict(mesh.shape)}")


def abstract_params(table: dict[str, Param], mesh: Mesh, precision: str = "float32") -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes and shardings of weights. Frozen ones are held in the `precision` that they are used in."""

    def abstract(param: Param) -> jax.ShapeDtypeStruct:
        dtype = precision if param.role in CAST_ROLES else "float32"
        return jax.ShapeDtypeStruct(param.shape, dtype, sharding=NamedSharding(mesh, param_spec(param, mesh)))

    return {name: abstract(param) for name, param in table.items()}


def mesh_axes() -> tuple[str, ...]:
    """Returns the mesh axes of the function being traced, without those that a `shard_map` around it has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def axis_size(*names: str) -> int:
    """Returns over how many devices these axes spread the function being traced."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names if name in mesh_axes())


def is_sharded() -> bool:
    """Whether the function being traced runs on several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and bool(mesh_axes())


def shard_map(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Runs a function on each device's own shards."""
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=set(mesh_axes()), check_vma=False)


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


def gather_weight(weight: Array, param: Param) -> Array:
    """Gathers a parameter, or one layer of it, for use. Cast it first, so that fewer bytes move.

    Its gradient is reduce-scattered. A plain constraint would bind the gradient too, and so all-reduce it whole.
    """
    if not is_sharded():
        return weight
    at_rest = P(*param_spec(param, jax.sharding.get_abstract_mesh())[-weight.ndim :])
    return _gather(weight, at_rest, compute_spec(*param.axes[-weight.ndim :]) if len(at_rest) else P())


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(weight: Array, at_rest: P, in_use: P) -> Array:
    return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(weight, at_rest), in_use)


_gather.defvjp(
    lambda weight, at_rest, in_use: (_gather(weight, at_rest, in_use), None),
    lambda at_rest, in_use, _, grad: (jax.lax.with_sharding_constraint(grad, at_rest),),
)


def embed(embedding_VD: Array, tokens_BS: Array, dtype: DTypeLike) -> Array:
    """Looks tokens up in the master embedding.

    On a few devices, each takes some columns for all the tokens, so none needs the whole matrix or gradient.
    That work does not shrink with more devices, so on many, each gathers the matrix and takes only its own tokens.
    """
    if not is_sharded():
        return embedding_VD[tokens_BS].astype(dtype)
    columns, hidden_states = RULES["lookup_columns"], compute_spec("batch", "sequence")

    def by_columns(columns_VD: Array, tokens_BS: Array) -> Array:
        x_BSD = columns_VD[tokens_BS].astype(dtype)
        for name, split in (("context", 1), (("fsdp", "expert"), 0)):
            x_BSD = jax.lax.all_to_all(x_BSD, name, split, 2, tiled=True)
        return x_BSD

    def by_tokens(columns_VD: Array, tokens_BS: Array) -> Array:
        whole_VD = jax.lax.all_gather(columns_VD.astype(dtype), columns, axis=1, tiled=True)
        return whole_VD.astype(columns_VD.dtype)[tokens_BS].astype(dtype)  # a token's gradients add up in float32

    shards, matrix = axis_size(*columns), compute_spec(None, "lookup_columns")
    padding = -embedding_VD.shape[1] % shards
    if padding:
        return embed(jnp.pad(embedding_VD, ((0, 0), (0, padding))), tokens_BS, dtype)[..., :-padding]
    if gathers_embedding(embedding_VD.size, shards):
        return shard_map(by_tokens, (matrix, hidden_states), hidden_states)(embedding_VD, tokens_BS)
    split = compute_spec("batch", "sequence", "split_hidden")
    x_BSD = shard_map(by_columns, (matrix, compute_spec("lookup_batch")), split)(embedding_VD, tokens_BS)
    return constrain(x_BSD, "batch", "sequence", None)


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
    names = RULES[axis] if axis else ()
    return tuple(name for name in names if name in mesh.axis_names and name not in mesh.manual_axes)
