"""GGUF's element types, and values as their bytes."""

import math
from dataclasses import dataclass

import gguf
import numpy as np

from graft.core.errors import InputError
from graft.weights.dtypes import NUMPY, parse_dtype

F16_MAX = 65504.0
_LIMITS = {"F32": math.inf, "F16": 65520.0, "BF16": 2.0**128 - 2.0**119, "Q8_0": 127 * F16_MAX}  # rounded to inf


@dataclass(frozen=True)
class Encoding:
    name: str

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.name]

    @property
    def file_type(self) -> int:
        return int(gguf.LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"])

    def of(self, shape: tuple[int, ...]) -> "Encoding":
        """A tensor's own, in a file of this type."""
        if len(shape) == 1:
            return Encoding("F32")
        return Encoding("F16") if shape[-1] % gguf.GGML_QUANT_SIZES[self.kind][0] else self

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
        mend = "Use f16, bf16, q8_0 or f32. llama-quantize makes the other types from an f16 or bf16 file."
        raise InputError(f"`{name}` is not a type that graft writes to GGUF.", mend)
    return Encoding(dtype)
