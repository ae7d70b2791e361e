"""The header of a safetensors file: which tensors it holds, and where."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graft.core.errors import InputError
from graft.core.storage import refuse_lfs_pointer
from graft.weights.dtypes import BITS
from graft.weights.sources import Source

MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.size * BITS[self.dtype] // 8


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    offsets: dict[str, int]  # from the start of the file
    metadata: dict[str, str]
    file_size: int
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the tensors that are not row-major


def header_text(file: Source) -> bytes:
    size = file.size
    start = file.read_bytes(0, min(size, 64))
    refuse_lfs_pointer(file, start)
    if start.startswith(b"GGUF"):
        raise InputError(f"{file} is a GGUF file, which graft cannot read.", "Use the model that it was made from.")
    length = int.from_bytes(start[:8], "little")
    if size < 8 or length > MAX_HEADER_BYTES:
        raise _damaged(file, "it does not start with a header of at most 100 MB")
    if 8 + length > size:
        raise _damaged(file, f"it is cut short inside its header, at {size:,} bytes")
    return file.read_bytes(8, 8 + length)


def parse_header(file: Source, text: bytes) -> Header:
    try:
        header = _parse(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    except MemoryError:
        raise _damaged(file, "its header does not fit in memory") from None
    if header.file_size != file.size:
        raise _damaged(file, f"it should have {header.file_size:,} bytes but has {file.size:,}")
    return header


def _parse(text: bytes) -> Header:
    entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    if not isinstance(entries, dict):
        raise ValueError("its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a map of strings")
    "".join([*entries, *metadata, *metadata.values()]).encode()  # JSON can spell half a character, and UTF-8 cannot
    tensors, offsets, position = {}, {}, 0
    for begin, end, tensor in sorted((_entry(*item) for item in entries.items()), key=lambda span: span[:2]):
        if begin != position or (end - begin) * 8 != tensor.size * BITS[tensor.dtype]:
            raise ValueError(f"the bytes of {tensor.name} do not fit its shape or its neighbours")
        tensors[tensor.name], offsets[tensor.name], position = tensor, 8 + len(text) + begin, end
    return Header(tensors, offsets, metadata, 8 + len(text) + position)


def _entry(name: str, entry: Any) -> tuple[int, int, Tensor]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            dtype in BITS and are_counts([begin, end]) and is_shape(shape)
        ):
            return begin, end, Tensor(name, dtype, tuple(shape))
    raise ValueError(f"the entry for {name} is not a known dtype, a shape and two offsets")


def are_counts(numbers: Iterable[Any]) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)


def is_shape(shape: Sequence[Any]) -> bool:
    """Tells whether NumPy can give an array this shape, even an empty one."""
    return len(shape) <= 32 and are_counts(shape) and math.prod(filter(None, shape)) < 2**60


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("its header names something twice")
    return entries


def _damaged(file: Source, reason: str) -> InputError:
    return InputError(f"{file} is not a whole safetensors file: {reason}.", "Download or copy it again.")


def lay_out(tensors: Iterable[Tensor], metadata: dict[str, str]) -> tuple[bytes, Header]:
    """Returns a file's first bytes, and where its tensors go. Wider types come first, so that all stay aligned."""
    ordered = sorted(tensors, key=lambda tensor: -BITS[tensor.dtype])
    metadata = {**metadata, "format": "pt"}
    entries: dict[str, Any] = {"__metadata__": metadata}
    position = 0
    for tensor in ordered:
        span = [position, position + tensor.nbytes]
        position += tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    offsets = {tensor.name: len(start) + entries[tensor.name]["data_offsets"][0] for tensor in ordered}
    return start, Header({tensor.name: tensor for tensor in ordered}, offsets, metadata, len(start) + position)
