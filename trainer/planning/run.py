"""A training run as the planner knows it, which needs neither its weights nor its devices."""

from dataclasses import dataclass

from graft.models.architecture import Architecture
from graft.trainer.config import TrainConfig
from graft.trainer.stages import last_step


@dataclass(frozen=True)
class PlannedRun:
    """If a recipe has yet to write the run's model, `config.model` is the model from which that will descend."""

    config: TrainConfig
    arch: Architecture  # of the model that it will train
    old_context: int  # the model's positions, before `rope` extends them
    carried_bytes: int = 0  # of tensors that are not trained, such as a vision tower. Each checkpoint holds them
    steps_done: int = 0

    @property
    def steps(self) -> int:
        return last_step(self.config)

    @property
    def steps_left(self) -> int:
        return max(0, self.steps - self.steps_done)
