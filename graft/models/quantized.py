"""Quantized models. FP8 and MXFP4 are read as plain weights, with their scales applied. Others can only be copied."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.models.config import ModelConfig
from graft.models.mxfp4 import Mxfp4Weights, mxfp4_weights
from graft.models.tensor_names import is_recomputed
from graft.weights.dtypes import BITS, CONFIG_NAMES, NUMPY, is_float, parse_dtype
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint, Derived

# A stored value is multiplied by its scale, even where the name says "inv".
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_COMFY_SCALE = "scale_weight"
# What only an FP8 kernel needs. Beside a weight: the scales of its activations, and ComfyUI's note of its format.
_FOR_KERNELS = re.compile(r"((input|output|activation)_scale(_ub)?|scale_input|comfy_quant)$")
_KV_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_scale$")
_COMFY_MARKER = "scaled_fp8"
# The last part of the name of a tensor that holds weights, or the codes that stand for them.
_WEIGHTS = re.compile(r"(^|\.)(\w*weight\w*|\w+_proj(_blocks)?|codes|trellis|W_q|_data)$")
_BITSANDBYTES = re.compile(r"\.(absmax|quant_state\.\w+|SCB)$")  # its codes may be stored under a float type
# Methods that always store codes. Others, such as BitNet, may quantize plain weights each time they are loaded.
_STORE_CODES = ("gptq", "awq", "bitsandbytes", "mxfp4", "exl2", "exl3", "hqq", "aqlm", "eetq", "auto-round", "modelopt")
_USE_UNQUANTIZED = "Use the unquantized model."


class Quantized(InputError):
    """The tensors hold codes that graft cannot turn into weights."""


class Scales(NamedTuple):
    name: str
    block: tuple[int, int]  # the rows and columns that share one scale


def dequantized(stored: Checkpoint, config: ModelConfig, model: str, dtype: str | None = None) -> Checkpoint:
    """Returns the weights with their scales applied, in `dtype` or else in the type that the config states."""
    if config.model_type == "gpt_oss" and (packed := mxfp4_weights(stored.tensors)):
        stored = Mxfp4Weights(stored, packed, parse_dtype(dtype or config.dtype or "bfloat16"))
    for tensor in stored.tensors.values():
        if _is_codes(tensor, config):
            settings = config.quantization
            method = settings.get("quant_method") if isinstance(settings, dict) else settings
            found = ", ".join(map(str, filter(None, [method, f"{tensor.name} is {tensor.dtype}"])))
            cause = (
                f"{model} is quantized ({found}), and of such models graft computes only with FP8 and gpt-oss's MXFP4."
            )
            raise Quantized(cause, _USE_UNQUANTIZED)
    scales = _find_scales(stored.tensors, config, model)
    if not scales:
        return stored
    return Fp8Weights(stored, scales, parse_dtype(dtype or config.dtype or "bfloat16"), config.fp8_block)


def promises_codes(config: ModelConfig) -> bool:
    """Whether the config's quantization settings would be untrue beside plain weights."""
    settings = config.quantization
    return config.is_fp8 or (isinstance(settings, dict) and settings.get("quant_method") in _STORE_CODES)


