"""Keeps what the passes of a merge have found, for later reads, and for other merges that differ only in numbers."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class _Total(NamedTuple):
    given: Hashable
    compressed: bytes  # a histogram is mostly zeros
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass
class Statistics:
    """Totals and health checks of one list of models under one method. It stops growing at `room` bytes."""

    room: int
    bad_inputs: dict[str, set[int]] = field(default_factory=dict)  # of each checked tensor, by position in its sources
    _totals: dict[Hashable, _Total] = field(default_factory=dict)

    def get(self, key: Hashable, given: Hashable) -> np.ndarray | None:
        """Returns the total under `key`, if it was found with the same parameters `given`."""
        if (total := self._totals.get(key)) is None or total.given != given:
            return None
        return np.frombuffer(zlib.decompress(total.compressed), total.dtype).reshape(total.shape).copy()

    def put(self, key: Hashable, given: Hashable, total: np.ndarray) -> None:
        if replaced := self._totals.pop(key, None):
            self.room += len(replaced.compressed)
        if len(compressed := zlib.compress(total.tobytes(), 1)) <= self.room:
            self._totals[key] = _Total(given, compressed, total.dtype, total.shape)
            self.room -= len(compressed)
