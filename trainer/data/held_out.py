"""Decides which documents stay out of training: those of the `valid` files, and a fraction of each source."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from graft.core.corpus import read_corpus
from graft.core.corpus_files import kind_of, list_corpus
from graft.core.corpus_formats import READERS, read_plain_text
from graft.trainer.data.sources import Document, plain_text

MAX_DOCUMENTS, MAX_CHARACTERS = 100_000, 100_000_000  # that are read of each held-out corpus
MAX_FILES_OF_LINES = 16  # with more text files than this, each is a document


@dataclass(frozen=True)
class HeldOut:
    """A document is known by a hash of its text, so all of its copies share its fate, in any source."""

    hashes: frozenset[int] = frozenset()
    fraction: float = 0

    def reason(self, document: Document) -> str | None:
        """Says why a document is left out of training, if it is."""
        if not self.hashes and not self.fraction:
            return None
        value = hash_of(document)
        if value in self.hashes:
            return "in_valid"
        return "held_out" if value < self.fraction * 2**64 else None


def hash_of(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(plain_text(document).encode())


def hash_corpora(patterns: Iterable[str], text_field: str) -> str:
    """Reads held-out corpora, and returns the hashes of their documents in the stored form."""
    hashes = set()
    for pattern in patterns:
        characters, files = 0, list_corpus(pattern, "held_out")
        is_plain = len(files) <= MAX_FILES_OF_LINES and READERS.get(kind_of(files[0].path)[0]) is read_plain_text
        for count, document in enumerate(read_corpus(pattern, text_field), start=1):
            hashes.add(hash_of(document))
            if is_plain:  # its lines may be the documents of a source with `format: lines`
                hashes.update(map(hash_of, filter(str.strip, document.split("\n")[:MAX_DOCUMENTS])))
            characters += len(document)
            if count == MAX_DOCUMENTS or characters >= MAX_CHARACTERS:
                break
    return base64.b64encode(np.array(sorted(hashes), "<u8").tobytes()).decode()


def read_hashes(stored: str) -> frozenset[int]:
    return frozenset(np.frombuffer(base64.b64decode(stored), "<u8").tolist())
