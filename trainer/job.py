"""What `graft train` sends to each host. It needs no JAX, so the command can build it."""

from collections.abc import Sequence
from dataclasses import dataclass

from upath import UPath

from graft.models.architecture import Architecture
from graft.trainer.config import TrainConfig
from graft.trainer.data import SourceContent, TokenizedSource
from graft.trainer.run_state import RunState


@dataclass(frozen=True)
class TrainJob:
    config: TrainConfig
    architecture: Architecture  # read once by the command, so that no host imports transformers
    out: UPath
    model_content: str  # the model's fingerprint when the command checked it
    start: RunState | None = None  # where the model stands. None if it is gone, and a checkpoint stands in for it
    sources: Sequence[TokenizedSource] = ()
    data: Sequence[SourceContent] = ()
    profile: bool = False
