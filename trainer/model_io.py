"""Moves weights between safetensors and sharded arrays. No host holds more than a little of the model at once."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, product
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, progress
from graft.core.storage import is_file, is_local, move_tree
from graft.models.card import Card
from graft.models.config import CONFIG_FILE
from graft.models.decoder import StoredDecoder
from graft.models.params import EMBEDDING, Axis, Role, param_table
from graft.models.stored_layout import StoredTensor
from graft.models.writing.copying import copy_tensors
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.side_files import Files, content, note_left_behind, side_files
from graft.trainer.array_names import from_arrays, tensor_names, to_arrays
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.model import Params
from graft.trainer.sharding import abstract_params, local_slices, param_spec
from graft.trainer.train_step import TrainState
from graft.weights.fused import fuse_rows
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.training import CARRIED
from graft.weights.training.manifest import TensorNames
from graft.weights.training.saved import write_carried
from graft.weights.writer import Writer

PIECE_VALUES = 1 << 26  # of an embedding matrix, gathered at once


def load_params(
    decoder: StoredDecoder, mesh: Mesh, abstract: Mapping[str, jax.ShapeDtypeStruct] | None = None
) -> Params:
    """Loads the parameters in `abstract`, or all in float32. Each host reads only the rows that its devices hold."""
    table, layout = param_table(decoder.architecture), decoder.layout
    names = {
        name: TensorNames(layout.tensor_name(param.local_name, "*"), (param.layers,))
        if param.layers
        else TensorNames(layout.tensor_name(name))
        for name, param in table.items()
    }
    return _load_arrays(decoder.weights, names, abstract_params(table, mesh) if abstract is None else abstract)


def load_opt_state(tensors: Checkpoint, decoder: StoredDecoder, abstract: TrainState) -> optax.OptState:
    """Loads the optimizer state that came with the decoder."""
    abstract = TrainState({}, abstract.opt_state)
    return from_arrays(_load_arrays(tensors, tensor_names(abstract, decoder), to_arrays(abstract)), abstract).opt_state


@dataclass(frozen=True)
class CarriedFiles:
    """What passes unchanged from the starting model to each checkpoint, and to the trained model."""

    side_files: Files
    tensors: Checkpoint
    card: Card


def copy_carried(decoder: StoredDecoder, folder: UPath | None, card: Card) -> CarriedFiles:
    """Takes a copy, so that the starting model may be moved or replaced during the run. Tensors go into `folder`.

    Without one they stay where they are, for a run that needs its starting model to the end.
    """
    files = side_files(decoder.model)
    note_left_behind(decoder.model, files)
    tensors = decoder.model.weights
    if folder:
        tensors = Checkpoint([folder / CARRIED] if write_carried(folder, tensors, decoder.carried_tensors) else [])
    return CarriedFiles({name: content(file) for name, file in files.items()}, tensors, card)


def write_model(
    params: Params, mesh: Mesh, source: StoredDecoder, carried: CarriedFiles, out: UPath, dtypes: Mapping[str, str]
) -> None:
    """Writes the parameters as a model folder. Every host calls this, and they take turns to write."""
    gatherer = Gatherer(params, mesh)
    sizes = {name: Tensor(name, dtypes[name], tensor.shape).nbytes for name, tensor in source.tensors.items()}
    with writing_model(source, carried, out, dtypes) as writer, progress("export", sum(sizes.values()), "bytes") as bar:
        for number, (name, tensor) in enumerate(source.tensors.items()):
            for start, parts in gatherer.pieces(tensor):
                if number % jax.process_count() == jax.process_index():
                    writer.write(name, start, _stored_values(tensor, parts))
            bar.advance(sizes[name])


@contextmanager
def writing_model(
    source: StoredDecoder, carried: CarriedFiles, out: UPath, dtypes: Mapping[str, str]
) -> Iterator[Writer]:
    """Writes a model folder in the source's layout, around a block in which the hosts write the decoder's tensors.

    `dtypes` has the type of each of the decoder's tensors. Only the first host reads `carried`.
    """
    originals = source.model.weights.tensors
    trained = {name: Tensor(name, dtypes[name], originals[name].shape) for name in source.tensors}
    writer = Writer(out, [*trained.values(), *(originals[name] for name in source.carried_tensors)])
    if is_first_host():
        move_finished_aside(out, CONFIG_FILE)
        start_folder(out, [writer])
    wait_for_all_hosts()

    yield writer
    if is_first_host() and source.carried_tensors:
        copy_tensors(carried.tensors, source.carried_tensors, writer)
    writer.sync()
    wait_for_all_hosts()

    if is_first_host():
        config = source.config.with_dtype(trained[source.layout.tensor_name(EMBEDDING)].dtype)
        finish_folder(out, [writer], carried.side_files, config, card=carried.card)
    wait_for_all_hosts()


class Gatherer:
    """Brings stored tensors to every host. Experts and embeddings come in pieces, as one may not fit a device."""

    def __init__(self, params: Params, mesh: Mesh) -> None:
        self._params, self._mesh, replicated = params, mesh, NamedSharding(mesh, P())
        self._whole = jax.jit(lambda array, index: array if index is None else array[index], out_shardings=replicated)
        self._slabs = jax.jit(_slab_of_each_shard, static_argnums=(2, 4), out_shardings=replicated)

    def pieces(self, tensor: StoredTensor) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yields the offset of each piece in the tensor, with that piece of each of its parts."""
        parts = [part for part, _ in tensor.parts]
        param = parts[0].param
        is_experts = Axis.EXPERT in param.axes and param.role is Role.PROJECTION
        if not is_experts and (Axis.VOCAB not in param.axes or param.size <= PIECE_VALUES):
            yield 0, [np.asarray(self._whole(self._params[part.param.name], part.index)) for part in parts]
            return
        first_axes = param_spec(param, self._mesh)[-len(param.tensor_shape)] or ()
        shards = math.prod(self._mesh.shape[axis] for axis in np.atleast_1d(first_axes))
        per_shard, row_size = param.tensor_shape[0] // shards, math.prod(tensor.shape[1:])

        def slabs(first: int, count: int) -> list[np.ndarray]:
            arrays = ((self._params[part.param.name], part.index) for part in parts)
            return [np.asarray(self._slabs(array, index, shards, first, count)) for array, index in arrays]

        if tensor.expert is not None:
            shard, first = divmod(tensor.expert, per_shard)
            yield 0, [slab[shard, 0] for slab in slabs(first, 1)]
            return
        step = 1 if is_experts else max(1, PIECE_VALUES // (shards * row_size))
        for first in range(0, per_shard, step):
            gathered = slabs(first, min(step, per_shard - first))
            for shard in range(shards):
                piece = [slab[shard, 0] if is_experts else slab[shard] for slab in gathered]
                yield (shard * per_shard + first) * row_size, piece


def _slab_of_each_shard(array: jax.Array, index: int | None, shards: int, first: int, count: int) -> jax.Array:
    """Takes the same range from each shard of a tensor's first axis. To cut across shards would gather them all."""
    stacked = array[None] if index is None else array
    by_shard = stacked.reshape(len(stacked), shards, -1, *stacked.shape[2:])
    start = (0 if index is None else index, 0, first, *[0] * (by_shard.ndim - 3))
    return jax.lax.dynamic_slice(by_shard, start, (1, shards, count, *by_shard.shape[3:]))[0]


def _stored_values(tensor: StoredTensor, parts: list[np.ndarray]) -> np.ndarray:
    placed = [(place, part) for (_, place), part in zip(tensor.parts, parts, strict=True) if place]
    return fuse_rows(placed, range(tensor.shape[-2]), np.asarray) if placed else parts[0]


def move_finished_aside(folder: UPath, config: str) -> None:
    """Keeps an earlier model or adapter, which is finished if it has the file `config`."""
    if is_file(folder / config):
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in count(1))
        # The config moves last, so a move in a bucket that was cut short goes on into the same folder.
        aside = next(name for name in names if not is_file(name / config) and not (is_local(name) and name.exists()))
        move_tree(folder, aside, last=config)
        note(f"The earlier {folder.name} is kept in {aside}.")


