"""A training run as the planner knows it, which needs neither its weights nor its devices."""

import math
from dataclasses import dataclass
from functools import cached_property

from graft.models.architecture import Architecture
from graft.models.lookup import open_model
from graft.trainer.config import TrainConfig
from graft.trainer.data.run_sources import RunSources
from graft.trainer.run_data import RunData
from graft.trainer.stages import plan_stages


@dataclass(frozen=True)
class PlannedRun:
    """If a recipe has yet to write the run's model, `config.model` is the model from which that will descend."""

    settings: TrainConfig  # as they were given
    arch: Architecture  # of the model that it will train
    old_context: int  # the model's positions, before `rope` extends them
    carried_bytes: int = 0  # of tensors that are not trained, such as a vision tower. Each checkpoint holds them
    steps_done: int = 0
    data: RunData | None = None  # if its sources are already found

    @cached_property
    def run_data(self) -> RunData:
        settings = self.settings
        sources = RunSources({}, None, settings.valid_fraction or 0)
        return self.data or RunData(settings, sources, open_model(settings.model))

    @cached_property
    def config(self) -> TrainConfig:
        """The settings at the stage that needs the most memory. A budget in epochs is estimated in tokens."""
        settings = self.settings
        budgets = [self._budget(index) for index in range(len(settings.all_stages))]
        stages = [stage.model_copy(update=budget) for stage, budget in zip(settings.stages, budgets, strict=False)]
        shapes = settings.model_copy(update={"stages": stages} if stages else budgets[0]).shapes
        return max(shapes, key=lambda stage: (stage.sequence_length, stage.batch_size))

    @property
    def steps(self) -> int:
        """Counts the whole run in steps of `config`'s batch shape."""
        return self._steps_after(0)

    @property
    def steps_left(self) -> int:
        return self._steps_after(self.steps_done)

    def _steps_after(self, step: int) -> int:
        stages = plan_stages(self.config)
        tokens = sum(len(stage.steps[max(0, step + 1 - stage.steps[0]) :]) * stage.tokens_per_step for stage in stages)
        return math.ceil(tokens / self.config.tokens_per_step)

    def _budget(self, index: int) -> dict[str, int | None]:
        if not (epochs := self.settings.all_stages[index].epochs):
            return {}
        stage, data = self.settings.at_stage(index), self.run_data
        tokens = sum(data.sample(number, stage.sequence_length).tokens for number in data.numbers(stage))
        return {"epochs": None, "tokens": max(1, round(epochs * tokens))}

    def __getstate__(self) -> dict[str, object]:
        """Hosts get no list of files."""
        return {key: value for key, value in vars(self).items() if key != "run_data"} | {
            "data": None,
            "config": self.config,
        }
