"""Stateless shuffling and interleaving: any position is computed directly, without the ones before it."""

from collections.abc import Sequence
from fractions import Fraction

import xxhash

ROUNDS = 6


def shuffled(index: int, count: int, key: str) -> int:
    """Where `index` goes in the permutation of range(count) that `key` picks.

    A Feistel network permutes the numbers of an even bit length, and is applied until the result is in range.
    """
    seed = xxhash.xxh3_64_intdigest(key.encode())
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for round_index in range(ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right * ROUNDS + round_index).to_bytes(8, "little"), seed)
            left, right = right, (left + noise) & mask
        index = left << bits | right
        if index < count:
            return index


class Interleaving:
    """Assigns positions to sources by weight. Two halves of the sources share them evenly, and so on recursively.

    At any position a source's count differs from its exact share by at most 1/2 for each level of halving.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.half = len(weights) // 2
        if self.half:
            self.share = sum(map(Fraction, weights[: self.half]), Fraction()) / sum(map(Fraction, weights))
            self.first, self.second = Interleaving(weights[: self.half]), Interleaving(weights[self.half :])

    def pick(self, index: int) -> tuple[int, int]:
        """Returns the source of position `index`, and how many positions that source has had before."""
        if not self.half:
            return 0, index
        before = self._of_first(index)
        if self._of_first(index + 1) > before:
            return self.first.pick(before)
        source, count = self.second.pick(index - before)
        return self.half + source, count

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source gets."""
        if not self.half:
            return [positions]
        first = self._of_first(positions)
        return self.first.counts(first) + self.second.counts(positions - first)

    def _of_first(self, positions: int) -> int:
        return (2 * positions * self.share.numerator + self.share.denominator) // (2 * self.share.denominator)
