"""A GGUF file's bytes, a few rows at a time."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from graft.core.progress import progress, warn
from graft.core.storage import Json
from graft.export.gguf.encoding import F16_MAX, Encoding
from graft.export.gguf.tensors import GgufTensor
from graft.weights.dtypes import Overflow

_KINDS = gguf.GGUFValueType
_VALUE_KINDS = {bool: _KINDS.BOOL, int: _KINDS.UINT32, float: _KINDS.FLOAT32, str: _KINDS.STRING, list: _KINDS.ARRAY}
_HEAL = "Repair the model with `graft heal`, and export the result."


@dataclass(frozen=True)
class GgufFile:
    architecture: str
    keys: Json
    tensors: list[GgufTensor]
    encoding: Encoding

    @property
    def tensor_bytes(self) -> int:
        return sum(_padded(self.encoding.of(tensor.shape).nbytes(tensor.shape)) for tensor in self.tensors)

    @property
    def size(self) -> int:
        return len(self._header) + self.tensor_bytes

    def contents(self) -> Iterator[tuple[int, memoryview]]:
        """The file's bytes in order, with their offsets."""
        with progress("export", self.size, "bytes") as bar:
            for data in self._pieces():
                yield int(bar.done), data
                bar.advance(len(data))

    def _pieces(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for tensor in self.tensors:
            encoding = self.encoding.of(tensor.shape)
            yield from map(encoding.encode, _checked_blocks(tensor, encoding))
            size = encoding.nbytes(tensor.shape)
            if padding := _padded(size) - size:
                yield memoryview(bytes(padding))

    @cached_property
    def _header(self) -> bytes:
        """From the library, which writes only to a local file, and only whole tensors."""
        general = {"general.file_type": self.encoding.file_type, "general.quantization_version": 2}
        with tempfile.TemporaryDirectory() as folder:
            writer = gguf.GGUFWriter(path := Path(folder, "header"), self.architecture)
            for key, value in (general | self.keys).items():
                writer.add_key_value(key, value, _VALUE_KINDS[type(value)])
            for tensor in self.tensors:
                encoding = self.encoding.of(tensor.shape)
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
            raise Overflow(f"{tensor.source} holds a value that is not finite ({magnitude}).", _HEAL)
        if not encoding.holds(magnitude):
            raise Overflow(f"{tensor.source} holds {magnitude:g}, which overflows {encoding.name}.", _HEAL)
        largest = max(largest, magnitude)
        yield rows
    if largest > F16_MAX:
        warn(f"{tensor.source} holds {largest:g}, which no healthy model does. {_HEAL}")
