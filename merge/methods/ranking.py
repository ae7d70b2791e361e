"""Exact order statistics of a tensor in two passes, without holding it.

Floats sort like their bits. A histogram of the top 16 bits finds the bin that holds a rank, and a histogram of the
low 16 bits inside that bin finds the value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import uint32

from graft.merge.methods.jit import STRIP, bits_of, float_of, kernel
from graft.merge.methods.method import Tile, Tiles

BINS = 1 << 16


class Found(NamedTuple):
    values: np.ndarray
    above: np.ndarray  # how many entries are larger
    equal: np.ndarray


class Cut:
    """Splits each row's largest entries from the rest. Of equal entries, the earlier count as larger."""

    def __init__(self, thresholds: np.ndarray, ties_by_part: np.ndarray) -> None:
        self.thresholds, self.ties_by_part, self._left = thresholds, ties_by_part, ties_by_part.copy()

    def zero(self, tile: Tile, values: np.ndarray, largest: bool) -> None:
        """Zeroes the largest entries, or all the others."""
        if tile.opens_part:
            self._left[tile.part] = self.ties_by_part[tile.part]
        _zero(values, self.thresholds, self._left[tile.part], largest)


class Ranking:
    """Ranks each of the `rows` that `scores` gives for a tile, by magnitude unless `signed`.

    Building it is a pass. The scores must not depend on the method's numbers.
    """

    def __init__(self, tiles: Tiles, scores: Callable[[Tile], np.ndarray], rows: int, signed: bool = False) -> None:
        self.tiles, self.scores, self.mask = tiles, scores, uint32(0xFFFFFFFF if signed else 0x7FFFFFFF)
        self.count_type = uint32 if tiles.size < 2**32 else np.uint64
        self.coarse = tiles.total(
            lambda t, bins: _count_top(scores(t), self.mask, bins), (rows, BINS), self.count_type, fixed=True
        )

    def positives(self) -> np.ndarray:
        """How many entries are above zero by more than a subnormal."""
        return self.coarse[:, BINS // 2 + 1 :].sum(axis=1, dtype=np.int64)

    def find(self, ranks: np.ndarray) -> Found:
        """One pass for the entries at `ranks` [rows, any], where the largest has rank 1."""
        top, above_bin = _search(np.repeat(self.coarse, ranks.shape[1], axis=0), ranks.ravel())
        wanted = top.reshape(ranks.shape).astype(uint32)
        fine = self.tiles.total(
            lambda t, bins: _count_low(self.scores(t), self.mask, wanted, bins), (ranks.size, BINS), self.count_type
        )
        low, above = _search(fine, ranks.ravel() - above_bin)
        keys = (top << 16 | low).astype(uint32)
        values = np.where(keys >> 31, keys ^ 0x80000000, ~keys).view(np.float32)
        found = values, above_bin + above, fine[np.arange(ranks.size), low].astype(np.int64)
        return Found(*(each.reshape(ranks.shape) for each in found))

    def cuts(self, counts: np.ndarray) -> list[Cut]:
        """A cut for each column of `counts`. If one falls among equal entries, a further pass shares those out."""
        found = self.find(np.maximum(counts, 1))
        thresholds = np.where(counts > 0, found.values, np.float32(np.inf))
        ties = np.maximum(counts - found.above, 0)
        earlier = np.zeros((self.tiles.parts, *counts.shape), np.int64)
        if self.tiles.parts > 1 and ((ties < found.equal) & (ties > 0) & (thresholds > 0)).any():
            equal = self.tiles.total(
                lambda t, equal: _count_equal(self.scores(t), thresholds, equal[t.part]), earlier.shape, np.int64
            )
            earlier = equal.cumsum(axis=0) - equal
        by_part = np.maximum(ties - earlier, 0)
        return [Cut(thresholds[:, i].copy(), by_part[..., i].copy()) for i in range(counts.shape[1])]


@kernel
def _fill_keys(values: np.ndarray, mask: uint32, keys: np.ndarray) -> None:
    """Unsigned integers that sort as the floats do."""
    for j in range(len(values)):
        bits = uint32(bits_of(values[j]) & mask)
        keys[j] = uint32(~bits) if float_of(bits) < 0 else uint32(bits | 0x80000000)


@kernel
def _count_top(scores: np.ndarray, mask: uint32, bins: np.ndarray) -> None:
    keys = np.empty(STRIP, uint32)
    for i in range(len(scores)):
        counts = bins[i]
        for start in range(0, scores.shape[1], STRIP):
            strip = scores[i, start : start + STRIP]
            _fill_keys(strip, mask, keys)
            for j in range(len(strip)):
                counts[uint32(keys[j] >> 16)] += 1


@kernel
def _count_low(scores: np.ndarray, mask: uint32, wanted: np.ndarray, bins: np.ndarray) -> None:
    keys = np.empty(STRIP, uint32)
    for i in range(len(scores)):
        for start in range(0, scores.shape[1], STRIP):
            strip = scores[i, start : start + STRIP]
            _fill_keys(strip, mask, keys)
            for k in range(wanted.shape[1]):
                top, counts = wanted[i, k], bins[i * wanted.shape[1] + k]
                for j in range(len(strip)):
                    if uint32(keys[j] >> 16) == top:
                        counts[uint32(keys[j] & 0xFFFF)] += 1


@kernel
def _search(bins: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the bin that holds the rank, and how many entries lie in higher bins."""
    found, above = np.empty(len(bins), np.int64), np.empty(len(bins), np.int64)
    for i in range(len(bins)):
        place, passed = BINS - 1, np.int64(0)
        while place > 0 and passed + np.int64(bins[i, place]) < ranks[i]:
            passed += np.int64(bins[i, place])
            place -= 1
        found[i], above[i] = place, passed
    return found, above


@kernel
def _equal_to(row: np.ndarray, size: float) -> int:
    count = np.int32(0)
    for j in range(len(row)):
        count = np.int32(count + (abs(row[j]) == size))
    return int(count)


@kernel
def _count_equal(scores: np.ndarray, thresholds: np.ndarray, equal: np.ndarray) -> None:
    for i in range(len(scores)):
        for k in range(thresholds.shape[1]):
            equal[i, k] += _equal_to(scores[i], thresholds[i, k])


@kernel
def _zero(values: np.ndarray, thresholds: np.ndarray, ties_left: np.ndarray, largest: bool) -> None:
    """Multiplies by 0 or 1, since a conditional store is slow on many CPUs."""
    for i in range(len(values)):
        row, threshold = values[i], thresholds[i]
        edge, left = 0, ties_left[i]  # entries equal to the threshold are among the largest until `edge`
        while left and edge < len(row):
            ahead = row[edge : edge + 256]
            ties = _equal_to(ahead, threshold)
            if ties > left:
                ahead = ahead[:1]
                ties = _equal_to(ahead, threshold)
            edge, left = edge + len(ahead), left - ties
        ties_left[i] = left
        before, after = row[:edge], row[edge:]
        for j in range(len(before)):
            before[j] *= np.float32((abs(before[j]) >= threshold) != largest)
        for j in range(len(after)):
            after[j] *= np.float32((abs(after[j]) > threshold) != largest)
