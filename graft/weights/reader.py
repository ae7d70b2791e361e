"""Reads any range of any tensor, stored or derived, without loading the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.weights.dtypes import BITS, NUMPY, cast
from graft.weights.header import Header, Tensor, header_text, parse_header
from graft.weights.index import ByteRanges, TensorIndex, build_index, read_index
from graft.weights.sources import LocalFile, RemoteFile, Source, open_source

BLOCK_VALUES = 1 << 22
PICKLED_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class Checkpoint:
    """The tensors of a set of shards. It pickles, and is safe across threads.

    `fingerprint` is a cheap digest of the files' sizes and dates, or of `origin`, such as a Hub commit.
    `graft.models.fingerprint` compares models by content.
    """

    tables: ClassVar[tuple[str, ...]] = ("tensors",)  # the attributes that have an entry for each tensor

    def __init__(self, files: Iterable[UPath | Source], origin: str = "") -> None:
        self.files = [file if isinstance(file, Source) else open_source(file) for file in files]
        self.fingerprint = digest(*(f"{file.size} {origin or file.version}" for file in self.files))
        self.remote_bytes = sum(file.size for file in self.files if isinstance(file, RemoteFile))
        self._index = _read_any_index(self.files)
        in_order = chain.from_iterable(map(self._index.in_file, range(len(self.files))))
        self.tensors: dict[str, Tensor] = {tensor.name: tensor for tensor in in_order}
        self.metadata = dict(self._index.metadata)

    def share_tables(self, known: list[Any]) -> None:
        """Replaces each of its `tables` by an equal one of `known`, or adds it there. Their order may change."""
        for key in self.tables:
            own = getattr(self, key)
            setattr(self, key, equal := next((table for table in known if table == own), own))
            if equal is own:
                known.append(own)
        if base := getattr(self, "base", None):
            base.share_tables(known)

    def _location(self, name: str) -> tuple[Source, range, Tensor]:
        """Returns a stored tensor's file, its bytes there, and the tensor."""
        index = self._index
        slot = index.slots[name]
        tensor, start = index.tensors[slot], index.offsets[slot]
        return self.files[index.file_numbers[slot]], range(start, start + tensor.nbytes), tensor

    def _is_stored_plainly(self, name: str) -> bool:
        """Whether `read_flat` only reads a run of bytes. A subclass may not even store the tensor."""
        return type(self).read_flat is Checkpoint.read_flat and name not in self._index.strides

    def on_disk(self, name: str) -> tuple[LocalFile, int] | None:
        """Returns the local file and the offset at which a tensor lies just as `read_flat` gives it, if it does."""
        if not self._is_stored_plainly(name):
            return None
        slot = self._index.slots[name]
        file = self.files[self._index.file_numbers[slot]]
        return (file, self._index.offsets[slot]) if isinstance(file, LocalFile) else None

    def weight_map(self) -> dict[str, str]:
        """Returns the name of each tensor's file."""
        names = [file.name for file in self.files]
        return {tensor.name: name for number, name in enumerate(names) for tensor in self._index.in_file(number)}

    def byte_ranges(self) -> dict[Source, Sequence[range]]:
        """Returns, for each file, where its tensors lie."""
        return {file: ByteRanges(self._index, number) for number, file in enumerate(self.files)}

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        """Reads the bytes of what `read_flat` gives. It also reads the packed types, in runs of whole bytes."""
        dtype = self.tensors[name].dtype
        if dtype in NUMPY:
            return self.read_flat(name, start, stop).view(np.uint8)
        file, span, _ = self._location(name)
        data = np.empty((stop - start) * BITS[dtype] // 8, np.uint8)
        file.read(span.start + start * BITS[dtype] // 8, data, span)
        return data

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        """Reads values `start` to `stop` of the flattened tensor in its stored type, into `out` if given.

        With `ahead`, a remote tensor comes in large blocks, which are kept for the reads that follow.
        """
        file, span, tensor = self._location(name)
        kind = NUMPY.get(tensor.dtype)
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        if kind is None:
            raise InputError(f"{name} in {file} is packed as {tensor.dtype}.", "Use the unquantized model.")
        if out is None:
            out = np.empty(stop - start, kind)
        elif out.nbytes != (stop - start) * kind.itemsize:
            raise ValueError(f"`out` does not have the size of {stop - start} values of {name}")
        if name in self._index.strides:
            out.view(kind).flat[:] = self._gather(name, start, stop)
        else:
            file.read(span.start + start * kind.itemsize, out, span if ahead else None)
        return out

    def prefetch(self, name: str, start: int, stop: int) -> None:
        """Says that these values, and no others of the tensor, will soon be read. Remote ones start to arrive."""
        if self._is_stored_plainly(name):
            file, span, tensor = self._location(name)
            if (kind := NUMPY.get(tensor.dtype)) is not None:
                file.prefetch(span, span[start * kind.itemsize : stop * kind.itemsize])

    def _gather(self, name: str, start: int, stop: int) -> np.ndarray:
        """Reads values of a strided tensor. Torch stores a transposed tensor as it was in memory."""
        file, span, tensor = self._location(name)
        kind, strides = NUMPY[tensor.dtype], self._index.strides[name]
        places = np.dot(strides, np.unravel_index(np.arange(start, stop), tensor.shape))
        values = np.empty(stop - start, kind)
        end = span.start + values.itemsize * (1 + int(np.dot(strides, np.subtract(tensor.shape, 1))))
        for first in np.unique(places // BLOCK_VALUES) * BLOCK_VALUES:
            here = (first <= places) & (places < first + BLOCK_VALUES)
            block = np.empty(places[here].max() + 1 - first, kind)
            file.read(span.start + int(first) * block.itemsize, block, range(span.start, end))
            values[here] = block[places[here] - first]
        return values

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Reads a range of rows, or the whole tensor, in its stored type. No other bytes are fetched."""
        tensor = self.tensors[name]
        if not tensor.shape:
            return self.read_flat(name, 0, 1, ahead=False).reshape(())
        wanted = range(tensor.shape[0])[rows]
        if wanted.step != 1:
            raise IndexError(f"the rows of {name} can only be read in one run")
        start = wanted.start * tensor.row_size
        values = self.read_flat(name, start, start + len(wanted) * tensor.row_size, ahead=False)
        return values.reshape(len(wanted), *tensor.shape[1:])

    def blocks(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the flattened tensor as (start, values), a few megabytes at a time."""
        size = self.tensors[name].size
        for start in range(0, size, BLOCK_VALUES):
            yield start, self.read_flat(name, start, min(size, start + BLOCK_VALUES))


class Derived(Checkpoint, ABC):
    """Tensors that are computed from stored ones as they are read.

    Subclasses edit `tensors`, and list in `computed` those that do not pass through from `base`.
    """

    tables: ClassVar[tuple[str, ...]] = ("tensors", "computed")

    def __init__(self, base: Checkpoint) -> None:
        self.base = base
        self.files, self.metadata = base.files, base.metadata
        self.fingerprint, self.remote_bytes = base.fingerprint, base.remote_bytes
        self.tensors = dict(base.tensors)
        self.computed: set[str] = set()

    @abstractmethod
    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        """Computes these rows in float32, each flattened. A row must not depend on which rows come with it."""

    def row_size(self, name: str) -> int:
        """Returns how many values are in one of the rows that `compute` gives."""
        return self.tensors[name].row_size

    def prefetch(self, name: str, start: int, stop: int) -> None:
        if name not in self.computed:
            self.base.prefetch(name, start, stop)

    def on_disk(self, name: str) -> tuple[LocalFile, int] | None:
        return None if name in self.computed else self.base.on_disk(name)

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        read = super().read_bytes if name in self.computed else self.base.read_bytes
        return read(name, start, stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        if name not in self.computed:
            return self.base.read_flat(name, start, stop, out, ahead=ahead)
        tensor = self.tensors[name]
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        values = np.empty(0, np.float32)
        if start < stop:
            row_size = self.row_size(name)
            first, skip = divmod(start, row_size)
            with np.errstate(all="ignore"):  # a stored NaN or inf is for the caller to find
                rows = self.compute(name, range(first, -(-stop // row_size)), ahead)
            values = rows.reshape(-1)[skip : skip + stop - start]
        values = cast(values, tensor.dtype, name)
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out


def float_rows(weights: Checkpoint, name: str, rows: range | None = None, ahead: bool = True) -> np.ndarray:
    """Reads rows of a tensor, or all of them, as a new float32 matrix."""
    tensor = weights.tensors[name]
    rows = range(tensor.shape[0] if tensor.shape else 1) if rows is None else rows
    values = weights.read_flat(name, rows.start * tensor.row_size, rows.stop * tensor.row_size, ahead=ahead)
    return values.astype(np.float32, copy=False).reshape(len(rows), tensor.row_size)


def _read_any_index(files: Sequence[Source]) -> TensorIndex:
    if not any(file.location.endswith(PICKLED_SUFFIXES) for file in files):
        return read_index(files)
    from graft.weights.pickled import read_pickled_header

    def read_header(file: Source) -> Header:
        is_pickled = file.location.endswith(PICKLED_SUFFIXES)
        return read_pickled_header(file) if is_pickled else parse_header(file, header_text(file))

    return build_index(files, read_header)
