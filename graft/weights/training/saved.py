"""Reads a training checkpoint. Each array or carried tensor is verified before its values are first used."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import xxhash
from upath import UPath

from graft.core.errors import InputError, TransientError
from graft.core.progress import progress
from graft.core.storage import Json, is_file, read_json
from graft.weights.dtypes import NUMPY
from graft.weights.fused import by_matrix, fuse_rows
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.training import CARRIED, RUN_STATE, TRAIN_CONFIG
from graft.weights.training.arrays import Array, ArrayStore, checksum, is_damage, is_denied
from graft.weights.training.manifest import OPTIMIZER, WEIGHTS, Damaged, read_manifest
from graft.weights.writer import Writer


class SavedState:
    """A training checkpoint whose manifest has been verified."""

    def __init__(self, folder: UPath) -> None:
        self.folder, store = folder, ArrayStore(folder)
        self._verified: set[str] = set()
        with self.translate_errors():
            self.manifest = read_manifest(folder)
            self.arrays = {name: store.open(name) for name in self.manifest.arrays}
            self.carried = self._open_carried()
        self.step = self.manifest.step
        self.settings = read_json(folder / TRAIN_CONFIG)
        self.run_state = read_json(folder / RUN_STATE) if RUN_STATE in self.manifest.files else None

    def describe(self) -> Json:
        size = sum(4 * array.size for name, array in self.arrays.items() if name.startswith(f"{OPTIMIZER}:"))
        return {"step": self.step, "optimizer": self.settings["optimizer"]["name"], "optimizer_bytes": size}

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each array and carried tensor."""
        arrays = {name: 4 * array.size for name, array in self.arrays.items()}
        return arrays | {name: tensor.nbytes for name, tensor in self.carried.tensors.items()}

    def verify(self, name: str) -> None:
        """Refuses an array or a carried tensor that fails its checksum."""
        if name in self._verified:
            return
        with self.translate_errors():
            if name in self.arrays:
                intact = checksum(self.arrays[name]) == self.manifest.arrays[name]
            else:
                intact = _hash_tensor(self.carried, name) == self.manifest.carried[name]
            if not intact:
                raise Damaged(f"{name} fails its checksum")
        self._verified.add(name)

    def damage(self) -> list[InputError]:
        """Verifies everything, and returns an error for each part that is damaged."""
        faults = []
        with progress("verify", sum(self.sizes.values()), "bytes") as bar:
            for name, size in self.sizes.items():
                try:
                    self.verify(name)
                except InputError as fault:
                    faults.append(fault)
                bar.advance(size)
        return faults

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turns TensorStore's errors, and damage, into graft's errors."""
        try:
            yield
        except (Damaged, ValueError) as error:
            reason = " ".join(str(error).split()).partition(" [")[0][:300]
            if is_denied(error):
                raise access_error(self.folder, reason) from None
            if not is_damage(error):
                fix = "Check the connection, then run the same command again."
                raise TransientError(f"{self.folder} could not be read: {reason}.", fix) from None
            fix = "Use an earlier checkpoint, or copy this one again."
            raise InputError(f"Checkpoint {self.folder} is damaged: {reason}.", fix) from None

    def _open_carried(self) -> Checkpoint:
        has_file = bool(self.manifest.carried) and is_file(self.folder / CARRIED)
        carried = Checkpoint([self.folder / CARRIED] if has_file else [])
        if carried.tensors.keys() != self.manifest.carried.keys():
            raise Damaged(f"its {CARRIED} is missing or has changed")
        return carried


class SavedTensors(Checkpoint):
    """A checkpoint's weights or its optimizer state, under Hugging Face's names, with the reader's interface."""

    def __init__(self, saved: SavedState, part: str) -> None:
        super().__init__([])
        self.saved, self.fingerprint = saved, saved.manifest.checksum
        # Each tensor's parts: the name of an array, and an index into it. Only a fused tensor has several.
        self._parts: dict[str, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
        for name, array in saved.arrays.items():
            if name.startswith(f"{part}:"):
                for tensor, index in saved.manifest.tensors[name].unstack(array.shape).items():
                    self._parts[tensor].append((name, index))
        for tensor, [(name, index), *_] in sorted(self._parts.items(), key=lambda item: item[1][0][1]):
            array, placement = saved.arrays[name], saved.manifest.tensors[name].placement
            shape = placement.fused_shape(array.shape[len(index) :]) if placement else array.shape[len(index) :]
            self.tensors[tensor] = Tensor(tensor, "I32" if array.dtype.name == "int32" else "F32", shape)
        if part == WEIGHTS:
            self.tensors |= saved.carried.tensors

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        tensor = self.tensors[name]
        if name not in self._parts:
            self.saved.verify(name)
            return self.saved.carried.read_flat(name, start, stop, out, ahead=ahead)
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        for array_name, _ in self._parts[name]:
            self.saved.verify(array_name)
        *_, height, width = (1, 1, *tensor.shape)
        first, skip = divmod(start, width)
        with self.saved.translate_errors():
            blocks = [self._read_rows(name, *rows) for rows in by_matrix(range(first, -(-stop // width)), height)]
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks or [np.empty(0, NUMPY[tensor.dtype])])
        values = rows.reshape(-1)[skip : skip + stop - start]
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out

    def _read_rows(self, tensor: str, matrix: int, rows: range) -> np.ndarray:
        """Reads rows of one of a tensor's matrices. A vector or a number counts as one row."""
        parts = []
        for name, index in self._parts[tensor]:
            array: Array = self.saved.arrays[name][index]
            if array.ndim < 2:
                return array.read().result().reshape(1, -1)
            array = array[tuple(map(int, np.unravel_index(matrix, array.shape[:-2])))] if array.ndim > 2 else array
            placement = self.saved.manifest.tensors[name].placement
            if not placement:
                return array[rows.start : rows.stop].read().result()
            parts.append((placement, array))
        return fuse_rows(parts, rows, lambda values: values.read().result())


def access_error(folder: UPath, reason: str) -> InputError:
    return InputError(f"Access to {folder} was refused: {reason}.", "Check its permissions, or sign in to its cloud.")


def write_carried(folder: UPath, weights: Checkpoint, names: Sequence[str]) -> dict[str, str]:
    """Copies tensors, bit for bit, into a checkpoint's file of carried tensors. Returns their hashes."""
    if not names:
        return {}
    writer = Writer(folder, [weights.tensors[name] for name in names], count=1, stem=CARRIED.partition(".")[0])
    writer.create()
    hashes = {name: _hash_tensor(weights, name, copy_to=writer) for name in names}
    writer.finish()
    return hashes


def _hash_tensor(weights: Checkpoint, name: str, copy_to: Writer | None = None) -> str:
    hasher = xxhash.xxh3_64()
    for start, values in weights.blocks(name):
        hasher.update(values.view(np.uint8).data)
        if copy_to:
            copy_to.write_bytes(name, start, values.view(np.uint8))
    return hasher.hexdigest()
