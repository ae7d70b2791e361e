"""Packs weighted sources into training sequences. Sequence i depends only on the seed and i."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from graft.core.storage import is_local
from graft.trainer.data.cache import TokenizedSource
from graft.trainer.data.encoding import DOCUMENT_START, TOKEN
from graft.trainer.data.order import Interleaving, shuffled

READS_AT_ONCE = 64
SAMPLE_TOKENS, SAMPLE_SEQUENCES = 2**24, 512  # the most that `document_lengths` reads


class Batch(NamedTuple):
    """int32 arrays of [batch, sequence]: NumPy's here, and JAX's once on the devices."""

    tokens: Any
    targets: Any  # the next token, or -1 at a document's last
    segments: Any  # the document's number in its sequence, from 0
    positions: Any  # from 0 in each document and each sequence


class Mixture:
    """Cuts each source's tokens into sequences, shuffles them in each epoch, and interleaves the sources by weight.

    An epoch's last sequence continues into the next epoch, so no sequence is padded and no token is left out.
    """

    def __init__(self, sources: Sequence[TokenizedSource], sequence_length: int, seed: int) -> None:
        self.sources, self.length, self.seed = sources, sequence_length, seed
        self.interleaving = Interleaving([source.weight for source in sources])

    def batch(self, indices: Sequence[int]) -> Batch:
        if all(is_local(source.folder) for source in self.sources):
            windows = list(map(self._window, indices))
        else:
            with ThreadPoolExecutor(READS_AT_ONCE) as pool:
                windows = list(pool.map(self._window, indices))
        return _pack(np.array(windows, TOKEN).reshape(len(indices), self.length + 1))

    def epochs(self, num_sequences: int) -> dict[str, float]:
        """How many times the first `num_sequences` sequences go through each source."""
        epochs = dict.fromkeys((source.path for source in self.sources), 0.0)
        for source, count in zip(self.sources, self.interleaving.counts(num_sequences), strict=True):
            epochs[source.path] += count * self.length / source.tokens
        return epochs

    def _window(self, index: int) -> np.ndarray:
        """A sequence's tokens, and the one after them."""
        number, sequence = self.interleaving.pick(int(index))
        source = self.sources[number]
        epoch = sequence * self.length // source.tokens
        first, end = (-(-n * source.tokens // self.length) for n in (epoch, epoch + 1))
        sequence = first + shuffled(sequence - first, end - first, f"{self.seed} {number} {epoch}")
        return source.read(sequence * self.length, self.length + 1)


class DocumentLengths(NamedTuple):
    share_past: float  # of the trained tokens, at the position that was asked about or later
    longest: int  # the most tokens of one document in one sequence


def document_lengths(sources: Sequence[TokenizedSource], sequence_length: int, position: int) -> DocumentLengths:
    """Measures, on a sample of sequences, which positions training reaches. They restart with each document."""
    count = max(1, min(SAMPLE_SEQUENCES, SAMPLE_TOKENS // sequence_length))
    positions = Mixture(sources, sequence_length, seed=0).batch(range(count)).positions
    return DocumentLengths(float(np.mean(positions >= position)), int(positions.max()) + 1)


def _pack(windows: np.ndarray) -> Batch:
    starts = windows >= DOCUMENT_START
    ids = (windows & (DOCUMENT_START - 1)).astype(np.int32)
    starts[:, 0] = False
    columns = np.arange(windows.shape[1] - 1, dtype=np.int32)
    return Batch(
        tokens=np.ascontiguousarray(ids[:, :-1]),
        targets=np.where(starts[:, 1:], -1, ids[:, 1:]),
        segments=np.cumsum(starts[:, :-1], axis=1, dtype=np.int32),
        positions=columns - np.maximum.accumulate(np.where(starts[:, :-1], columns, 0), axis=1),
    )
