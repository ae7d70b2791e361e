"""Copies a training checkpoint to another place, with its arrays in chunks of another size."""

import re

from upath import UPath

from graft.core.errors import JobError
from graft.core.progress import progress
from graft.core.storage import Json, remove_tree, translate_storage_errors, write_whole
from graft.weights.training import MANIFEST, STATE
from graft.weights.training.arrays import CHUNK_BYTES, ArrayStore, checksum, chunk_shape, chunk_slices
from graft.weights.training.manifest import WEIGHTS
from graft.weights.training.saved import SavedState, SavedTensors, write_carried

_ARRAY_FILES = re.compile(r"state/state/(d/|ocdbt\.|manifest\.ocdbt)")


def rewrite_checkpoint(source: UPath, out: UPath, shards: int | None, max_shard_size: int | None) -> Json:
    """Copies a checkpoint. With `shards`, each of that many hosts finds its rows of a matrix in chunks of its own."""
    saved, store = SavedState(source), ArrayStore(out)
    for name in (MANIFEST, STATE):  # of an attempt that was cut short
        remove_tree(out / name)
    size, limit = sum(saved.sizes.values()), min(CHUNK_BYTES, max_shard_size or CHUNK_BYTES)
    with progress("rewrite", size, "bytes") as bar:
        for name, array in saved.arrays.items():
            _copy_array(saved, name, store, chunk_shape(array.shape, shards or 1, limit), out)
            bar.advance(4 * array.size)
        write_carried(out, SavedTensors(saved, WEIGHTS), list(saved.manifest.carried))
        bar.advance(size - bar.done)
    with translate_storage_errors(source):
        found = (file[len(source.path) :].lstrip("/") for file in source.fs.find((source / STATE).path))
        orbax_metadata = [name for name in found if not _ARRAY_FILES.match(name)]
        for name in [*orbax_metadata, *saved.manifest.files, MANIFEST]:
            write_whole(out / name, (source / name).read_bytes())
    return {"checkpoint": str(out), "bytes": size, **saved.describe()}


def _copy_array(saved: SavedState, name: str, store: ArrayStore, chunk: tuple[int, ...], out: UPath) -> None:
    array, fix = saved.arrays[name], "Check its free space and access, then run the same command again."
    try:
        copy = store.create(name, array, chunk)
        for index in chunk_slices(array.shape, chunk):
            with saved.translate_errors():
                values = array[index].read().result()
            copy[index].write(values).result()
        intact = checksum(copy) == saved.manifest.arrays[name]
    except ValueError as error:
        raise JobError(f"{out} could not be written: {str(error).partition(' [')[0][:300]}.", fix) from None
    if not intact:
        saved.verify(name)  # raises if the fault is the source's
        raise JobError(f"{name} changed on its way to {out}.", fix)
