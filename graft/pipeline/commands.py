"""The commands that run as jobs (`graft train`, `merge`, `search` and `run`), behind the interface that `launch` uses.

Each imports its code only when it is used, so that a merge never waits for the trainer to load.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from graft.core.config import Config, map_refs, validate
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.storage import Json, Location, is_bucket, locate

if TYPE_CHECKING:
    from graft.commands.search_config import SearchConfig
    from graft.merge.config import MergeConfig
    from graft.pipeline.recipes import Recipe
    from graft.pipeline.recipes.stages import TrainStage
    from graft.trainer.config import TrainConfig
    from graft.trainer.planning.run import PlannedRun

Part = Literal["all", "before", "cluster", "after"]  # the work before and after needs no accelerator
Rename = Callable[[str], str]


class Command(ABC):
    """A command with its typed settings. Two are equal if they ask for the same work."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def configs(self) -> list[Config]:
        """All the configs that it holds."""

    @abstractmethod
    def map_inputs(self, model: Rename, text: Rename) -> Self:
        """Returns a copy with each model and text renamed, except for the models that the command itself writes."""

    @abstractmethod
    def dry_run(self, out: Location) -> Json:
        """Runs every check that needs no device, and returns what `--dry-run` prints. Writes nothing."""

    @abstractmethod
    def check(self) -> None:
        """Runs those checks of `dry_run` that do not look at the output folder."""

    def training_runs(self, out: Location | None) -> dict[str, "PlannedRun | None"]:
        """Returns the runs that have steps left, by their folder in `out`, without those that `dry_run` refuses.

        A run that cannot be planned yet is None. If `out` is None, the job is new.
        """
        return {}

    def download_bytes(self, out: Location, plan: Json | None, one_host: bool) -> int:
        """Estimates the bytes of the models that a host copies to its own disk."""
        return 0

    def parts(self, plan: Json | None) -> dict[str, Part]:
        """Returns each piece of work that is left, by name, with its part. Without a plan, all work is left."""
        return {self.name: "cluster"}

    def last_stage_on_cluster(self, plan: Json | None) -> str | None:
        """Returns the stage after which a launch releases its cluster, if later stages do without one."""
        return None

    def uploads_to_hub(self, last: str | None = None) -> bool:
        """Whether a stage up to `last` writes to the Hub."""
        return False

    @abstractmethod
    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        """Returns the command to launch, and the parts that have work left. `plan` is the result of `dry_run`."""

    def undivided(self) -> Self:
        """Returns the launched command with all of its work in the part "cluster"."""
        return self

    @abstractmethod
    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        """Does one part of the work. The last part returns the command's result."""

    @abstractmethod
    def to_json(self) -> Json:
        """Returns the form in which a job stores the command."""

    @classmethod
    @abstractmethod
    def from_json(cls, stored: Json) -> Self:
        """Reads what `to_json` returned."""


@dataclass(frozen=True)
class TrainCommand(Command):
    """`graft train`. It tokenizes before it takes a cluster."""

    name = "train"
    config: "TrainConfig"
    profile: bool = False
    amend: bool = field(default=False, compare=False)

    @property
    def configs(self) -> list[Config]:
        return [self.config]

    def map_inputs(self, model: Rename, text: Rename) -> Self:
        return replace(self, config=map_refs(map_refs(self.config, "model", model), "text", text))

    def dry_run(self, out: Location) -> Json:
        return {"folder": str(locate(out)), "finished": self._stage.preflight(locate(out)) is not None}

    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        return self, [] if plan["finished"] else ["before", "cluster"]

    def check(self) -> None:
        self._stage.check({})

    def training_runs(self, out: Location | None) -> dict[str, "PlannedRun | None"]:
        with suppress(InputError):
            return dict(self._stage.planned_runs(None if out is None else locate(out)))
        return {}

    def download_bytes(self, out: Location, plan: Json | None, one_host: bool) -> int:
        from graft.pipeline.recipes import Recipe
        from graft.pipeline.recipes.planning import download_bytes

        return download_bytes(Recipe("", {"": self._stage}), [""], False, one_host)

    def parts(self, plan: Json | None) -> dict[str, Part]:
        return {} if plan and plan["finished"] else {"tokenize": "before", "train": "cluster"}

    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        from graft.pipeline.report import with_train_report

        if part == "before":
            self._stage.prepare(locate(out))
            return {}
        return with_train_report(out, lambda: self._stage.run(locate(out), hosts, self.profile))

    @property
    def _stage(self) -> "TrainStage":
        from graft.pipeline.recipes.stages import TrainStage

        return TrainStage("", self.config, amend=self.amend)

    def to_json(self) -> Json:
        config = self.config.model_dump(mode="json", exclude_unset=True)
        return {"name": self.name, "config": config, "profile": self.profile} | ({"amend": True} if self.amend else {})

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        from graft.trainer.config import TrainConfig

        return cls(validate(TrainConfig, stored["config"], "train"), stored["profile"], stored.get("amend", False))


