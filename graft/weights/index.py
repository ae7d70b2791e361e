"""Where each tensor lies in a set of shards.

A merge opens up to hundreds of models that have up to 100,000 tensors each. Those with the same headers share one
index. Others with the same tensor names share the names and shapes, and add 16 bytes for each tensor.
"""

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from graft.core.errors import InputError, Problems
from graft.weights.header import Header, Tensor, header_text, parse_header
from graft.weights.sources import RemoteFile, Source

_indexes: WeakValueDictionary[tuple[Any, ...], "TensorIndex"] = WeakValueDictionary()  # by their headers
_tables: WeakValueDictionary[int, "_Table"] = WeakValueDictionary()  # by their names
_parsing = threading.Lock()  # parsing takes ten times a header's size, and threads would not make it faster


@dataclass(frozen=True, eq=False)
class _Table:
    """Tensors in the order of their names."""

    tensors: tuple[Tensor, ...]
    slots: dict[str, int]


class TensorIndex:
    """The tensors of some files' headers. It does not change, and names each file by its position."""

    def __init__(self, headers: Sequence[Header]) -> None:
        found = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        self._table = _shared_table(found)  # which stays shared for as long as an index holds it
        self.slots, alike = self._table.slots, self._table.tensors
        own = tuple(tensor if tensor == found[tensor.name] else found[tensor.name] for tensor in alike)
        self.tensors = alike if own == alike else own
        self.order = [array("I", map(self.slots.__getitem__, header.tensors)) for header in headers]
        self.offsets, self.file_numbers = array("q", [0]) * len(own), array("I", [0]) * len(own)
        for number, header in enumerate(headers):
            for name, offset in header.offsets.items():
                self.offsets[self.slots[name]], self.file_numbers[self.slots[name]] = offset, number
        self.metadata = {key: value for header in headers for key, value in header.metadata.items()}
        self.strides = {name: strides for header in headers for name, strides in header.strides.items()}

    def in_file(self, number: int) -> Iterator[Tensor]:
        return map(self.tensors.__getitem__, self.order[number])


@dataclass(frozen=True)
class ByteRanges(Sequence[range]):
    """Where the tensors of one file lie."""

    tensor_index: TensorIndex
    file_number: int

    def __len__(self) -> int:
        return len(self.tensor_index.order[self.file_number])

    def __getitem__(self, position: Any) -> Any:
        slot = self.tensor_index.order[self.file_number][position]
        start = self.tensor_index.offsets[slot]
        return range(start, start + self.tensor_index.tensors[slot].nbytes)


def read_index(files: Sequence[Source]) -> TensorIndex:
    """Reads the headers of safetensors files, and reports all that are damaged."""
    with ThreadPoolExecutor(8) as pool:
        early = {file: pool.submit(_text_if_whole, file) for file in files if isinstance(file, RemoteFile)}
        texts = [early[file].result() if file in early else _text_if_whole(file) for file in files]
    key = tuple((file.size, text and xxhash.xxh3_128_digest(text)) for file, text in zip(files, texts, strict=True))
    with _parsing:
        if not (index := _indexes.get(key)):
            text_of = dict(zip(files, texts, strict=True))
            index = _indexes[key] = build_index(files, lambda f: parse_header(f, text_of[f] or header_text(f)))
    return index


def _text_if_whole(file: Source) -> bytes | None:
    try:
        return header_text(file)
    except InputError:  # it is met again, and reported with the other files' problems
        return None


def build_index(files: Sequence[Source], read_header: Callable[[Source], Header]) -> TensorIndex:
    """Indexes files of any format."""
    headers: list[Header] = []
    file_of: dict[str, Source] = {}
    with Problems() as problems:
        for file in files:
            with problems.checking():
                headers.append(header := read_header(file))
                if repeated := sorted(file_of.keys() & header.tensors.keys()):
                    cause = f"{repeated[0]} is in both {file_of[repeated[0]]} and {file}."
                    raise InputError(cause, "Keep the shards of one model in the folder.")
                file_of |= dict.fromkeys(header.tensors, file)
    return TensorIndex(headers)


def _shared_table(tensors: dict[str, Tensor]) -> _Table:
    names = tuple(sorted(tensors))
    table = _tables.get(hash(names))
    if not table or table.slots.keys() != tensors.keys():
        table = _Table(tuple(map(tensors.__getitem__, names)), {name: slot for slot, name in enumerate(names)})
        _tables[hash(names)] = table
    return table
