"""From sharded weights to a Hugging Face folder, one layer's tensor at a time."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from upath import UPath

from graft.core.progress import progress
from graft.core.storage import remove_tree
from graft.models.config import write_config
from graft.models.writing.licences import copy_licences
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.model.decoder import Weights
from graft.trainer.model.names import EMBEDDING, stored_name, stored_tensors
from graft.trainer.model.stored import StoredDecoder
from graft.weights.dtypes import parse_dtype
from graft.weights.header import Tensor
from graft.weights.writer import Writer


def export_model(weights: Weights, mesh: Mesh, source: StoredDecoder, out: UPath, dtype: str | None) -> None:
    """Every host calls this, and they take turns to write. Tensors keep their source's type unless given one."""
    places, originals = stored_tensors(source.architecture), source.model.weights.tensors
    tensors = {n: Tensor(n, parse_dtype(dtype) if dtype else originals[n].dtype, originals[n].shape) for n in places}
    writer = Writer(out, tensors.values())
    if is_first_host():
        remove_tree(out / "config.json")  # a run with more steps writes over its earlier model
        writer.create()
    wait_for_all_hosts()

    whole = jax.jit(lambda x, layer: x if layer is None else x[layer], out_shardings=NamedSharding(mesh, P()))
    with progress("export", sum(tensor.nbytes for tensor in tensors.values()), "bytes") as bar:
        for turn, (stored, (name, layer)) in enumerate(places.items()):
            values = whole(weights[name], layer).block_until_ready()
            if turn % jax.process_count() == jax.process_index():
                writer.write(stored, 0, np.asarray(values))
            bar.advance(tensors[stored].nbytes)
    writer.sync()
    wait_for_all_hosts()

    if is_first_host():
        writer.finish()
        source.model.copy_files(out)
        copy_licences(source.model, out)
        write_config(out, source.config, tensors[stored_name(EMBEDDING)].dtype)
    wait_for_all_hosts()
