"""Quantized models. FP8 with a scale for each block is read as plain weights; the other kinds are refused."""

from dataclasses import replace

import numpy as np

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.models.config import ModelConfig
from graft.weights.dtypes import parse_dtype
from graft.weights.reader import Checkpoint, Derived, float_rows

_SCALES = "_scale_inv"  # despite the name, a stored value is multiplied by it


def dequantized(stored: Checkpoint, config: ModelConfig, model: str, dtype: str | None = None) -> Checkpoint:
    """Returns the weights with their scales applied, in `dtype` or else in the type that the config states."""
    if block := config.fp8_block:
        return Fp8Blocks(stored, block, parse_dtype(dtype or config.dtype or "bfloat16"), model)
    # Fine-tuning tools leave the setting behind in models whose weights they have restored.
    packed = any(
        len(t.shape) > 1 and t.dtype.startswith(("F8", "F4", "I8", "U8", "I32")) for t in stored.tensors.values()
    )
    if packed and (settings := config.quantization):
        method = settings.get("quant_method", "unknown") if isinstance(settings, dict) else settings
        cause = f"{model} is quantized ({method}), and of such models graft reads only FP8 with block scales."
        raise InputError(cause, "Use the unquantized model.")
    return stored


class Fp8Blocks(Derived):
    def __init__(self, stored: Checkpoint, block: tuple[int, int], dtype: str, model: str) -> None:
        super().__init__(stored)
        self.block = block
        self.fingerprint = digest(stored.fingerprint, str(block), dtype)
        for name, tensor in stored.tensors.items():
            if tensor.dtype.startswith("F8_E4M3"):
                scales = self.tensors.pop(name + _SCALES, None)
                blocks = tuple(-(-length // size) for length, size in zip(tensor.shape, block, strict=False))
                if not scales or len(tensor.shape) != 2 or scales.shape != blocks:
                    cause = f"{model}: {name} is FP8, but has no {name + _SCALES} with one value for each block."
                    raise InputError(cause, "Download it again, or use the unquantized model.")
                self.tensors[name] = replace(tensor, dtype=dtype)
                self.computed.add(name)

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        height, width = self.block
        values = float_rows(self.base, name, rows, ahead)
        first = rows.start // height
        scales = float_rows(self.base, name + _SCALES, range(first, rows[-1] // height + 1))
        for band, row in enumerate(scales[:, np.arange(values.shape[1]) // width], start=first):
            values[max(0, band * height - rows.start) : (band + 1) * height - rows.start] *= row
        return values
