"""What `graft train` sends to each host. It needs no JAX, so the command can build it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from upath import UPath

from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture
from graft.trainer.evaluation.texts import PackedText
from graft.trainer.run_state import RunState


@dataclass(frozen=True)
class Segment:
    """Steps that have the same settings, data and batch shape. Each segment plans its own mesh, and ends in a save."""

    stage: int  # the first that has steps left
    steps: range
    mixture: Mixture
    source_names: list[str]  # in the order of the mix
    sources: Json  # as a run's state stores them
    epoch_tokens: tuple[int, ...]
    is_last: bool
    held_out: Mapping[str, PackedText] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainJob:
    config: TrainConfig
    architecture: Architecture  # read once by the command, so that no host imports transformers
    out: UPath
    model_content: str  # the model's fingerprint when the command checked it
    start: RunState | None = None  # where the model stands. None if it is gone, and a checkpoint stands in for it
    segment: Segment | None = None
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)  # in place of the model's, for a chat model
    profile: bool = False

    @property
    def stage_config(self) -> TrainConfig:
        """The settings with the batch shape that the step is planned for."""
        return self.config.at_stage(self.segment.stage if self.segment else -1)