class Fp8Weights(Derived):
    """Multiplies each FP8 value by the scale of its tensor, channel or block."""

    tables = ("tensors", "computed", "scales")

    def __init__(self, stored: Checkpoint, scales: dict[str, Scales], dtype: str, block: object) -> None:
        super().__init__(stored)
        self.scales, self.computed = scales, set(scales)
        self.fingerprint = digest(stored.fingerprint, str(block), dtype)
        self.metadata = {key: value for key, value in stored.metadata.items() if key != "_quantization_metadata"}
        dropped = _only_for_fp8(stored.tensors, scales)
        self.tensors = {
            name: replace(tensor, dtype=dtype) if name in scales else tensor
            for name, tensor in stored.tensors.items()
            if name not in dropped
        }

    def row_size(self, name: str) -> int:
        return _matrix_shape(self.tensors[name])[1]

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        scales_name, (block_height, block_width) = self.scales[name]
        height, width = _matrix_shape(self.tensors[name])
        codes = self.base.read_flat(name, rows.start * width, rows.stop * width, ahead=ahead)
        values = codes.astype(np.float32).reshape(-1, width)
        if self.base.tensors[scales_name].size == 1:
            return values * self.base.read_flat(scales_name, 0, 1).astype(np.float32)
        bands_per_matrix, blocks_per_band = _grid((height, width), (block_height, block_width))
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)  # fused experts are several matrices
        bands = matrix * bands_per_matrix + row // block_height
        first, stop = int(bands[0]), int(bands[-1]) + 1
        scales = self.base.read_flat(scales_name, first * blocks_per_band, stop * blocks_per_band)
        scales = scales.astype(np.float32).reshape(-1, blocks_per_band)
        values *= scales[:, np.arange(width) // block_width][bands - first]
        return values


def _is_codes(tensor: Tensor, config: ModelConfig) -> bool:
    """Whether the tensor belongs to a quantized form other than FP8.

    The config alone does not tell: fine-tuning tools leave its setting behind in models that they have restored.
    """
    if _BITSANDBYTES.search(tensor.name):
        return True
    if len(tensor.shape) < 2 or tensor.dtype in (*CONFIG_NAMES, "BOOL") or is_recomputed(tensor.name):
        return False
    if _is_fp8(tensor) or tensor.dtype == "F8_E8M0":
        return bool(config.quantization) and not config.is_fp8
    return BITS[tensor.dtype] <= 32 and bool(config.quantization or _WEIGHTS.search(tensor.name))


def _find_scales(tensors: dict[str, Tensor], config: ModelConfig, model: str) -> dict[str, Scales]:
    """Finds the scales of each tensor that has them. FP8 with no scale and no config is a plain, narrow float."""
    found: dict[str, Scales] = {}
    if not config.is_fp8 and not any("scale" in name or _is_fp8(tensor) for name, tensor in tensors.items()):
        return found
    for name, tensor in tensors.items():
        scales = [tensors[other] for other in _scale_names(tensor, config) if other in tensors]
        if not scales and not (config.is_fp8 and _is_fp8(tensor)):
            continue
        if not _is_fp8(tensor) and not scales[0].name.endswith(_COMFY_SCALE):
            raise Quantized(
                f"{model}: {name} is {tensor.dtype}, not FP8, but has a {scales[0].name}.", _USE_UNQUANTIZED
            )
        block = _block_of(tensor, scales[0], config) if len(scales) == 1 else None
        if not block:
            cause = f"{model}: {name} is FP8, but has no scale with one value for each block, channel or tensor."
            raise Quantized(cause, "Download it again with its config.json, or use the unquantized model.")
        found[name] = Scales(scales[0].name, block)
    _check_accounted_for(tensors, found, model)
    return found


def _scale_names(tensor: Tensor, config: ModelConfig) -> list[str]:
    is_weight = tensor.name.rpartition(".")[2] == "weight"
    if not is_weight and not _is_fp8(tensor):
        return []
    names = [tensor.name + suffix for suffix in _SCALE_SUFFIXES]
    if is_weight:
        module = tensor.name.removesuffix("weight")
        names.append(module + _COMFY_SCALE)
        if config.is_fp8 and _is_fp8(tensor):
            names.append(module + "scale")
    return names


def _block_of(tensor: Tensor, scales: Tensor, config: ModelConfig) -> tuple[int, int] | None:
    """Works out which values share a scale. Only the config can give a block's size, since the last may be cut."""
    if not is_float(scales.dtype) or scales.dtype not in NUMPY:
        return None
    height, width = matrix = _matrix_shape(tensor)
    if scales.size == 1 and (len(scales.shape) < 2 or not config.fp8_block):
        return matrix
    blocks = [(height, width), (1, width), (height, 1)]
    shape = scales.shape + (1,) * (len(tensor.shape) - len(scales.shape)) if len(scales.shape) < 2 else scales.shape
    for block in [config.fp8_block, *blocks] if config.fp8_block else blocks:
        if shape == (*tensor.shape[:-2], *_grid(matrix, block)):
            return block
    return None


def _only_for_fp8(tensors: dict[str, Tensor], scales: dict[str, Scales]) -> set[str]:
    """Returns the tensors that have no meaning once the scales are applied."""
    modules = {name.rpartition(".")[0] for name in scales}
    return {each.name for each in scales.values()} | {
        name
        for name, tensor in tensors.items()
        if (name.rpartition(".")[0] in modules and _FOR_KERNELS.search(name))
        or (tensor.size == 1 and _KV_CACHE_SCALE.search(name))
        or name.endswith(_COMFY_MARKER)
    }


def _check_accounted_for(tensors: dict[str, Tensor], scales: dict[str, Scales], model: str) -> None:
    """Refuses a tensor beside FP8 weights that graft does not know, and that may be needed to read them."""
    fp8 = [name for name, tensor in tensors.items() if _is_fp8(tensor) and _WEIGHTS.search(name)]
    modules = {name.rpartition(".")[0]: name for name in fp8}
    if not modules:
        return
    for name in sorted(tensors.keys() - _only_for_fp8(tensors, scales)):
        module, _, last = name.rpartition(".")
        if module in modules and re.search("scale|zero|offset|g_idx", last):
            cause = f"{model}: {modules[module]} is FP8, and graft does not know how to apply {name} to it."
            raise Quantized(cause, _USE_UNQUANTIZED)


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(("F8_E4M3", "F8_E5M2")) and tensor.size > 0


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    *_, height, width = (1, 1, *tensor.shape)
    return height, width


def _grid(matrix: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    """Counts the blocks along each axis of a matrix."""
    return -(-matrix[0] // block[0]), -(-matrix[1] // block[1])