@dataclass(frozen=True)
class MergeCommand(Command):
    """`graft merge`: the merges of one mergekit file, each after those that it reads."""

    name = "merge"
    merges: tuple["MergeConfig", ...]
    intermediates: str | None = None  # the folder for the named merges

    @property
    def configs(self) -> list[Config]:
        return list(self.merges)

    def map_inputs(self, model: Rename, text: Rename) -> Self:
        own_names = {merge.name for merge in self.merges}

        def rename(reference: str) -> str:
            base, _, adapters = reference.partition("+")
            if base not in own_names:
                return model(reference)
            return f"{base}+{model(adapters)}" if adapters else base

        merges = (map_refs(map_refs(merge, "model", rename), "text", text) for merge in self.merges)
        return replace(self, merges=tuple(merges))

    def dry_run(self, out: Location) -> Json:
        from graft.commands.merge import dry_run, merge_all

        if len(self.merges) == 1:
            return dry_run(self.merges[0], out)
        return merge_all(self.merges, out, self.intermediates, THIS_PROCESS, dry=True)

    def check(self) -> None:
        from graft.commands.merge import check

        own_names = {merge.name for merge in self.merges}
        for merge in self.merges:
            if own_names.isdisjoint(model.partition("+")[0] for model in merge.inputs()):
                check(merge)

    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        from graft.models.writing.completion import is_complete

        finished = is_complete(locate(out)) and not any(merge.check for merge in self.merges)
        return self, [] if finished else ["cluster"]

    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        from graft.commands.merge import merge, merge_all

        if len(self.merges) == 1:
            return merge(self.merges[0], out, hosts)
        return merge_all(self.merges, out, self.intermediates, hosts)

    def to_json(self) -> Json:
        merges = [merge.model_dump(mode="json", exclude_unset=True) for merge in self.merges]
        return {"name": self.name, "merges": merges, "intermediates": self.intermediates}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        from graft.merge.config import MergeConfig

        return cls(tuple(validate(MergeConfig, merge, "merge") for merge in stored["merges"]), stored["intermediates"])


@dataclass(frozen=True)
class SearchCommand(Command):
    """`graft search`."""

    name = "search"
    config: "SearchConfig"

    @property
    def configs(self) -> list[Config]:
        return [self.config]

    def map_inputs(self, model: Rename, text: Rename) -> Self:
        return replace(self, config=map_refs(map_refs(self.config, "model", model), "text", text))

    def dry_run(self, out: Location) -> Json:
        from graft.commands.search import dry_run

        return dry_run(self.config, out)

    def check(self) -> None:
        from graft.commands.search import check

        check(self.config)

    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        return self, ["cluster"] if plan["merge"] or self.config.check else []

    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        from graft.commands.search import search

        return search(self.config, out, hosts)

    def to_json(self) -> Json:
        return {"name": self.name, "config": self.config.model_dump(mode="json", exclude_unset=True)}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        from graft.commands.search_config import SearchConfig

        return cls(validate(SearchConfig, stored["config"], "search"))


