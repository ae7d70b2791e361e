"""How a vocabulary changes: all that an init needs in order to give the new tokenizer its embeddings."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graft.models.tokenizer.reader import Tokenizer

NEW = -1


@dataclass(frozen=True)
class VocabMapping:
    """Maps the ids of a new tokenizer to those of the old one."""

    old: Tokenizer
    new: Tokenizer
    source: np.ndarray  # for each id of `new`, the id of `old` whose embedding it keeps, or NEW
    sub_tokens: list[list[int]]  # for each of `new_ids`, the ids that `old` gives its text
    counts: np.ndarray  # for each id of `new`, how often the corpus uses it
    texts: list[str]  # passages drawn from the corpus, in random order

    @property
    def new_ids(self) -> np.ndarray:
        return np.flatnonzero(self.source == NEW)

    @cached_property
    def new_places(self) -> np.ndarray:
        """For each id of `new`, its position in `new_ids`, or -1."""
        return np.where(self.source == NEW, np.cumsum(self.source == NEW) - 1, -1)

    @property
    def new_range(self) -> range:
        """The shortest run of ids that holds every new token. Only after a transplant does it hold others."""
        return range(int(self.new_ids[0]), int(self.new_ids[-1]) + 1)

    @property
    def keeps_ids(self) -> bool:
        """Whether every old token is still there, at its old id."""
        return np.array_equal(self.source[: self.old.size], np.arange(self.old.size))
