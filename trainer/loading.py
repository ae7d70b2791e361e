"""From safetensors to sharded arrays. Each host reads only the rows that its devices hold."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from graft.core.errors import InputError
from graft.core.progress import progress
from graft.trainer.checkpoints.arrays import flatten, tensor_names
from graft.trainer.model.decoder import Weights
from graft.trainer.model.names import weight_shapes
from graft.trainer.model.stored import StoredDecoder
from graft.trainer.sharding import own_slices, weight_shardings
from graft.trainer.step import State
from graft.weights.reader import Checkpoint
from graft.weights.training.manifest import unstacked


def load_weights(stored: StoredDecoder, mesh: Mesh) -> Weights:
    shapes = weight_shapes(stored.architecture)
    shardings = weight_shardings(shapes, mesh)
    wanted: Any = {name: jax.ShapeDtypeStruct(shapes[name], np.float32, sharding=shardings[name]) for name in shapes}
    return _load_all(stored.model.weights, State(wanted, None), "weights").weights


def load_moments(moments: Checkpoint, template: State) -> optax.OptState:
    return _load_all(moments, State({}, template.optimizer), "moments").optimizer


def _load_all(checkpoint: Checkpoint, template: State, unit: str) -> State:
    tensors, arrays = tensor_names(template), []
    with progress("load", len(tensors), unit) as bar:
        for name, like in flatten(template).items():
            arrays.append(_load(checkpoint, tensors[name], like))
            bar.advance()
    return jax.tree.unflatten(jax.tree.structure(template), arrays)


def _load(checkpoint: Checkpoint, tensor: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Shards go to their devices one by one, so the host holds little more than one of them."""
    names, stacked = unstacked(tensor, like.shape), "*" in tensor
    for name in names:
        if name not in checkpoint.tensors or checkpoint.tensors[name].shape != like.shape[stacked:]:
            mend = "Keep the stages of the run that saved it, or set `restart: false`."
            raise InputError(f"The saved state has no {name} of shape {list(like.shape[stacked:])}.", mend)

    @lru_cache(maxsize=1)  # neighbouring devices often hold other columns of the same rows
    def read_rows(start: int | None = None, stop: int | None = None) -> np.ndarray:
        layers = [checkpoint.read(name, slice(start, stop)) for name in names]
        return np.stack(layers) if stacked else layers[0]

    def span(index: tuple[slice, ...]) -> tuple[int, ...]:
        return index[stacked].indices(like.shape[stacked])[:2] if index else ()

    shards = []
    for device, index in sorted(own_slices(like.sharding, like.shape).items(), key=lambda place: span(place[1])):
        rows = read_rows(*span(index))
        shard = rows[..., index[-1]] if like.ndim > 1 + stacked else rows
        shards.append(jax.device_put(shard.astype(like.dtype), device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
