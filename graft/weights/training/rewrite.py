"""Copies a training checkpoint to another place, with its arrays cut into other pieces."""

import re

from upath import UPath

from graft.core.errors import JobError
from graft.core.progress import progress
from graft.core.storage import Json, remove_tree, translate_storage_errors, write_json, write_whole
from graft.weights.training.arrays import PIECE_BYTES, Store, checksum, piece_shape, places
from graft.weights.training.manifest import MANIFEST
from graft.weights.training.saved import SavedState

_ARRAY_FILES = re.compile(r"state/state/(d/|ocdbt\.|manifest\.ocdbt)")


def rewrite_checkpoint(source: UPath, out: UPath, shards: int | None, max_shard_size: int | None) -> Json:
    """With `shards`, each of that many hosts finds its rows of every matrix in pieces of its own."""
    saved, store = SavedState(source), Store(out)
    for name in (MANIFEST, "state"):  # of an attempt that was cut short
        remove_tree(out / name)
    size, limit = (
        sum(4 * array.size for array in saved.arrays.values()),
        min(PIECE_BYTES, max_shard_size or PIECE_BYTES),
    )
    with progress("rewrite", size, "bytes") as bar:
        for name, array in saved.arrays.items():
            _copy_array(saved, name, store, piece_shape(array.shape, shards or 1, limit), out)
            bar.advance(4 * array.size)
    with translate_storage_errors(source):
        found = (file[len(source.path) :].lstrip("/") for file in source.fs.find((source / "state").path))
        for name in [*(name for name in found if not _ARRAY_FILES.match(name)), *saved.manifest["files"]]:
            write_whole(out / name, (source / name).read_bytes())
    write_json(out / MANIFEST, saved.manifest)
    return {"checkpoint": str(out), "bytes": size, **saved.describe()}


def _copy_array(saved: SavedState, name: str, store: Store, piece: tuple[int, ...], out: UPath) -> None:
    array, mend = saved.arrays[name], "Check its free space and access, then run the same command again."
    try:
        copy = store.create(name, array, piece)
        for place in places(array.shape, piece):
            with saved.reading():
                values = array[place].read().result()
            copy[place].write(values).result()
        intact = checksum(copy) == saved.manifest["arrays"][name]
    except ValueError as error:
        raise JobError(f"{out} could not be written: {str(error).partition(' [')[0][:300]}.", mend) from None
    if not intact:
        saved.checked(name)  # raises if the fault is the source's
        raise JobError(f"{name} changed on its way to {out}.", mend)
