"""The adjacent pairs in a set of words, most common first, kept up to date as they are merged."""

import heapq

import numpy as np

EMPTY = -1  # at the end of each word, and where a merge took a symbol away


class PairIndex:
    """Keeps all words in one linked list of symbols, and for each pair the positions where it occurs.

    A merge can only make an existing pair rarer. So the heap holds upper bounds, and a pair is counted
    again only when it comes to the top. Ties go to the lower ids.
    """

    def __init__(self, symbols: np.ndarray, weights: np.ndarray, min_count: int) -> None:
        """`symbols` has EMPTY after each word; `weights` gives each position its word's count."""
        self.symbols, self.weights, self.min_count = symbols, weights, min_count
        self.next = np.arange(1, len(symbols) + 1, dtype=np.int32)
        self.previous = self.next - 2  # the first symbol's is -1, which is the last EMPTY
        self.heap: list[tuple[float, int, int, np.ndarray]] = []  # minus the count, left, right, positions
        self._index(np.flatnonzero(symbols != EMPTY).astype(np.int32))

    def most_common(self) -> tuple[float, int, int] | None:
        """(count, left, right), or None once no pair reaches `min_count`."""
        while self.heap:
            bound, left, right, positions = self.heap[0]
            positions = positions[(self.symbols[positions] == left) & (self.symbols[self.next[positions]] == right)]
            count = float(self.weights[self._apart(positions) if left == right else positions].sum())
            if count < self.min_count:
                self.skip()
                continue
            heapq.heapreplace(self.heap, (-count, left, right, positions))
            if count == -bound:
                return count, left, right
        return None

    def skip(self) -> None:
        """Forgets the pair that `most_common` gave."""
        heapq.heappop(self.heap)

    def merge(self, symbol: int) -> None:
        """Replaces the pair that `most_common` gave by a new symbol."""
        _, left, right, positions = heapq.heappop(self.heap)
        positions = self._apart(positions) if left == right else positions
        taken = self.next[positions]
        self.symbols[positions], self.symbols[taken] = symbol, EMPTY
        self.next[positions] = self.next[taken]
        self.previous[self.next[positions]] = positions
        before = self.previous[positions]
        before = before[(self.symbols[before] != EMPTY) & (self.symbols[before] != symbol)]
        self._index(np.concatenate([before, positions]))

    def _apart(self, positions: np.ndarray) -> np.ndarray:
        """In a run such as `aaaaa` the pairs overlap; BPE takes every other one, from the left."""
        order = np.arange(len(positions))
        starts_run = np.ones(len(positions), bool)
        starts_run[1:] = self.next[positions[:-1]] != positions[1:]
        return positions[(order - np.maximum.accumulate(order * starts_run)) % 2 == 0]

    def _index(self, positions: np.ndarray) -> None:
        """Adds the pairs that start at `positions` to the heap."""
        positions = positions[self.symbols[self.next[positions]] != EMPTY]
        if not len(positions):
            return
        keys = self.symbols[positions].astype(np.int64) << 32 | self.symbols[self.next[positions]]
        order = np.argsort(keys, kind="stable")
        keys, positions = keys[order], positions[order]
        edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        counts = np.add.reduceat(self.weights[positions], edges[:-1])
        kept = np.flatnonzero(counts >= self.min_count)
        groups = np.stack([keys[edges[kept]], edges[kept], edges[kept + 1]], axis=1)
        for count, (key, start, stop) in zip(counts[kept].tolist(), groups.tolist(), strict=True):
            heapq.heappush(self.heap, (-count, key >> 32, key & 0xFFFFFFFF, positions[start:stop]))
