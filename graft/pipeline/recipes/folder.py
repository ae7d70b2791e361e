"""A recipe's output folder: the Hub commits that it pinned, and which stages were made from models that changed."""

from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TypeVar

from pydantic import ValidationError
from upath import UPath

from graft.commands.sweep import best_run
from graft.core.config import map_refs
from graft.core.errors import InputError
from graft.core.output import PRIVATE, Output, read_record, writable
from graft.core.progress import warn
from graft.core.records import RecordFormat
from graft.core.storage import Json, Location, is_folder, list_names, locate, move_tree
from graft.models.adapted import WithAdapter
from graft.models.folder import Model
from graft.models.lookup import open_adapters, open_model
from graft.pipeline.recipes.recipe import Recipe
from graft.pipeline.recipes.stages import (
    AnyStage,
    AverageStage,
    BranchStage,
    ExpandStage,
    TrainStage,
    adapters_of,
    stage_named,
    step_of,
)
from graft.trainer.metrics import read_metrics

STAGE_INPUTS = RecordFormat("record of a stage's inputs")
REPORT = "report.html"
AVERAGES = "@averages"  # it is remembered beside the pins, if a stage needs all the checkpoints of another

S = TypeVar("S", bound=AnyStage)


class RunFolder:
    """The output folder of `graft run`, which has a folder for each stage."""

    def __init__(self, recipe: Recipe, location: Location) -> None:
        self.recipe = recipe
        self.path = locate(location)
        record = read_record(writable(self.path))
        self._pins: dict[str, str] = dict(record.get("remembered", {}))
        # `cp -r OUT/* COPY` leaves out this folder's record, but not those of the stages.
        started = [] if record else [name for name, stage in recipe.stages.items() if self.record(stage)]
        names = list_names(self.path) if started else set()
        own = [name for name in names if name == REPORT or name.partition(".old-")[0] in recipe.stages]
        self.output = Output(self.path, "run", adopts=own)

    def out(self, stage: AnyStage) -> UPath:
        """Returns the stage's output folder."""
        return self.path / stage.name

    def record(self, stage: AnyStage) -> Json:
        """Returns the stage's job record, or {} if it has not started."""
        return read_record(self.out(stage))

    @cached_property
    def metrics(self) -> dict[str, list[Json]]:
        """The metrics of each train stage. They are read once, so ask only after the last has finished."""
        trainings = (stage for stage in self.recipe.stages.values() if isinstance(stage, TrainStage | BranchStage))
        return {stage.name: read_metrics(best_run(self.out(stage))) for stage in trainings}

    def finish_ids(self) -> dict[str, str | None]:
        """Returns, for each stage, the id that its job got when it last finished."""
        return {name: self.record(stage).get("finish_id") for name, stage in self.recipe.stages.items()}

    def resolve(self, model: str) -> str:
        """Turns `@name` into that stage's model folder, and pins each Hub id to the commit that the run first saw."""
        name = stage_named(model)
        if name is None:
            with suppress(InputError):  # the stage's own check says what is wrong with it
                if model not in self._pins:
                    self._pin(model, _base_and_adapters(open_model(model)))
            return self._pinned(model)
        stage = self.recipe.stages[name]
        step = step_of(model)
        folder = str(best_run(self.out(stage)) / "checkpoints" / step if step else stage.model_in(self.out(stage)))
        return f"{folder}+{self.resolve_adapters(adapters_of(model))}" if adapters_of(model) else folder

    def resolve_adapters(self, adapters: str) -> str:
        """Pins the adapters of `@name+adapters`."""
        with suppress(InputError):
            if adapters not in self._pins:
                self._pin(adapters, open_adapters(adapters))
        return self._pinned(adapters)

    def resolved(self, stage: S) -> S:
        """Returns the stage as its command gets it, with every model resolved.

        graft 0.1.0 left some of mergekit's long forms unpinned. A stage that it started keeps them, so that it resumes.
        """
        stored = iter(self._stored_models(stage))

        def resolve(model: str) -> str:
            base, plus, adapters = model.partition("+")
            pinned_base = self._pins.get(base, base) if stage_named(base) is None else self.resolve(base)
            started_with = next(stored, "")
            return started_with if started_with in (model, pinned_base + plus + adapters) else self.resolve(model)

        stage = stage.map_refs("model", resolve)
        if isinstance(stage, TrainStage) and (kept := self.recipe.kept_checkpoints(stage)) != stage.config.checkpoint:
            return stage.updated(checkpoint=kept)
        if isinstance(stage, ExpandStage) and stage.config.add == "auto" and not stage.config.training_tokens:
            return stage.updated(training_tokens=self._training_budget(stage))
        return stage

    def save_pins(self) -> None:
        """Stores the pins for later attempts. The folder must be claimed."""
        for model, pinned in self._pins.items():
            self.output.replace(model, pinned)
        if any(isinstance(stage, AverageStage) for stage in self.recipe.stages.values()):
            self.output.replace(AVERAGES, True)

    def redone_inputs(self, stage: AnyStage) -> list[str]:
        """Returns the stages that were finished again, or removed, since `stage` read them."""
        if not self.record(stage):
            return []
        earlier = STAGE_INPUTS.read(self._inputs_file(stage)).get("finish_ids", {})
        return [name for name, now in self._input_ids(stage).items() if earlier.get(name, now) != now]

    def record_inputs(self, stage: AnyStage) -> None:
        """Stores which finish of each earlier stage `stage` reads."""
        file, finish_ids = self._inputs_file(stage), self._input_ids(stage)
        if STAGE_INPUTS.read(file).get("finish_ids", {}) != finish_ids:
            STAGE_INPUTS.write(file, {"finish_ids": finish_ids})

    def move_aside(self, stage: AnyStage) -> UPath:
        """Moves the stage's folder to the first free `NAME.old-N`, and returns that."""
        candidates = (self.path / f"{stage.name}.old-{number}" for number in count(1))
        aside = next(path for path in candidates if not is_folder(path))
        move_tree(self.out(stage), aside, last=PRIVATE)
        return aside

    def _training_budget(self, stage: ExpandStage) -> int | None:
        """Returns the budget that `add: auto` chooses by. A stage that has started keeps its own, and its tokens."""
        budget, record = self.recipe.training_budget(stage), self.record(stage)
        if not record:
            return budget
        earlier = record["settings"].get("training_tokens")
        if earlier and budget and budget >= 10 * earlier:
            warn(f"`{stage.name}` chose its tokens for a far shorter training. To choose again, use another folder.")
        return earlier

    def _pin(self, reference: str, parts: list[Model]) -> None:
        """Pins each part on its own, so that a base has one commit with and without an adapter."""
        if any(part.on_hub for part in parts):
            pinned = [self._pins.setdefault(part.name, part.pinned) if part.on_hub else part.name for part in parts]
            self._pins[reference] = "+".join(pinned)

    def _pinned(self, reference: str) -> str:
        """Returns the reference with its Hub ids pinned. Local parts stay as written, so that they may move."""
        return "+".join(self._pins.get(part, part) for part in reference.split("+"))

    def _stored_models(self, stage: AnyStage) -> list[str]:
        """Returns the model in each field of the settings that the stage was started with, repeats included."""
        models: list[str] = []

        def collect(model: str) -> str:
            models.append(model)
            return model

        with suppress(ValidationError):  # it has not started, or its own check will refuse the folder
            map_refs(stage.config_class.model_validate(self.record(stage).get("settings")), "model", collect)
        return models

    def _inputs_file(self, stage: AnyStage) -> UPath:
        return self.out(stage) / PRIVATE / "inputs.json"

    def _input_ids(self, stage: AnyStage) -> dict[str, str | None]:
        return {name: self.record(self.recipe.stages[name]).get("finish_id") for name in stage.reads}


def _base_and_adapters(model: Model) -> list[Model]:
    return [*_base_and_adapters(model.base), model.adapter] if isinstance(model, WithAdapter) else [model]
