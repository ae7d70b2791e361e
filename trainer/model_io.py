"""Moves weights between safetensors and sharded arrays. No host holds more than a little of the model at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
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
from graft.models.config import CONFIG_FILE
from graft.models.decoder import StoredDecoder
from graft.models.params import EMBEDDING, param_table
from graft.models.writing.copying import copy_tensors
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.side_files import Files, content, note_left_behind, side_files
from graft.trainer.array_names import from_arrays, tensor_names, to_arrays
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.model import Params
from graft.trainer.sharding import abstract_params, local_slices
from graft.trainer.train_step import TrainState
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.training import CARRIED
from graft.weights.training.manifest import TensorNames
from graft.weights.training.saved import write_carried
from graft.weights.writer import Writer


def load_params(decoder: StoredDecoder, mesh: Mesh) -> Params:
    """Loads the decoder's parameters in float32. Each host reads only the rows that its devices hold."""
    abstract: Any = abstract_params(param_table(decoder.architecture), mesh)
    return _load_state(decoder.model.weights, decoder, TrainState(abstract, None)).params


def load_opt_state(tensors: Checkpoint, decoder: StoredDecoder, abstract: TrainState) -> optax.OptState:
    """Loads the optimizer state that came with the decoder."""
    return _load_state(tensors, decoder, TrainState({}, abstract.opt_state)).opt_state


@dataclass(frozen=True)
class CarriedFiles:
    """What passes unchanged from the starting model to each checkpoint, and to the trained model."""

    side_files: Files
    tensors: Checkpoint


def copy_carried(decoder: StoredDecoder, folder: UPath) -> CarriedFiles:
    """Takes a copy, so that the starting model may be moved or replaced during the run. Tensors go into `folder`."""
    files = side_files(decoder.model)
    note_left_behind(decoder.model, files)
    has_tensors = write_carried(folder, decoder.model.weights, decoder.carried_tensors)
    tensors = Checkpoint([folder / CARRIED] if has_tensors else [])
    return CarriedFiles({name: content(file) for name, file in files.items()}, tensors)


def write_model(
    params: Params, mesh: Mesh, source: StoredDecoder, carried: CarriedFiles, out: UPath, dtypes: Mapping[str, str]
) -> None:
    """Writes a model folder in the source's layout. Every host calls this, and they take turns to write.

    `dtypes` has the type of each of the decoder's tensors. Only the first host reads `carried`.
    """
    originals = source.model.weights.tensors
    trained = {name: Tensor(name, dtypes[name], originals[name].shape) for name in source.tensors}
    writer = Writer(out, [*trained.values(), *(originals[name] for name in source.carried_tensors)])
    if is_first_host():
        _move_finished_model_aside(out)
        start_folder(out, [writer])
    wait_for_all_hosts()

    gather = jax.jit(lambda x, index: x if index is None else x[index], out_shardings=NamedSharding(mesh, P()))
    with progress("export", sum(tensor.nbytes for tensor in trained.values()), "bytes") as bar:
        for number, (name, part) in enumerate(source.tensors.items()):
            values = gather(params[part.param.name], part.index).block_until_ready()
            if number % jax.process_count() == jax.process_index():
                writer.write(name, 0, np.asarray(values))
            bar.advance(trained[name].nbytes)
    if is_first_host() and source.carried_tensors:
        copy_tensors(carried.tensors, source.carried_tensors, writer)
    writer.sync()
    wait_for_all_hosts()

    if is_first_host():
        config = source.config.with_dtype(trained[source.layout.tensor_name(EMBEDDING)].dtype)
        finish_folder(out, [writer], carried.side_files, config)
    wait_for_all_hosts()


def _move_finished_model_aside(folder: UPath) -> None:
    if is_file(folder / CONFIG_FILE):
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in count(1))
        # The config moves last, so a move in a bucket that was cut short goes on into the same folder.
        aside = next(
            name for name in names if not is_file(name / CONFIG_FILE) and not (is_local(name) and name.exists())
        )
        move_tree(folder, aside, last=CONFIG_FILE)
        note(f"The earlier model is kept in {aside}.")


def _load_state(tensors: Checkpoint, decoder: StoredDecoder, abstract: TrainState) -> TrainState:
    names, arrays = tensor_names(abstract, decoder), {}
    with progress("load", len(names), "arrays") as bar:
        for name, like in to_arrays(abstract).items():
            arrays[name] = _load_array(tensors, names[name], like)
            bar.advance()
    return from_arrays(arrays, abstract)


def _load_array(tensors: Checkpoint, names: TensorNames, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Loads one array. Its shards go to their devices one by one, so the host holds little more than one."""
    places = names.unstack(like.shape)
    depth = names.stack_depth
    for name in places:
        if name not in tensors.tensors or tensors.tensors[name].shape != like.shape[depth:]:
            fix = "Keep the stages of the run that saved it, or set `restart: false`."
            raise InputError(f"The saved state has no {name} of shape {list(like.shape[depth:])}.", fix)
    stacked_names = np.array(list(places), object).reshape(like.shape[:depth])

    def what_to_read(index: tuple[slice, ...]) -> tuple[tuple[int, int], ...]:
        """Returns a shard's ranges along the stack axes, and along the rows of each tensor."""
        return tuple(part.indices(size)[:2] for part, size in zip(index[: depth + 1], like.shape, strict=False))

    @lru_cache(maxsize=1)  # neighbouring devices often hold other columns of the same rows
    def read(ranges: tuple[tuple[int, int], ...]) -> np.ndarray:
        slices: list[Any] = [slice(*bounds) for bounds in ranges]
        chosen = stacked_names[(*slices[:depth], ...)]
        parts = [tensors.read(name, *slices[depth:]) for name in chosen.flat]
        return np.stack(parts).reshape(*chosen.shape, *parts[0].shape) if depth else parts[0]

    shards = []
    for device, index in sorted(
        local_slices(like.sharding, like.shape).items(), key=lambda item: what_to_read(item[1])
    ):
        columns: Any = (..., *index[depth + 1 :])
        shard = read(what_to_read(index))[columns]
        shards.append(jax.device_put(shard.astype(like.dtype), device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
