"""Element types, by their safetensors names."""

import ml_dtypes
import numpy as np

from graft.core.errors import InputError

NUMPY: dict[str, np.dtype] = {
    name: np.dtype(kind)
    for name, kind in {
        "F64": np.float64,
        "I64": np.int64,
        "U64": np.uint64,
        "C64": np.complex64,
        "F32": np.float32,
        "I32": np.int32,
        "U32": np.uint32,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "I16": np.int16,
        "U16": np.uint16,
        "BOOL": np.bool_,
        "I8": np.int8,
        "U8": np.uint8,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items()
}
# The types narrower than a byte are packed, so they have no NumPy form and pass through as bytes.
BITS = {name: 8 * kind.itemsize for name, kind in NUMPY.items()} | {"F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
CONFIG_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

_SPELLINGS = (
    {name: dtype for dtype, name in CONFIG_NAMES.items()}
    | {dtype.lower(): dtype for dtype in CONFIG_NAMES}
    | {"fp32": "F32", "float": "F32", "fp16": "F16", "half": "F16", "double": "F64"}
)


def parse_dtype(name: str) -> str:
    """Returns the safetensors name for `bfloat16`, `bf16`, `torch.float16` and the like."""
    if dtype := _SPELLINGS.get(name.strip().lower().removeprefix("torch.")):
        return dtype
    raise InputError(f"`{name}` is not a type for weights.", "Use bfloat16, float16 or float32.")


def is_float(dtype: str) -> bool:
    return dtype.startswith(("F", "BF"))


class Overflow(InputError):
    """A value does not fit the type that was asked for."""


def cast(values: np.ndarray, dtype: str, tensor: str) -> np.ndarray:
    """Casts values, rounding to nearest even. Raises `Overflow` if a finite value would become infinite."""
    if values.dtype == NUMPY[dtype]:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(NUMPY[dtype])
        if not np.isfinite(rounded).all() and (lost := np.isfinite(values) & ~np.isfinite(rounded)).any():
            cause = f"{tensor} holds {float(values[lost][0]):g}, which overflows {CONFIG_NAMES.get(dtype, dtype)}."
            fix = "Write a type with a wider range, such as bfloat16 or float32. If it is damage, run `graft heal`."
            raise Overflow(cause, fix)
    return rounded
