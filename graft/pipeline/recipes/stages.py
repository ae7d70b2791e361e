"""The stages of a recipe: one class for each command, which holds that command's typed config."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Generic, Self, TypeVar

from upath import UPath

from graft.commands import average, branch, eval, expand, export, merge, search, sweep, train
from graft.core.config import Config, RefKind, list_refs, map_refs
from graft.core.corpus import find_files
from graft.core.errors import InputError, Problems
from graft.core.hosts import Hosts
from graft.core.output import ALL_KEYS
from graft.core.storage import Json, is_file, locate, write_json
from graft.models.lora_checkpoint import read_base_record
from graft.models.output import ModelOutput
from graft.models.writing.completion import is_complete
from graft.pipeline.verdicts import require_passed_check
from graft.trainer.planning.run import PlannedRun
from graft.trainer.planning.storage import check_disk

C = TypeVar("C", bound=Config)

_SCORES = "scores.json"
_NO_STATE = "comes from a LoRA run, whose optimizer state does not fit a whole model."


def stage_named(model: str) -> str | None:
    """Returns the stage's name in `@name`, `@name:STEP` or `@name+adapter`, and None for a model from outside."""
    return model[1:].partition("+")[0].partition(":")[0] if model.startswith("@") else None


def step_of(model: str) -> str:
    """Returns what follows the colon in `@name:STEP`, or "" if nothing does."""
    return model.partition("+")[0].partition(":")[2] if model.startswith("@") else ""


def adapters_of(model: str) -> str:
    """Returns what follows the plus in `@name+adapter`, or "" if nothing does."""
    return model.partition("+")[2]


@dataclass(frozen=True)
class StandIn:
    """An existing model that is checked in place of one that the recipe has yet to write."""

    model: str
    pending: tuple["Stage[Any]", ...]  # the stages that will turn it into the real model, latest first


@dataclass(frozen=True)
class Changes:
    """What stages that have yet to run will do to a model, as far as the checks of a later stage depend on it."""

    new_tokens: bool  # which `new_rows` can train. A merge's union of vocabularies marks none as new
    untie: bool
    trainings: list[train.TrainConfig]  # in order. Each may change RoPE

    @classmethod
    def by(cls, latest_first: Sequence["Stage[Any]"]) -> Self:
        expansions = [stage.config for stage in latest_first if isinstance(stage, ExpandStage)]
        trainings = [stage.config for stage in reversed(latest_first) if isinstance(stage, TrainStage)]
        new_tokens = any(stage.adds_tokens and not isinstance(stage, MergeStage) for stage in latest_first)
        return cls(new_tokens, any(each.untie for each in expansions), trainings)


