"""Compiles loops to machine code that runs without the GIL and is cached on disk.

The cache notices changes to a kernel's own file only. After changing a kernel that another file calls, touch that file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

STRIP = 1024  # values that a kernel's running arrays hold, so that they stay in the first-level cache


def kernel(function: Function) -> Function:
    """Compiles a function whose arithmetic is done exactly as written."""
    return _compiled(function, fastmath=False)


def inner_kernel(function: Function) -> Function:
    """Like `kernel`, for one that is called very often. It cannot allocate, so it counts no references to arrays."""
    return _compiled(function, fastmath=False, _nrt=False)


def summing_kernel(function: Function) -> Function:
    """Compiles a function whose sums may be regrouped into vector lanes. The grouping is fixed for one CPU type."""
    return _compiled(function, fastmath={"reassoc", "contract"})


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # numba has no folder that it may write to, so each run compiles
        dispatcher._cache = _QuickCache(function)
    return dispatcher


class _QuickCache(FunctionCache):
    """Loads a cached kernel without importing the compiler.

    numba's public `cache=True` imports all of it even on a hit, which is a third of a merge's start-up.
    This class uses private names, so numba has an upper bound and tests/merge/test_jit.py checks them.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk must not stop a merge that writes elsewhere
            super().save_overload(sig, data)


def _wide_vectors(context: Any) -> Any:
    """Lets the calling kernel use 512-bit vectors, which LLVM avoids on Intel. It would regroup a `summing_kernel`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` lacks this one

    return numba.void(), generate


def _bitcast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda context, value: (target(source), generate))


prefer_wide_vectors: Any = intrinsic(_wide_vectors)
bits_of = _bitcast(numba.float32, numba.uint32)
float_of = _bitcast(numba.uint32, numba.float32)
