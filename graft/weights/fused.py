"""Tensors that files hold joined or transposed, such as Phi's qkv_proj and gpt-oss's experts.

A tensor's last two axes are a matrix, and any others count its matrices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Placement:
    """Where a part lies in a fused tensor: in the rows (axis -2) or columns (axis -1) `range(start, stop, step)`."""

    axis: Literal[-2, -1]
    start: int
    stop: int
    step: int
    total: int  # the fused tensor's size along the axis
    transposed: bool = False  # the part's rows are these columns

    @property
    def positions(self) -> range:
        return range(self.start, self.stop, self.step)

    def fused_shape(self, part_shape: tuple[int, ...]) -> tuple[int, ...]:
        *matrices, rows, columns = part_shape
        if self.axis == -2:
            return (*matrices, self.total, columns)
        return (*matrices, columns if self.transposed else rows, self.total)


def fuse_rows(parts: Sequence[tuple[Placement, Any]], rows: range, read: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Returns rows of one fused matrix, from the matrices of its parts. `read` gives the values of a slice of one."""
    first, matrix = parts[0]
    fused = np.empty((len(rows), first.fused_shape(matrix.shape)[-1]), matrix.dtype.name)
    for place, matrix in parts:
        if place.axis == -1:
            values = (
                read(matrix[:, rows.start : rows.stop]).T if place.transposed else read(matrix[rows.start : rows.stop])
            )
            fused[:, place.start : place.stop : place.step] = values
        elif overlap := range(max(rows.start, place.start), min(rows.stop, place.stop)):
            values = read(matrix[overlap.start - place.start : overlap.stop - place.start])
            fused[overlap.start - rows.start : overlap.stop - rows.start] = values
    return fused


def by_matrix(rows: range, height: int) -> Iterator[tuple[int, range]]:
    """Cuts rows that are counted through all of a tensor's matrices into (matrix, its rows)."""
    for matrix in range(rows.start // height, -(-rows.stop // height)):
        first = matrix * height
        yield matrix, range(max(rows.start - first, 0), min(rows.stop - first, height))