@dataclass(frozen=True)
class RunCommand(Command):
    """`graft run`. It holds a cluster only for the stages that gain from one."""

    name = "run"
    recipe: "Recipe"
    # Set by `divide`.
    finish_ids: dict[str, str | None] | None = field(default=None, compare=False)  # of each stage, at the launch
    last_on_cluster: str | None = field(default=None, compare=False)  # a stage, if later ones run off the cluster

    @property
    def configs(self) -> list[Config]:
        return [stage.config for stage in self.recipe.stages.values()]

    def map_inputs(self, model: Rename, text: Rename) -> Self:
        return replace(self, recipe=self.recipe.map_inputs(model, text))

    def dry_run(self, out: Location) -> Json:
        from graft.pipeline.run import plan_recipe

        return plan_recipe(self.recipe, out)

    def check(self) -> None:
        from graft.pipeline.run import check_recipe

        check_recipe(self.recipe)

    def training_runs(self, out: Location | None) -> dict[str, "PlannedRun | None"]:
        from graft.pipeline.recipes.folder import RunFolder
        from graft.pipeline.recipes.planning import unfinished_runs

        with suppress(InputError):
            return unfinished_runs(self.recipe, None if out is None else RunFolder(self.recipe, out))
        return {}

    def download_bytes(self, out: Location, plan: Json | None, one_host: bool) -> int:
        from graft.pipeline.recipes.planning import download_bytes

        return download_bytes(self.recipe, self.parts(plan), is_bucket(locate(out)), one_host)

    def parts(self, plan: Json | None) -> dict[str, Part]:
        stages = self.recipe.stages
        to_do = [name for name in stages if not plan or plan["stages"][name]["action"] != "skip"]
        parts: dict[str, Part] = {}
        for index, name in enumerate(to_do):
            has_inputs = all(parts.get(other, "before") == "before" for other in stages[name].reads)
            if not any(stages[later].uses_cluster for later in to_do[index:]):
                parts[name] = "after"
            else:
                parts[name] = "before" if stages[name].command == "expand" and has_inputs else "cluster"
        return parts

    def last_stage_on_cluster(self, plan: Json | None) -> str | None:
        parts = self.parts(plan)
        on_cluster = [name for name, part in parts.items() if part == "cluster"]
        return on_cluster[-1] if on_cluster and "after" in parts.values() else None

    def uploads_to_hub(self, last: str | None = None) -> bool:
        return any(stage.command == "export" and stage.config.hub for stage in self.recipe.until(last))

    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        from graft.pipeline.recipes.folder import RunFolder

        parts, last = self.parts(plan), self.last_stage_on_cluster(plan)
        if "cluster" not in parts.values():
            return self, ["after"] if parts else []
        launched = replace(self, finish_ids=RunFolder(self.recipe, out).finish_ids(), last_on_cluster=last)
        return launched, ["before", "cluster", "after"] if last else ["before", "cluster"]

    def undivided(self) -> Self:
        return replace(self, last_on_cluster=None)

    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        from graft.pipeline.run import prepare_recipe, run_recipe

        if part == "before":
            prepare_recipe(self.recipe, out)
            return {}
        last = self.last_on_cluster if part == "cluster" else None
        return run_recipe(self.recipe, out, hosts, self.finish_ids, last)

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "recipe": self.recipe.name,
            "stages": self.recipe.stages_to_json(),
            "finish_ids": self.finish_ids,
            "last_on_cluster": self.last_on_cluster,
        } | ({"amend": True} if self.recipe.is_amending else {})

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        from graft.pipeline.recipes import Recipe

        recipe = Recipe.from_json(stored["recipe"], stored["stages"])
        return cls(
            recipe.amending() if stored.get("amend") else recipe, stored["finish_ids"], stored["last_on_cluster"]
        )


@dataclass(frozen=True)
class BenchCommand(Command):
    """`graft doctor --bench`."""

    name = "bench"

    @property
    def configs(self) -> list[Config]:
        return []

    def map_inputs(self, model: Rename, text: Rename) -> Self:
        return self

    def dry_run(self, out: Location) -> Json:
        return {}

    def check(self) -> None:
        """Has no settings to refuse."""

    def divide(self, out: Location, plan: Json) -> tuple[Self, list[Part]]:
        return self, ["cluster"]

    def run(self, out: Location, hosts: Hosts, part: Part = "all") -> Json:
        from graft.commands.bench import bench

        return bench(out, hosts)

    def to_json(self) -> Json:
        return {"name": self.name}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls()


_COMMANDS = {command.name: command for command in (TrainCommand, MergeCommand, SearchCommand, RunCommand, BenchCommand)}


def command_from_json(stored: Json) -> Command:
    """Reads any command's stored form."""
    return _COMMANDS[stored["name"]].from_json(stored)
