"""From text files to training batches: pin the sources, tokenize them once, then mix and pack."""

from graft.trainer.data.cache import DamagedCache, TokenizedSource, tokenize
from graft.trainer.data.mixture import Batch, DocumentLengths, Mixture, document_lengths
from graft.trainer.data.prefetch import prefetch
from graft.trainer.data.sources import DataSource, SourceContent, content_of, find_again, has_content, pin_sources

__all__ = [
    "Batch",
    "DamagedCache",
    "DataSource",
    "DocumentLengths",
    "Mixture",
    "SourceContent",
    "TokenizedSource",
    "content_of",
    "document_lengths",
    "find_again",
    "has_content",
    "pin_sources",
    "prefetch",
    "tokenize",
]
