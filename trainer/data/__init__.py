"""From corpus files to training batches: pin the sources, tokenize what a run will read, then mix and pack."""

from graft.trainer.data.mixture import Batch, Mix, Mixture
from graft.trainer.data.prefetch import prefetch
from graft.trainer.data.sources import DataSource
from graft.trainer.data.tokens import DamagedCache, TokenizedSource

__all__ = ["Batch", "DamagedCache", "DataSource", "Mix", "Mixture", "TokenizedSource", "prefetch"]
