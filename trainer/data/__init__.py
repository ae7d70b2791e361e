"""From text files to training batches: pin the sources, tokenize them once, then mix and pack."""

from graft.trainer.data.cache import TokenizedSource, tokenize
from graft.trainer.data.mixture import Batch, Mixture
from graft.trainer.data.prefetch import prefetch
from graft.trainer.data.sources import DataSource, check_unchanged, pin_sources

__all__ = [
    "Batch",
    "DataSource",
    "Mixture",
    "TokenizedSource",
    "check_unchanged",
    "pin_sources",
    "prefetch",
    "tokenize",
]
