"""Reads a recipe, and traces each stage's model back to the model that it comes from."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from upath import UPath

from graft.commands.init import refuse_other_kinds
from graft.core.config import CONFIGS, Config, as_list, validate
from graft.core.errors import InputError, Problems
from graft.core.storage import Json, locate
from graft.core.yaml_files import override, read_yaml
from graft.merge.config_files import with_globs_expanded
from graft.pipeline.recipes.places import COMMANDS, Change, change_models, change_texts, named_models

BUNDLED = "bundled:"
_STAGE_NAME = re.compile(r"\w[\w-]{0,59}")  # no dots, so no stage's folder is the report or an old output


def stage_named(model: str) -> str | None:
    """The stage in `@name` or `@name+adapter`."""
    return model[1:].partition("+")[0] if model.startswith("@") else None


@dataclass(frozen=True)
class Stage:
    name: str
    command: str
    settings: Json

    @property
    def models(self) -> list[str]:
        return named_models(self.command, self.settings)

    @property
    def writes_model(self) -> bool:
        """One that later stages can read."""
        return self.command not in ("eval", "export")

    @property
    def reads(self) -> list[str]:
        """The stages whose models it names."""
        return [name for model in self.models if (name := stage_named(model)) is not None]

    @property
    def tokenizer_source(self) -> Any:
        """A merge's choice of tokenizer, if it makes one: a model, `base` or `union`."""
        if isinstance(tokenizer := self.settings.get("tokenizer"), dict):
            return tokenizer.get("source", "union")
        return self.settings.get("tokenizer_source")

    @property
    def parent(self) -> str:
        """The input whose architecture and tokenizer its model takes."""
        if self.command == "merge":
            choices = {"source": self.tokenizer_source, "base_model": self.settings.get("base_model")}
            models = named_models("merge", choices) + self.models
        else:
            models = named_models(self.command, {"model": self.settings.get("model")})
        if not models:
            raise InputError(f"The stage `{self.name}` names no model.", "Add one.")
        return models[0]

    def with_models(self, change: Change) -> Json:
        return change_models(self.command, self.settings, change)


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: dict[str, Stage]  # in order

    def input_stage(self, reader: Stage, name: str) -> Stage:
        """The stage that `reader` means by `@name`."""
        earlier = list(self.stages)[: list(self.stages).index(reader.name)]
        known = [other for other in earlier if self.stages[other].writes_model]
        if name in known:
            return self.stages[name]
        if name in earlier:
            cause = f"`@{name}` is an {self.stages[name].command} stage, which writes no model for other stages."
            raise InputError(cause, "Name a stage that writes one.")
        if name in self.stages:
            raise InputError(f"`@{name}` does not come before `{reader.name}`.", "A stage reads only earlier ones.")
        close = difflib.get_close_matches(name, known, n=1)
        raise InputError(f"`@{name}` is not a stage.", f"Did you mean `@{close[0]}`?" if close else "Check the name.")

    def ancestry(self, reader: Stage, model: str) -> tuple[list[Stage], str]:
        """The stages that lead to `model`, latest first, and the outside model at which they start."""
        stages = []
        while (name := stage_named(model)) is not None:
            stages.append(reader := self.input_stage(reader, name))
            model = reader.parent
        return stages, model

    def stand_in(self, reader: Stage, model: str) -> str:
        """A model that exists before any stage has run, and has the shape of `model` but for its new tokens."""
        return self.ancestry(reader, model)[1]


class _RecipeFile(Config):
    stages: dict[str, Any]


def load_recipe(
    recipe: str, overrides: Iterable[str] = (), corpus: str | None = None, out: str | None = None
) -> Recipe:
    """Reads a file or a bundled recipe. The stages' own settings are checked later, by their commands."""
    path = _find(recipe)
    overrides = [text if text.startswith("stages.") else f"stages.{text}" for text in overrides]
    refuse_other_kinds(recipe, settings := read_yaml(path), "recipe")
    bodies = validate(_RecipeFile, override(settings, overrides), recipe).stages
    stages: dict[str, Stage] = {}
    with Problems() as problems:
        if not bodies:
            problems.add(f"{recipe} has no stages.", "Add one under `stages`.")
        for name, body in bodies.items():
            with problems.checking(recipe):
                stages[name] = _stage(name, body, stages, [] if out is None else [locate(out)])
    if corpus is not None:
        stages = _with_corpus(stages, corpus)
    return Recipe(locate(path).stem, {name: _with_texts(stage, _unbundled) for name, stage in stages.items()})


def _find(recipe: str) -> str:
    bundled = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
    if locate(recipe).is_file():
        return recipe
    if recipe not in bundled:
        raise InputError(
            f"{recipe} is neither a file nor a bundled recipe.", f"Give a YAML file, or one of: {', '.join(bundled)}."
        )
    return str(bundled[recipe])


def _stage(name: str, body: Any, earlier: Iterable[str], outputs: list[UPath]) -> Stage:
    if not _STAGE_NAME.fullmatch(name):
        raise InputError(f"`{name}` cannot name a stage's folder.", "Use up to 60 letters, digits, `_` and `-`.")
    if name.casefold() in (other.casefold() for other in earlier):
        raise InputError(f"`{name}` differs from another stage's name only in case.", "Rename it.")
    command, settings = next(iter(body.items())) if isinstance(body, dict) and len(body) == 1 else (None, None)
    if command not in COMMANDS or not isinstance(settings, dict):
        found = f" It has: {', '.join(map(str, body))}." if isinstance(body, dict) and body else ""
        raise InputError(
            f"the stage `{name}` must hold one command, with its settings under it.{found}",
            f"Use one of: {', '.join(COMMANDS)}.",
        )
    return Stage(name, command, with_globs_expanded(settings, outputs) if command == "merge" else settings)


def _with_corpus(stages: dict[str, Stage], corpus: str) -> dict[str, Stage]:
    first = next((stage for stage in stages.values() if stage.command == "expand"), None)
    if first is None:
        raise InputError("--corpus replaces an expand stage's corpus, and this recipe has none.", "Use --set instead.")
    old = {locate(_unbundled(file)) for file in as_list(first.settings.get("corpus")) if isinstance(file, str)}
    stages = {
        name: _with_texts(stage, lambda file: corpus if locate(_unbundled(file)) in old else file)
        for name, stage in stages.items()
    }
    return stages | {first.name: replace(first, settings=stages[first.name].settings | {"corpus": [corpus]})}


def _with_texts(stage: Stage, change: Change) -> Stage:
    return replace(stage, settings=change_texts(stage.command, stage.settings, change))


def _unbundled(file: str) -> str:
    return str(CONFIGS / file.removeprefix(BUNDLED)) if file.startswith(BUNDLED) else file