def _load_arrays(
    tensors: Checkpoint, names: Mapping[str, TensorNames], abstract: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    arrays = {}
    with progress("load", len(abstract), "arrays") as bar:
        for name, like in abstract.items():
            arrays[name] = _load_array(tensors, names[name], like)
            bar.advance()
    return arrays


def _load_array(tensors: Checkpoint, names: TensorNames, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Loads one array. Its shards go to their devices one by one, so the host holds little more than one."""
    places = names.unstack(like.shape)
    depth = names.stack_depth
    for name in places:
        if name not in tensors.tensors or tensors.tensors[name].shape != like.shape[depth:]:
            fix = "Keep the stages of the run that saved it, or set `restart: false`."
            raise InputError(f"The saved state has no {name} of shape {list(like.shape[depth:])}.", fix)
    stacked_names = np.array(list(places), object).reshape(like.shape[:depth])

    # A tensor of experts is read one matrix at a time, since a shard may hold only some rows of each.
    row_axis = depth + 1 if like.ndim - depth == 3 and like.shape[-2] > 1 else depth

    def what_to_read(index: tuple[slice, ...]) -> tuple[range, ...]:
        """Returns a shard's ranges along each axis up to that of the rows."""
        return tuple(range(size)[part] for part, size in zip(index[: row_axis + 1], like.shape, strict=False))

    def read_rows(name: str, matrix: tuple[int, ...], rows: range) -> np.ndarray:
        row_size = math.prod(like.shape[row_axis + 1 :])
        first = rows.start + sum(matrix) * like.shape[row_axis]
        return tensors.read_flat(name, first * row_size, (first + len(rows)) * row_size, ahead=False)

    @lru_cache(maxsize=1)  # neighbouring devices often hold other columns of the same rows
    def read(ranges: tuple[range, ...]) -> np.ndarray:
        if like.ndim == depth:  # a number in each tensor
            return np.array([tensors.read(name) for name in places], like.dtype).reshape(like.shape)
        *outer, rows = ranges
        values = np.empty((*map(len, ranges), *like.shape[row_axis + 1 :]), like.dtype)
        for place, index in zip(values.reshape(math.prod(map(len, outer)), -1), product(*outer), strict=True):
            place[:] = read_rows(stacked_names[index[:depth]], index[depth:], rows)
        return values

    shards = []
    slices = local_slices(like.sharding, like.shape)
    for device in sorted(slices, key=lambda device: [part.start for part in what_to_read(slices[device])]):
        columns: Any = (..., *slices[device][row_axis + 1 :])
        shards.append(jax.device_put(read(what_to_read(slices[device]))[columns], device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
