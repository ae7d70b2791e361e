"""Reads a recipe file into typed stages."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from upath import UPath

from graft.commands.init import refuse_other_kinds
from graft.core.config import CONFIGS, Config, ModelRef, as_list, validate
from graft.core.errors import GraftError, InputError, Problems
from graft.core.hosts import Hosts
from graft.core.progress import note
from graft.core.storage import Json, Location, locate
from graft.core.yaml_files import override, read_yaml
from graft.merge.config_files import with_globs_expanded
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.preflight import preflight
from graft.pipeline.recipes.recipe import Recipe
from graft.pipeline.recipes.stages import STAGE_CLASSES, AnyStage, MergeStage, Stage, StandIn

BUNDLED = "bundled:"
_STAGE_NAME = re.compile(r"\w[\w-]{0,59}")  # no dots, so no stage's folder is the report or an old output


class _RecipeFile(Config):
    stages: dict[str, Any]


class _ParentOnly(Config):
    model: ModelRef | None = None


@dataclass(frozen=True)
class _InvalidStage(Stage[_ParentOnly]):
    """Takes the place of a stage whose settings are invalid, so that the stages that read it are still checked."""

    command, config_class = "invalid", _ParentOnly
    writes_model, uses_cluster = True, False

    error: InputError
    is_expansion: bool

    @property
    def parent(self) -> str:
        if self.config.model is None:
            raise self.error
        return self.config.model

    @property
    def adds_tokens(self) -> bool:
        return self.is_expansion

    def check(self, stand_ins: Mapping[str, StandIn]) -> NoReturn:
        raise self.error

    def output(self, out: UPath) -> NoReturn:
        raise self.error

    def run(self, out: UPath, hosts: Hosts) -> NoReturn:
        raise self.error


def load_recipe(
    recipe: Location, overrides: Iterable[str] = (), corpus: str | None = None, out: Location | None = None
) -> Recipe:
    """Reads a recipe file or a bundled recipe, and applies `--set` and `--corpus`.

    If a stage's settings are invalid, the other stages are checked too, and all problems are raised together.
    """
    source, overrides = str(recipe), list(overrides)
    path, *earlier_editions = _find(source)
    out = Recipe(locate(path).stem, {}).default_out if out is None else out
    loaded = _read(path, source, overrides, corpus, out)
    if any(isinstance(stage, _InvalidStage) for stage in loaded.stages.values()):
        preflight(RunFolder(loaded, out))  # raises
    editions = [loaded]
    for earlier in earlier_editions:
        with suppress(InputError):  # `--set` may name what it lacks
            editions.append(_read(earlier, source, overrides, corpus, out))
    if len(editions) > 1 and (closest := min(editions, key=partial(_count_changes, out))) is not loaded:
        note(f"{out} goes on with the earlier edition of {source} that it began with.")
        return closest
    return loaded


def _read(path: str, source: str, overrides: list[str], corpus: str | None, out: Location) -> Recipe:
    settings = read_yaml(path)
    refuse_other_kinds(source, settings, "recipe")
    settings = override(settings, [text if text.startswith("stages.") else f"stages.{text}" for text in overrides])
    bodies = validate(_RecipeFile, settings, source).stages
    _check_structure(bodies, source)
    replaced: set[UPath] = set()
    if corpus is not None:
        bodies, replaced = _with_corpus(bodies, corpus)

    def rename_text(file: str) -> str:
        if corpus is not None and locate(_unbundled(file)) in replaced:
            file = corpus
        return _unbundled(file)

    stages = {name: _read_stage(name, body, [locate(out)]) for name, body in bodies.items()}
    return Recipe(locate(path).stem, stages).map_inputs(text=rename_text)


def _count_changes(out: Location, recipe: Recipe) -> int:
    """Counts the recipe's settings that differ from those which the stages in `out` were started with."""
    count = 0
    with suppress(GraftError):  # the run's own checks report a folder that is wrong or out of reach
        folder = RunFolder(recipe, out)
        for stage in filter(folder.record, recipe.stages.values()):
            output = folder.resolved(stage).output(folder.out(stage))
            with suppress(InputError):
                output.check()
            count += len(output.changes())
    return count


def _find(recipe: str) -> list[str]:
    """Returns the recipe's file. For a bundled one, the editions of earlier releases follow."""
    bundled = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
    if locate(recipe).is_file():
        return [recipe]
    if recipe not in bundled:
        raise InputError(
            f"{recipe} is neither a file nor a bundled recipe.", f"Give a YAML file, or one of: {', '.join(bundled)}."
        )
    return [str(path) for path in (bundled[recipe], *sorted((CONFIGS / "recipes").glob(f"*/{recipe}.yaml")))]


def _check_structure(bodies: Json, source: str) -> None:
    """Checks that each stage has a name that can be its folder's, and holds one command."""
    if not bodies:
        raise InputError(f"{source} has no stages.", "Add one under `stages`.")
    folders: set[str] = set()
    with Problems() as problems:
        for name, body in bodies.items():
            with problems.checking(source):
                _check_name(name, folders)
                _check_body(name, body)
            folders.add(name.casefold())


def _check_name(name: str, folders: set[str]) -> None:
    if not _STAGE_NAME.fullmatch(name):
        raise InputError(f"`{name}` cannot name a stage's folder.", "Use up to 60 letters, digits, `_` and `-`.")
    if name.casefold() in folders:
        raise InputError(f"`{name}` differs from another stage's name only in case.", "Rename it.")


def _check_body(name: str, body: Any) -> None:
    keys = list(body) if isinstance(body, dict) else []
    if len(keys) != 1 or keys[0] not in STAGE_CLASSES or not isinstance(body[keys[0]], dict):
        found = f" It has: {', '.join(map(str, keys))}." if keys else ""
        raise InputError(
            f"the stage `{name}` must hold one command, with its settings under it.{found}",
            f"Use one of: {', '.join(STAGE_CLASSES)}.",
        )


def _with_corpus(bodies: Json, corpus: str) -> tuple[Json, set[UPath]]:
    """Gives the first expand stage this corpus. Also returns the files that it had, to be replaced in other stages."""
    name = next((name for name, body in bodies.items() if "expand" in body), None)
    if name is None:
        raise InputError("--corpus replaces an expand stage's corpus, and this recipe has none.", "Use --set instead.")
    settings = bodies[name]["expand"]
    files = [entry.get("path") if isinstance(entry, dict) else entry for entry in as_list(settings.get("corpus"))]
    replaced = {locate(_unbundled(file)) for file in files if isinstance(file, str)}
    return bodies | {name: {"expand": settings | {"corpus": [corpus]}}}, replaced


def _read_stage(name: str, body: Json, outputs: list[UPath]) -> AnyStage:
    [(command, settings)] = body.items()
    kind = STAGE_CLASSES[command]
    try:
        if issubclass(kind, MergeStage):
            settings = with_globs_expanded(settings, outputs)
        return kind(name, validate(kind.config_class, settings, command))
    except InputError as error:
        parent = settings.get("base_model" if issubclass(kind, MergeStage) else "model")
        config = _ParentOnly(model=parent if isinstance(parent, str) else None)
        return _InvalidStage(name, config, error, is_expansion=command == "expand")


def _unbundled(file: str) -> str:
    return str(CONFIGS / file.removeprefix(BUNDLED)) if file.startswith(BUNDLED) else file
