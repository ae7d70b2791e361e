"""Encodes a GGUF file, a few rows at a time."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from graft.core.errors import InputError
from graft.core.progress import progress, warn
from graft.core.storage import Json
from graft.weights.dtypes import NUMPY, Overflow, parse_dtype

F16_MAX = 65504.0

_LIMITS = {"F32": math.inf, "F16": 65520.0, "BF16": 2.0**128 - 2.0**119, "Q8_0": 127 * F16_MAX}  # rounded to inf
_KINDS = gguf.GGUFValueType
_VALUE_KINDS = {bool: _KINDS.BOOL, int: _KINDS.UINT32, float: _KINDS.FLOAT32, str: _KINDS.STRING, list: _KINDS.ARRAY}
HEAL = "Repair the model with `graft heal`, and export the result."


@dataclass(frozen=True)
class GgufTensor:
    name: str
    source: str  # its name in the model
    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[np.ndarray]]  # whole rows in float32, in order
    stays_f32: bool = True  # llama.cpp takes other types only for the large matrices
    is_weight: bool = True  # else it is computed from the config, and may hold any finite value


@dataclass(frozen=True)
class Encoding:
    """One of GGUF's element types."""

    name: str

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.name]

    @property
    def file_type(self) -> int:
        return int(gguf.LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"])

    def of(self, tensor: GgufTensor) -> "Encoding":
        """Returns the type of a tensor, in a file of this type."""
        if tensor.stays_f32:
            return Encoding("F32")
        return Encoding("F16") if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[self.kind][0] else self

    def nbytes(self, shape: tuple[int, ...]) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(shape) // values * size

    def holds(self, magnitude: float) -> bool:
        return magnitude < _LIMITS[self.name]

    def encode(self, rows: np.ndarray) -> memoryview:
        with np.errstate(all="ignore"):  # Q8_0 divides by a scale that may be all but zero
            encoded = gguf.quantize(rows, self.kind) if self.name == "Q8_0" else rows.astype(NUMPY[self.name])
        return encoded.ravel().view(np.uint8).data


def parse_encoding(name: str) -> Encoding:
    try:
        dtype = "Q8_0" if name.strip().upper() == "Q8_0" else parse_dtype(name)
    except InputError:
        dtype = name
    if dtype not in _LIMITS:
        fix = "Use f16, bf16, q8_0 or f32. llama-quantize makes the other types from an f16 or bf16 file."
        raise InputError(f"`{name}` is not a type that graft writes to GGUF.", fix)
    return Encoding(dtype)


@dataclass(frozen=True)
class GgufFile:
    architecture: str
    keys: Json
    tensors: list[GgufTensor]
    encoding: Encoding
    card_keys: Json = field(default_factory=dict)  # they describe the model, and change nothing that it computes

    def variants(self) -> list["GgufFile"]:
        """Returns the files that count as this export: itself, and one that was written without a card's keys."""
        return [self, replace(self, card_keys={})] if self.card_keys else [self]

    @property
    def tensor_bytes(self) -> int:
        return sum(_padded(self.encoding.of(tensor).nbytes(tensor.shape)) for tensor in self.tensors)

    @property
    def size(self) -> int:
        return len(self._header) + self.tensor_bytes

    def contents(self) -> Iterator[tuple[int, memoryview]]:
        """Yields the file's bytes in order, with their offsets."""
        with progress("export", self.size, "bytes") as bar:
            for data in self._pieces():
                yield int(bar.done), data
                bar.advance(len(data))

    def sha256(self) -> str:
        hashed = hashlib.sha256()
        for _, data in self.contents():
            hashed.update(data)
        return hashed.hexdigest()

    def _pieces(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for tensor in self.tensors:
            encoding = self.encoding.of(tensor)
            yield from map(encoding.encode, _checked_blocks(tensor, encoding))
            size = encoding.nbytes(tensor.shape)
            if padding := _padded(size) - size:
                yield memoryview(bytes(padding))

    @cached_property
    def _header(self) -> bytes:
        """Only the header comes from the gguf library, which needs a local file and whole tensors."""
        general = {"general.file_type": self.encoding.file_type, "general.quantization_version": 2}
        with tempfile.TemporaryDirectory() as folder:
            writer = gguf.GGUFWriter(path := Path(folder, "header"), self.architecture)
            for key, value in (general | self.keys | self.card_keys).items():
                writer.add_key_value(key, value, _VALUE_KINDS[type(value)])
            for tensor in self.tensors:
                encoding = self.encoding.of(tensor)
                size = encoding.nbytes(tensor.shape)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, encoding.kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.close()
            header = path.read_bytes()
        return header.ljust(_padded(len(header)), b"\0")


def _padded(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _checked_blocks(tensor: GgufTensor, encoding: Encoding) -> Iterator[np.ndarray]:
    largest = 0.0
    for rows in tensor.blocks():
        magnitude = float(np.abs(rows).max())
        if not np.isfinite(magnitude):
            raise Overflow(f"{tensor.source} holds a value that is not finite ({magnitude}).", HEAL)
        if not encoding.holds(magnitude):
            raise Overflow(f"{tensor.source} holds {magnitude:g}, which overflows {encoding.name}.", HEAL)
        largest = max(largest, magnitude)
        yield rows
    if largest > F16_MAX and tensor.is_weight:
        warn(f"{tensor.source} holds {largest:g}, which no healthy model does. {HEAL}")
