"""A recipe, and how each stage's model descends from a model outside it."""

import difflib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.storage import Json
from graft.pipeline.recipes.stages import (
    STAGE_CLASSES,
    AnyStage,
    AverageStage,
    ExpandStage,
    TrainStage,
    adapters_of,
    stage_named,
    step_of,
)
from graft.trainer.config import CheckpointConfig, TrainConfig
from graft.trainer.data.pins import Pin
from graft.trainer.stages import plan_stages

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Recipe:
    """Typed stages, by name and in order."""

    name: str
    stages: dict[str, AnyStage]

    @classmethod
    def from_json(cls, name: str, stages: Json) -> "Recipe":
        """Builds a recipe from `{stage name: {command: settings}}`."""
        typed = {}
        for stage_name, body in stages.items():
            [(command, settings)] = body.items()
            kind = STAGE_CLASSES[command]
            typed[stage_name] = kind(stage_name, validate(kind.config_class, settings, f"stage `{stage_name}`"))
        return cls(name, typed)

    def stages_to_json(self) -> Json:
        """Returns the stages as `from_json` takes them."""
        return {
            name: {stage.command: stage.config.model_dump(mode="json", exclude_unset=True)}
            for name, stage in self.stages.items()
        }

    @property
    def default_out(self) -> str:
        return f"runs/{self.name}"

    @property
    def is_amending(self) -> bool:
        return any(stage.amend for stage in self.stages.values())

    def amending(self) -> "Recipe":
        """Returns a copy whose started training runs take their changed settings as amendments."""
        return replace(self, stages={name: replace(stage, amend=True) for name, stage in self.stages.items()})

    def kept_checkpoints(self, run: TrainStage) -> CheckpointConfig:
        """Returns a train stage's checkpoint settings, changed to keep what later stages read."""
        settings, readers = run.config.checkpoint, [each for each in self.stages.values() if run.name in each.reads]
        models = (model for stage in readers for model in stage.models if stage_named(model) == run.name)
        steps = {int(step) for step in map(step_of, models) if step.isdecimal()}
        counts = [stage.config.last or 2 for stage in readers if isinstance(stage, AverageStage)]
        kept = {"keep_steps": sorted({*settings.keep_steps, *steps}), "keep": max([settings.keep, *counts])}
        return settings.model_copy(update=kept) if steps or counts else settings

    def until(self, last: str | None) -> list[AnyStage]:
        """Returns the stages up to and with `last`, or all of them."""
        stages = list(self.stages.values())
        return stages if last is None else stages[: list(self.stages).index(last) + 1]

    def map_inputs(self, model: Callable[[str], str] = str, text: Callable[[str], str] = str) -> "Recipe":
        """Returns a copy with each outside model, adapter and text renamed. `@name` stays as it is."""

        def rename(reference: str) -> str:
            name, adapters = stage_named(reference), adapters_of(reference)
            if name is None:
                return model(reference)
            return f"{reference.partition('+')[0]}+{model(adapters)}" if adapters else reference

        stages = {name: stage.map_refs("model", rename).map_refs("text", text) for name, stage in self.stages.items()}
        return replace(self, stages=stages)

    def input_stage(self, reader: AnyStage, name: str) -> AnyStage:
        """Returns the stage that `reader` means by `@name`, which must be an earlier one that writes a model."""
        names = list(self.stages)
        earlier = names[: names.index(reader.name)]
        readable = [other for other in earlier if self.stages[other].writes_model]
        if name in readable:
            return self.stages[name]
        if name in earlier:
            cause = f"`@{name}` is an {self.stages[name].command} stage, which writes no model for other stages."
            raise InputError(cause, "Name an expand, train or merge stage.")
        if name in self.stages:
            raise InputError(f"`@{name}` does not come before `{reader.name}`.", "A stage reads only earlier ones.")
        close = difflib.get_close_matches(name, readable, n=1)
        raise InputError(f"`@{name}` is not a stage.", f"Did you mean `@{close[0]}`?" if close else "Check the name.")

    def ancestors(self, reader: AnyStage, model: str) -> list[AnyStage]:
        """Returns the stages that lead to a model that `reader` names, latest first."""
        name = stage_named(model)
        if name is None:
            return []
        stage = self.input_stage(reader, name)
        return [stage, *self.ancestors(stage, stage.parent)]

    def origin(self, reader: AnyStage, model: str) -> str:
        """Returns the outside model from which a model that `reader` names descends."""
        ancestors = self.ancestors(reader, model)
        return ancestors[-1].parent if ancestors else model

    def lineage(self, last: AnyStage) -> list[AnyStage]:
        """Returns the stages that `last` reads, directly or through others, and `last` itself, in order."""
        names = {last.name}
        for stage in reversed(self.stages.values()):
            if stage.name in names:
                names.update(stage.reads)
        return [stage for stage in self.stages.values() if stage.name in names]

    def training_budget(self, expansion: ExpandStage) -> int | None:
        """Returns how many tokens of its corpus the expanded model is trained on, in the longest line of stages.

        A train stage that names none of the corpus's files counts in full.
        """
        corpus = {source.path for source in expansion.config.corpus}
        totals = {expansion.name: 0.0}
        for name, stage in self.stages.items():
            if stage.writes_model and stage.reads and (parent := stage_named(stage.parent)) in totals:
                totals[name] = totals[parent]
                if isinstance(stage, TrainStage):
                    totals[name] += _tokens_of(corpus, stage.config)
        return round(max(totals.values())) or None


def _tokens_of(corpus: set[str], config: TrainConfig) -> float:
    """Returns how many tokens a run reads of these paths. An epoch is guessed from the files' sizes."""
    names_corpus, tokens = any(source.path in corpus for source in config.sources), 0.0
    for stage, settings in zip(plan_stages(config), config.all_stages, strict=True):
        data = settings.data or []
        own = [source for source in data if source.path in corpus or not names_corpus]
        if settings.epochs:
            with suppress(InputError):
                sizes = (int(Pin.of(source).blocks.bytes.sum()) for source in own)
                tokens += settings.epochs * sum(sizes) / _BYTES_PER_TOKEN
        else:
            share = sum(source.weight for source in own) / sum(source.weight for source in data)
            tokens += share * len(stage.steps) * stage.tokens_per_step
    return tokens
