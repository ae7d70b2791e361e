"""The adjacent pairs in a set of words, commonest first, kept up to date as they are merged."""

import heapq

import numpy as np

GONE = -1  # at the end of each word, and where a merge took a symbol away


class Pairs:
    """All words lie in one linked list of symbols, and each pair knows the places where it occurs.

    A merge can only make an existing pair rarer. So the heap holds upper bounds, and a pair is counted
    again only when it comes to the top. Ties go to the lower ids.
    """

    def __init__(self, symbols: np.ndarray, weights: np.ndarray, floor: int) -> None:
        """`symbols` has GONE after each word; `weights` gives each place its word's count."""
        self.symbols, self.weights, self.floor = symbols, weights, floor
        self.next = np.arange(1, len(symbols) + 1, dtype=np.int32)
        self.previous = self.next - 2  # the first symbol's is -1, which is the last GONE
        self.heap: list[tuple[float, int, int, np.ndarray]] = []  # minus the count, left, right, places
        self._index(np.flatnonzero(symbols != GONE).astype(np.int32))

    def commonest(self) -> tuple[float, int, int] | None:
        """(count, left, right), or None once no pair reaches the floor."""
        while self.heap:
            bound, left, right, places = self.heap[0]
            places = places[(self.symbols[places] == left) & (self.symbols[self.next[places]] == right)]
            count = float(self.weights[self._apart(places) if left == right else places].sum())
            if count < self.floor:
                self.skip()
                continue
            heapq.heapreplace(self.heap, (-count, left, right, places))
            if count == -bound:
                return count, left, right
        return None

    def skip(self) -> None:
        """Forgets the pair that `commonest` gave."""
        heapq.heappop(self.heap)

    def merge(self, symbol: int) -> None:
        """Replaces the pair that `commonest` gave by a new symbol."""
        _, left, right, places = heapq.heappop(self.heap)
        places = self._apart(places) if left == right else places
        taken = self.next[places]
        self.symbols[places], self.symbols[taken] = symbol, GONE
        self.next[places] = self.next[taken]
        self.previous[self.next[places]] = places
        before = self.previous[places]
        before = before[(self.symbols[before] != GONE) & (self.symbols[before] != symbol)]
        self._index(np.concatenate([before, places]))

    def _apart(self, places: np.ndarray) -> np.ndarray:
        """In a run such as `aaaaa` the pairs overlap; BPE takes every other one, from the left."""
        order = np.arange(len(places))
        starts_run = np.ones(len(places), bool)
        starts_run[1:] = self.next[places[:-1]] != places[1:]
        return places[(order - np.maximum.accumulate(order * starts_run)) % 2 == 0]

    def _index(self, places: np.ndarray) -> None:
        """Adds the pairs that start at `places` to the heap."""
        places = places[self.symbols[self.next[places]] != GONE]
        if not len(places):
            return
        keys = self.symbols[places].astype(np.int64) << 32 | self.symbols[self.next[places]]
        order = np.argsort(keys, kind="stable")
        keys, places = keys[order], places[order]
        edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        counts = np.add.reduceat(self.weights[places], edges[:-1])
        kept = np.flatnonzero(counts >= self.floor)
        groups = np.stack([keys[edges[kept]], edges[kept], edges[kept + 1]], axis=1)
        for count, (key, start, stop) in zip(counts[kept].tolist(), groups.tolist(), strict=True):
            heapq.heappush(self.heap, (-count, key >> 32, key & 0xFFFFFFFF, places[start:stop]))
