"""Packs weighted sources into training sequences. Sequence i depends only on the seed, the mix and i."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graft.core.storage import is_local
from graft.trainer.data.order import Interleaving, shuffled
from graft.trainer.data.tokens import DOCUMENT_START, NO_LOSS, TOKEN, TokenizedSource

READS_AT_ONCE = 64
SAMPLE_TOKENS, SAMPLE_SEQUENCES = 2**24, 512  # the most that `document_lengths` reads

Sources = Mapping[int, TokenizedSource]  # by their numbers in the run
Weights = tuple[tuple[int, float], ...]  # of the sources in use, each after its number


class Batch(NamedTuple):
    """int32 arrays of [batch, sequence]: NumPy's here, and JAX's once on the devices."""

    tokens: Any
    targets: Any  # the next token, or -1 at a document's last and where that token is not to be predicted
    segments: Any  # the document's number in its sequence, from 0
    positions: Any  # from 0 in each document and each sequence


class Cursor(NamedTuple):
    """How far a source has been read."""

    sequences: int
    length: int


@dataclass(frozen=True)
class Mix:
    """The weights and the sequence length that hold from one of a run's sequences on."""

    length: int = 0
    weights: Weights = ()
    first_sequence: int = 0
    cursors: tuple[tuple[int, Cursor], ...] = ()  # at `first_sequence`, of every source that the run has used

    def cursors_at(self, sequence: int) -> dict[int, Cursor]:
        cursors = dict(self.cursors)
        counts = Interleaving([weight for _, weight in self.weights]).counts(sequence - self.first_sequence)
        for (number, _), count in zip(self.weights, counts, strict=False):
            cursors[number] = Cursor(cursors.get(number, (0,))[0] + count, self.length)
        return cursors

    def changed(self, sequence: int, length: int, weights: Weights, sources: Sources) -> "Mix":
        """Returns the mix from `sequence` on. Each source goes on from where it stood."""
        if (length, weights) == (self.length, self.weights):
            return self
        cursors = self.cursors_at(sequence)
        for number, _ in weights:
            if number in cursors and cursors[number].length != length:
                cursors[number] = _with_length(cursors[number], length, sources.get(number))
        return Mix(length, weights, sequence, tuple(cursors.items()))


def _with_length(cursor: Cursor, length: int, source: TokenizedSource | None) -> Cursor:
    """Another length shuffles a round in another way. To repeat no text, the rest of a begun round is left out."""
    for end in source.round_ends if source and cursor.sequences else ():
        if cursor.sequences <= _sequences_in(end, cursor.length):
            return Cursor(_sequences_in(end, length), length)
    return Cursor(-(-cursor.sequences * cursor.length // length), length)


def _sequences_in(tokens: int, length: int) -> int:
    """Counts the sequences that lie within so many tokens, together with their last targets."""
    return max(0, tokens - 1) // length


class Mixture:
    """Cuts each source's tokens into sequences, shuffles them, and interleaves the sources by weight.

    The first epoch is shuffled within each round, and later ones as a whole. An epoch's last sequence continues into
    the next epoch, so no sequence of text is padded and no token is left out.
    """

    def __init__(self, sources: Sources, mix: Mix, seed: int) -> None:
        self.sources, self.mix, self.seed = sources, mix, seed
        self.interleaving = Interleaving([weight for _, weight in mix.weights])
        self._cursors = mix.cursors_at(mix.first_sequence)
        self._rounds = {
            number: [0, *(_sequences_in(end, mix.length) for end in sources[number].round_ends)]
            for number, _ in mix.weights
        }

    def batch(self, indices: Sequence[int]) -> Batch:
        if all(is_local(source.folder) for source in self.sources.values()):
            windows = list(map(self._window, indices))
        else:
            with ThreadPoolExecutor(READS_AT_ONCE) as pool:
                windows = list(pool.map(self._window, indices))
        return to_batch(np.array(windows, TOKEN).reshape(len(indices), self.mix.length + 1))

    def source_of(self, index: int) -> int:
        """Returns the place in the mix of the source that a sequence comes from."""
        return self.interleaving.pick(index - self.mix.first_sequence)[0]

    def _window(self, index: int) -> np.ndarray:
        """A sequence's tokens, and the one after them."""
        place, count = self.interleaving.pick(int(index) - self.mix.first_sequence)
        number, length = self.mix.weights[place][0], self.mix.length
        source, rounds, sequence = self.sources[number], self._rounds[number], self._cursors[number].sequences + count
        if sequence < rounds[-1]:
            after = bisect_right(rounds, sequence)
            first, end, key = rounds[after - 1], rounds[after], f"0 {after}"
        else:
            assert source.is_whole, "the run has tokenized all that it reads"
            epoch = sequence * length // source.tokens
            first, end = (-(-n * source.tokens // length) for n in (epoch, epoch + 1))
            first, key = max(first, rounds[-1]), str(epoch)
        sequence = first + shuffled(sequence - first, end - first, f"{self.seed} {number} {key}")
        return source.read(sequence * length, length + 1)


class DocumentLengths(NamedTuple):
    share_past: float  # of the trained tokens, at the position that was asked about or later
    longest: int  # the most tokens of one document in one sequence


def document_lengths(mixture: Mixture, sequences: range, position: int) -> DocumentLengths:
    """Measures, on the first of these sequences, which positions training reaches. They restart with each document."""
    count = max(1, min(SAMPLE_SEQUENCES, SAMPLE_TOKENS // mixture.mix.length))
    positions = mixture.batch(sequences[:count]).positions
    return DocumentLengths(float(np.mean(positions >= position)), int(positions.max()) + 1)


def to_batch(windows: np.ndarray) -> Batch:
    """Turns stored tokens into a batch. Each window has one token more than a sequence."""
    starts = windows >= DOCUMENT_START
    ids = (windows & (NO_LOSS - 1)).astype(np.int32)
    starts[:, 0] = False
    columns = np.arange(windows.shape[1] - 1, dtype=np.int32)
    return Batch(
        tokens=np.ascontiguousarray(ids[:, :-1]),
        targets=np.where(windows[:, 1:] >= NO_LOSS, -1, ids[:, 1:]),
        segments=np.cumsum(starts[:, :-1], axis=1, dtype=np.int32),
        positions=columns - np.maximum.accumulate(np.where(starts[:, :-1], columns, 0), axis=1),
    )
