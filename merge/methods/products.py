"""The dot products of all pairs of rows, which is most of the work in a Karcher mean of many models.

The order of the additions decides the last bit of a merge, so there is one order for each CPU type: that of
`add_products`. With AVX-512, `add_products_wide` has the same order, and is up to twice as fast.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from graft.merge.methods.jit import STRIP, kernel, summing_kernel

LANES, ROWS = 16, 4
NOTHING_UPCOMING = np.zeros(1, np.int64)


@summing_kernel
def add_products(x: np.ndarray, gram: np.ndarray) -> None:
    """Fills the lower triangle, three rows by three at a time so that each load serves three products.

    Strips are summed in float32 and added up in float64.
    """
    last = len(x) - 1
    sums = np.empty(9, np.float32)
    for start in range(0, x.shape[1], STRIP):
        stop = start + STRIP
        for i in range(0, len(x), 3):
            a, b, c = x[i, start:stop], x[min(i + 1, last), start:stop], x[min(i + 2, last), start:stop]
            for k in range(0, i + 1, 3):
                p, q, r = x[k, start:stop], x[min(k + 1, last), start:stop], x[min(k + 2, last), start:stop]
                ap = aq = ar = bp = bq = br = cp = cq = cr = np.float32(0)
                for j in range(len(a)):
                    ap, aq, ar = ap + a[j] * p[j], aq + a[j] * q[j], ar + a[j] * r[j]
                    bp, bq, br = bp + b[j] * p[j], bq + b[j] * q[j], br + b[j] * r[j]
                    cp, cq, cr = cp + c[j] * p[j], cq + c[j] * q[j], cr + c[j] * r[j]
                sums[0], sums[1], sums[2], sums[3], sums[4] = ap, aq, ar, bp, bq
                sums[5], sums[6], sums[7], sums[8] = br, cp, cq, cr
                for row in range(min(3, len(x) - i)):
                    for column in range(min(3, len(x) - k)):
                        gram[i + row, k + column] += sums[3 * row + column]


@cache
def wide_interleave() -> int:
    """Returns the `interleave` with which `add_products_wide` gives the bits of `add_products` on this CPU, or else 0.

    It is 1 on Intel and 2 on AMD's Zen 5. With 0, `add_products_wide` only calls `add_products`.
    """
    if binding.get_host_cpu_features().get("avx512f"):
        for interleave in (1, 2):
            x = np.sin(np.arange(6 * (STRIP + interleave * LANES), dtype=np.float32) ** 2).reshape(6, -1)
            grams = np.zeros((2, 6, 6))
            add_products(x, grams[0])
            add_products_wide(x, grams[1], interleave, NOTHING_UPCOMING)
            if np.array_equal(*np.tril(grams)):
                return interleave
    return 0


@kernel
def add_products_wide(x: np.ndarray, gram: np.ndarray, interleave: int, upcoming: np.ndarray) -> None:
    """Does what `add_products` does, four rows by four at a time. `interleave` running sums take the vectors in turn.

    Meanwhile it fetches, from each address in `upcoming`, a strip of 16-bit values into the CPU's cache.
    """
    if not interleave or x.shape[1] % (interleave * LANES):
        add_products(x, gram)
        return
    sums, done = np.empty(ROWS * ROWS, np.float32), 0
    for start in range(0, x.shape[1], STRIP):
        stop = min(start + STRIP, x.shape[1])
        for i in range(0, len(x), ROWS):
            for k in range(0, i + 1, ROWS):
                ahead, done = upcoming[min(done, len(upcoming) - 1)] or np.int64(x.ctypes.data), done + 1
                if k < i:
                    _block(x, i, k, start, stop, interleave, ahead, sums)
                else:
                    _diagonal_block(x, i, k, start, stop, interleave, ahead, sums)
                for row in range(min(ROWS, len(x) - i)):
                    for column in range(min(ROWS, len(x) - k)):
                        gram[i + row, k + column] += sums[ROWS * row + column]


def _block_products(is_diagonal: bool) -> Any:
    """Generates `sums = x[i : i + 4, start:stop] @ x[k : k + 4, start:stop].T`. The last row stands for any past it.

    It is LLVM IR, since numba has no vector type.
    """
    vector = ir.VectorType(ir.FloatType(), LANES)
    pairs = [(min(r, c), max(r, c)) if is_diagonal else (r, c) for r in range(ROWS) for c in range(ROWS)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, i, k, start, stop, interleave, ahead, _ = arguments
        x, sums = (context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, -1))
        height, width = cgutils.unpack_tuple(builder, x.shape)
        last = builder.sub(height, height.type(1))
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )
        pointer, flag = cgutils.voidptr_t, ir.IntType(32)
        prefetch = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag]), "llvm.prefetch.p0"
        )

        def load(first: Any, row: int, column: Any) -> Any:
            index = builder.add(first, first.type(row))
            index = builder.select(builder.icmp_signed("<", index, last), index, last)
            place = builder.gep(x.data, [builder.add(builder.mul(index, width), column)])
            return builder.load(builder.bitcast(place, vector.as_pointer()), align=4)

        totals = {pair: cgutils.alloca_once_value(builder, vector(None)) for pair in dict.fromkeys(pairs)}
        step = builder.mul(interleave, start.type(LANES))
        # The running sums are taken one after another, since the registers hold only one for each pair.
        with cgutils.for_range_slice(builder, start, builder.add(start, step), start.type(LANES)) as (first, _):
            running = {pair: cgutils.alloca_once_value(builder, vector(None)) for pair in totals}
            with cgutils.for_range_slice(builder, first, stop, step) as (column, _):
                soon = builder.inttoptr(builder.add(ahead, builder.add(column, column)), pointer)
                builder.call(prefetch, [soon, flag(0), flag(2), flag(1)])  # to read, into the second level, as data
                left = [load(i, row, column) for row in range(ROWS)]
                right = left if is_diagonal else [load(k, row, column) for row in range(ROWS)]
                for (r, c), each in running.items():
                    builder.store(builder.call(multiply_add, [left[r], right[c], builder.load(each)]), each)
            for pair, total in totals.items():
                builder.store(builder.fadd(builder.load(total), builder.load(running[pair])), total)
        lane_sums = _sums_of_lanes(builder, [builder.load(totals[pair]) for pair in pairs])
        builder.store(lane_sums, builder.bitcast(sums.data, vector.as_pointer()), align=4)

    def typed(_: Any, x: Any, i: Any, k: Any, start: Any, stop: Any, interleave: Any, ahead: Any, sums: Any) -> Any:
        return numba.void(x, *[numba.intp] * 6, sums), generate

    return intrinsic(typed)


def _sums_of_lanes(builder: Any, vectors: list[Any]) -> Any:
    """Returns a vector of each vector's sum. Halves are added to each other, until one lane is left of each."""
    while len(vectors) > 1:
        half = len(vectors) // 2
        lower = [lane for lane in range(2 * LANES) if not lane & half]
        masks = [ir.VectorType(ir.IntType(32), LANES)([lane + shift for lane in lower]) for shift in (0, half)]
        vectors = [
            builder.fadd(*(builder.shuffle_vector(one, other, mask) for mask in masks))
            for one, other in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


_block, _diagonal_block = _block_products(False), _block_products(True)
