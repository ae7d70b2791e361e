"""A recipe's output folder: its pinned Hub revisions, and which stages were made from models that have changed."""

from contextlib import suppress
from functools import partial
from itertools import count

from upath import UPath

from graft.core.errors import InputError
from graft.core.output import PRIVATE, Output, read_record
from graft.core.storage import Json, Location, is_file, is_folder, move_tree, read_json, write_json
from graft.models.lookup import open_model
from graft.pipeline.recipes.recipe import Recipe, Stage, stage_named

INPUTS_FORMAT = 1


class RunFolder:
    def __init__(self, recipe: Recipe, location: Location) -> None:
        self.recipe = recipe
        self.output = Output(location, "run", {})
        self.path = self.output.path
        self.pins: dict[str, str] = dict(read_record(self.path).get("remembered", {}))

    def of(self, stage: Stage) -> UPath:
        return self.path / stage.name

    def record(self, stage: Stage) -> Json:
        return read_record(self.of(stage))

    def finish_ids(self) -> dict[str, str | None]:
        return {name: self.record(stage).get("finish_id") for name, stage in self.recipe.stages.items()}

    def resolve(self, model: str) -> str:
        """What a command is given for a model that the recipe names."""
        if (name := stage_named(model)) is not None:
            return model.replace(f"@{name}", str(self.model_of(self.recipe.stages[name])), 1)
        if model not in self.pins:
            with suppress(InputError):  # the stage's own check says what is wrong with it
                if (opened := open_model(model)).on_hub:
                    self.pins[model] = opened.pinned
        return self.pins.get(model, model)

    def model_of(self, stage: Stage) -> UPath:
        return self.of(stage) / "model" if stage.command == "train" else self.of(stage)

    def save_pins(self) -> None:
        for model, pinned in self.pins.items():
            self.output.remember(model, partial(str, pinned))

    def redone_inputs(self, stage: Stage) -> list[str]:
        """The stages that were finished anew, or removed, since `stage` read them."""
        if not self.record(stage) or not is_file(self._inputs_file(stage)):
            return []
        then = read_json(self._inputs_file(stage))["finish_ids"]
        return [name for name, now in self._finish_ids(stage).items() if then.get(name, now) != now]

    def note_inputs(self, stage: Stage) -> None:
        write_json(self._inputs_file(stage), {"format": INPUTS_FORMAT, "finish_ids": self._finish_ids(stage)})

    def move_aside(self, stage: Stage) -> UPath:
        names = (self.path / f"{stage.name}.old-{number}" for number in count(1))
        aside = next(name for name in names if not is_folder(name))
        move_tree(self.of(stage), aside, last=PRIVATE)
        return aside

    def _inputs_file(self, stage: Stage) -> UPath:
        return self.of(stage) / PRIVATE / "inputs.json"

    def _finish_ids(self, stage: Stage) -> dict[str, str | None]:
        return {name: self.record(self.recipe.stages[name]).get("finish_id") for name in stage.reads}