@dataclass(frozen=True)
class Stage(ABC, Generic[C]):
    """One named step of a recipe."""

    name: str
    config: C
    amend: bool = field(default=False, compare=False, kw_only=True)  # whether a started training run may change

    command: ClassVar[str]
    config_class: ClassVar[type[Config]]
    writes_model: ClassVar[bool]  # one that later stages can read
    uses_cluster: ClassVar[bool]

    @property
    def models(self) -> list[str]:
        """Every model that the config names."""
        return list_refs(self.config, "model")

    @property
    def reads(self) -> list[str]:
        """The names of the stages whose models it reads."""
        return [name for name in map(stage_named, self.models) if name is not None]

    @property
    @abstractmethod
    def parent(self) -> str:
        """The input whose architecture the stage's own model takes."""

    @property
    def adds_tokens(self) -> bool:
        """Whether the stage's own model has tokens that its parent lacks."""
        return False

    def map_refs(self, kind: RefKind, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to each model or each text that the config names."""
        return replace(self, config=map_refs(self.config, kind, change))

    def updated(self, **settings: object) -> Self:
        """Returns a copy with these keys of the config changed."""
        return replace(self, config=self.config.model_copy(update=settings))

    def model_in(self, out: UPath) -> UPath:
        """Returns where in the stage's output folder its model is."""
        return out

    @abstractmethod
    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        """Runs the command's own check. `stand_ins` has an entry for each `@name` in the config."""

    @abstractmethod
    def output(self, out: UPath) -> ModelOutput:
        """Returns the command's output folder, unclaimed."""

    @abstractmethod
    def run(self, out: UPath, hosts: Hosts) -> Json:
        """Runs or resumes the command, and returns its result."""

    def check_inputs(self, output: ModelOutput) -> None:
        """Refuses, as the command would, inputs that have changed since the work in the checked `output` was done."""
        if output.result:
            output.check_inputs()

    def is_complete(self, out: UPath) -> bool:
        """Tells whether the stage has finished, and what it wrote is still there."""
        return is_complete(out)

    def is_up_to_date(self, output: ModelOutput) -> bool:
        """Tells whether the finished job in the checked `output` is the one that the stage asks for."""
        return not output.changes()

    @property
    def rereads_inputs(self) -> bool:
        """Whether it needs its inputs even when it is finished."""
        return False

    def _config_with(self, stand_ins: Mapping[str, StandIn]) -> C:
        return map_refs(self.config, "model", lambda model: stand_ins[model].model if model in stand_ins else model)

    def _pending(self, stand_ins: Mapping[str, StandIn]) -> tuple["Stage[Any]", ...]:
        return stand_ins[self.parent].pending if self.parent in stand_ins else ()


class ExpandStage(Stage[expand.ExpandConfig]):
    command, config_class = "expand", expand.ExpandConfig
    writes_model, uses_cluster = True, False

    @property
    def parent(self) -> str:
        return self.config.model

    @property
    def adds_tokens(self) -> bool:
        return True

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        expand.check(self._config_with(stand_ins))

    def output(self, out: UPath) -> ModelOutput:
        return expand.output(self.config, out)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        return expand.expand(self.config, out, hosts)


class TrainStage(Stage[train.TrainConfig]):
    command, config_class = "train", train.TrainConfig
    writes_model, uses_cluster = True, True

    @property
    def parent(self) -> str:
        return self.config.model

    def model_in(self, out: UPath) -> UPath:
        return out / "model"

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        is_of_lora = _trains_lora(self._pending(stand_ins)) or self._starts_from_lora(stand_ins)
        if self.config.restart and is_of_lora:
            raise InputError(f"{self.parent} {_NO_STATE}", "Remove `restart`, or use a `branch` stage.")
        if step_of(self.parent) and self.config.restart is None and not self.config.lora and not is_of_lora:
            fix = (
                "Set `restart: true` to go on with it, or `restart: false` to start at step 0. Or use a `branch` stage."
            )
            raise InputError(f"{self.parent} is a checkpoint, which holds optimizer state.", fix)
        changes, config = Changes.by(self._pending(stand_ins)), self._config_with(stand_ins)
        with Problems() as problems:
            for arm in sweep.arms(config).values() if config.sweep else [config]:
                with problems.checking():
                    train.check(arm, changes.new_tokens, changes.trainings)

    def _starts_from_lora(self, stand_ins: Mapping[str, StandIn]) -> bool:
        stand_in = stand_ins.get(self.parent)
        return bool(stand_in and not stand_in.pending and read_base_record(locate(stand_in.model)))

    def check_disk(self, stand_ins: Mapping[str, StandIn], out: UPath) -> None:
        """Refuses a disk that is too small for the stand-in's checkpoints, before earlier stages spend their time."""
        with suppress(InputError):  # of data that only the real model's tokenizer can read
            check_disk(train.planned_run(self._config_with(stand_ins), None), out, len(self.runs(None)))

    def output(self, out: UPath) -> ModelOutput:
        return train.output(self.config, out, self.amend)

    def check_inputs(self, output: ModelOutput) -> None:
        self.preflight(output.path)

    def preflight(self, out: UPath) -> Json | None:
        """Checks the run or each arm. Returns the result if all is finished."""
        return (sweep if self.config.sweep else train).preflight(self.config, out, self.amend)

    def runs(self, out: UPath | None) -> dict[str, train.TrainConfig]:
        """Returns the run or the arms that have steps left, by their paths in `out`."""
        return dict(sweep.runs(self.config, out))

    def planned_runs(self, out: UPath | None) -> Iterator[tuple[str, PlannedRun]]:
        for path, config in self.runs(out).items():
            yield path, train.checked_run(config, None if out is None else out / path)

    def prepare(self, out: UPath, tokenizer_of: str | None = None) -> None:
        """Fills the token cache."""
        if not self.config.sweep:
            train.prepare(self.config, out, tokenizer_of, self.amend)
            return
        with self.output(out).claim():
            for path, arm in self.runs(out).items():
                train.prepare(arm, out / path, tokenizer_of, self.amend)

    def run(self, out: UPath, hosts: Hosts, profile: bool = False) -> Json:
        if self.config.sweep:
            return sweep.sweep(self.config, out, hosts, self.amend)
        return train.train(self.config, out, hosts, profile, self.amend)


class BranchStage(Stage[branch.BranchConfig]):
    """Its train config is known only once its checkpoint exists."""

    command, config_class = "branch", branch.BranchConfig
    writes_model, uses_cluster = True, True

    @property
    def parent(self) -> str:
        return self.config.model

    def model_in(self, out: UPath) -> UPath:
        return out / "model"

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        if stage_named(self.parent) and not step_of(self.parent):
            raise InputError(f"{self.parent} is a model, with no optimizer state.", f"Name a step: {self.parent}:STEP.")
        if not (pending := self._pending(stand_ins)):
            with TemporaryDirectory() as empty:
                train.check(branch.train_config(self._config_with(stand_ins), empty))
        elif isinstance(pending[0], TrainStage):
            config = branch.config_to_come(self.config, pending[0].config, int(step_of(self.parent)))
            changes, model = Changes.by(pending), stand_ins[self.parent].model
            train.check(config.model_copy(update={"model": model}), changes.new_tokens, changes.trainings[:-1])

    def map_refs(self, kind: RefKind, change: Callable[[str], str]) -> Self:
        mapped = super().map_refs(kind, change)
        return mapped.updated(set=branch.map_texts(self.config.set, change)) if kind == "text" else mapped

    def output(self, out: UPath) -> ModelOutput:
        with suppress(InputError):  # the checkpoint is yet to be written
            return train.output(branch.train_config(self.config, out), out, self.amend)
        return ModelOutput(out, "train", safe=ALL_KEYS)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        return branch.branch(self.config, out, hosts, self.amend)


class AverageStage(Stage[average.AverageConfig]):
    command, config_class = "average", average.AverageConfig
    writes_model, uses_cluster = True, True

    @property
    def parent(self) -> str:
        return self.config.run

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        if not (pending := self._pending(stand_ins)):
            average.check(self._config_with(stand_ins))
        elif step_of(self.parent) or not isinstance(pending[0], TrainStage | BranchStage):
            raise InputError(f"{self.parent} is not a training run.", "Name a train or a branch stage.")
        elif isinstance(pending[0], TrainStage):
            average.check_to_come(self.config, pending[0].config)

    def output(self, out: UPath) -> ModelOutput:
        return average.output(self.config, out)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        return average.average(self.config, out, hosts)


class MergeStage(Stage[merge.MergeConfig]):
    command = "merge"
    config_class: ClassVar[type[Config]] = merge.MergeConfig
    writes_model, uses_cluster = True, True  # it needs no accelerator, but it needs to be near its bucket

    @property
    def parent(self) -> str:
        """The tokenizer's source, or else the base, or else the first input."""
        tokenizer = self.config.vocabulary
        if tokenizer and tokenizer.source_model:
            return tokenizer.source_model
        return self.config.inputs()[0]

    @property
    def adds_tokens(self) -> bool:
        return self.config.vocabulary is not None and self.config.vocabulary.source == "union"

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        # The config keeps its `@name`s, to tell a stand-in from the original, which may be another input.
        merge.check(self.config, {reference: stand_in.model for reference, stand_in in stand_ins.items()})

    def output(self, out: UPath) -> ModelOutput:
        return merge.output(self.config, out)

    def check_inputs(self, output: ModelOutput) -> None:
        if output.result:
            output.check_inputs()
        else:
            merge.dry_run(self.config, output.path)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        result = merge.merge(self.config, out, hosts)
        require_passed_check(result)  # so that no later stage trains or publishes it
        return result

    @property
    def rereads_inputs(self) -> bool:
        return self.config.check is not None


class SearchStage(MergeStage):
    """Later stages see it as the merge that it writes."""

    command, config_class = "search", search.SearchConfig
    config: search.SearchConfig

    def model_in(self, out: UPath) -> UPath:
        return out / search.MODEL

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        search.check(self.config, {reference: stand_in.model for reference, stand_in in stand_ins.items()})

    def output(self, out: UPath) -> ModelOutput:
        return search.output(self.config, out)

    def check_inputs(self, output: ModelOutput) -> None:
        search.dry_run(self.config, output.path)

    def is_complete(self, out: UPath) -> bool:
        return search.is_complete(out)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        result = search.search(self.config, out, hosts)
        require_passed_check(result)
        return result


class EvalStage(Stage[eval.EvalConfig]):
    """`graft eval` stores nothing, so its stage stores the scores. Other settings or inputs are scored again."""

    command, config_class = "eval", eval.EvalConfig
    writes_model, uses_cluster = False, True

    @property
    def parent(self) -> str:
        return self.config.models[0]

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        eval.check(self._config_with(stand_ins))

    def output(self, out: UPath) -> ModelOutput:
        return ModelOutput(out, "eval", self.config, safe=ALL_KEYS)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        output = self.output(out)
        output.check()
        if output.result and self.is_complete(out) and self.is_up_to_date(output):
            return output.result
        with output.claim():
            output.reopen()
            scores = eval.evaluate(self.config, hosts)
            write_json(out / _SCORES, scores)
            # A claim overwrites the record's own settings, so those of the scores are kept apart.
            output.record["asked"] = {"settings": output.settings}
            return output.finish(scores)

    def check_inputs(self, output: ModelOutput) -> None:
        """Refuses nothing, since scores are made again."""

    def is_complete(self, out: UPath) -> bool:
        return is_file(out / _SCORES)

    def is_up_to_date(self, output: ModelOutput) -> bool:
        scored, strict = output.record.get("asked"), ModelOutput(output.path, "eval", self.config)
        if not scored or scored["settings"] != output.record["settings"]:
            return False
        try:
            strict.check()
            strict.check_inputs()
            # Version 1 of the job record knows only the texts, by their paths and dates.
            return "files" not in scored or scored["files"] == [file.fs.ukey(file.path) for file in self._text_files()]
        except InputError:
            return False

    def _text_files(self) -> list[UPath]:
        return [file for pattern in self.config.text.values() for file in find_files(pattern)]


class ExportStage(Stage[export.ExportConfig]):
    command, config_class = "export", export.ExportConfig
    writes_model, uses_cluster = False, False

    @property
    def parent(self) -> str:
        return self.config.model

    def check(self, stand_ins: Mapping[str, StandIn]) -> None:
        config, pending = self._config_with(stand_ins), self._pending(stand_ins)
        if config.optimizer and _trains_lora(pending):
            raise InputError(f"{self.parent} {_NO_STATE}", "Remove `optimizer`.")
        if pending and isinstance(pending[0], TrainStage | BranchStage):  # the optimizer state does not exist yet
            config = config.model_copy(update={"optimizer": False})
        export.check(config)
        changes = Changes.by(pending)
        export.check_after(config, [training.rope for training in changes.trainings if training.rope], changes.untie)

    def output(self, out: UPath) -> ModelOutput:
        return export.output(self.config, out)

    def run(self, out: UPath, hosts: Hosts) -> Json:
        return export.export(self.config, out)  # it streams through this process, and needs no host

    @property
    def rereads_inputs(self) -> bool:
        return self.config.hub is not None


def _trains_lora(pending: Sequence[Stage[Any]]) -> bool:
    """Whether the latest of these stages is a LoRA run, or a branch of one."""
    run = next((stage for stage in pending if not isinstance(stage, BranchStage)), None)
    return isinstance(run, TrainStage) and run.config.lora is not None


AnyStage = Stage[Any]
STAGE_CLASSES: dict[str, type[AnyStage]] = {
    kind.command: kind
    for kind in (ExpandStage, TrainStage, BranchStage, AverageStage, MergeStage, SearchStage, EvalStage, ExportStage)
}
