"""Reads mergekit's YAML files. A misspelled or misplaced key is refused, and one that resembles nothing is ignored.

A file may hold several merges that read each other by name, and an entry of `models` may be a glob.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import getitem
from typing import Any

from pydantic import ValidationError
from upath import UPath

from graft.core.config import Config, map_refs, validate
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, Location, is_pattern, locate, matches
from graft.core.yaml_files import override, read_documents
from graft.merge.config import (
    FilteredValue,
    KeyPath,
    MergeConfig,
    ModelEntry,
    SliceConfig,
    SliceEntry,
    TokenConfig,
    TokenizerConfig,
)
from graft.merge.methods import find_method
from graft.merge.parameters import changes_nothing, key_changes_nothing, meant_name, parameters_of, unused_parameters

_IDLE_KEYS = ("tokenizer_type",)  # found on model cards. They resemble real keys, and no tool reads them
_PLACES: dict[str, type[Config]] = {
    "the top level": MergeConfig,
    "an entry of `slices`": SliceConfig,
    "an entry of `models`": ModelEntry,
    "an entry of a slice's `sources`": SliceEntry,
    "an entry in a parameter's list": FilteredValue,
    "`tokenizer`": TokenizerConfig,
    "an entry of `tokenizer.tokens`": TokenConfig,
}


def read_merges(
    path: Location, overrides: Sequence[str] = (), options: Json | None = None, out: Location | None = None
) -> list[MergeConfig]:
    """Returns the file's merges, each after those that it reads.

    `overrides` and `options` apply to all of them. Any unknown key there is an error.
    """
    documents, merges = read_documents(path), []
    outputs = [locate(out), default_intermediates(out)] if out else []
    with Problems() as problems:
        for number, document in enumerate(documents, start=1):
            source = f"{path}, document {number}" if len(documents) > 1 else str(path)
            with problems.checking():
                unknown = _unknown_keys(document, source)
                settings = override(reduce(_without, unknown, document), overrides) | (options or {})
                try:
                    merge = validate(MergeConfig, with_globs_expanded(settings, outputs), source)
                except InputError:  # a slip may be why a key is missing
                    _check_unknown_keys(document, unknown, None, source, problems)
                    raise
                _check_unknown_keys(document, unknown, merge, source, problems)
                merges.append(_without_unused_parameters(merge, document, source, problems))
    return _in_order(merges, path) if len(merges) > 1 else merges


def default_intermediates(out: Location) -> UPath:
    """Returns the folder beside `out` that holds a file's named merges."""
    return locate(f"{str(locate(out)).rstrip('/')}-intermediates")


def earlier_merges(merge: MergeConfig, names: Iterable[str | None]) -> set[str]:
    """Returns those of the named merges that this one reads."""
    return {reference.partition("+")[0] for reference in merge.references()} & set(filter(None, names))


def with_folders(merge: MergeConfig, folders: Mapping[str, str]) -> MergeConfig:
    """Puts each named merge's folder in place of its name."""

    def resolve(reference: str) -> str:
        name, plus, lora = reference.partition("+")
        return folders.get(name, name) + plus + lora

    return map_refs(merge, "model", resolve)


def _unknown_keys(settings: Json, source: str) -> list[KeyPath]:
    if "experts" in settings and "merge_method" not in settings:
        raise InputError(f"{source} is for mergekit-moe.", "Run it with `graft moe`.")
    if settings.keys() & {"search", "genome"}:
        raise InputError(f"{source} describes a search.", "Run `graft search` on it.")
    try:
        MergeConfig.model_validate(settings)
    except ValidationError as failure:
        return [error["loc"] for error in failure.errors() if error["type"] in ("unknown_key", "invalid_key")]
    return []


def _check_unknown_keys(
    document: Any, paths: list[KeyPath], merge: MergeConfig | None, source: str, problems: Problems
) -> None:
    """Refuses each key that is a slip for a real one, unless it would change nothing. Warns of the others."""
    keys = list(dict.fromkeys(key for level in _PLACES.values() for key in level.model_fields if key != "name"))
    parameters = parameters_of(find_method(merge.merge_method)) if merge and paths else {}
    for path in paths:
        word, value = str(path[-1]), reduce(getitem, path, document)
        meant = None if word in _IDLE_KEYS else meant_name(word, [*keys, *parameters])
        if meant in parameters:
            is_idle = bool(merge and changes_nothing(merge, meant, value))
            fix = "Put it under `parameters`." if meant == word else f"Did you mean `{meant}`, under `parameters`?"
        else:
            is_idle = not meant or (merge is not None and key_changes_nothing(merge, meant, value))
            fix = _where_it_belongs(word) if meant == word else f"Did you mean `{meant}`?"
        key = ".".join(map(str, path))
        if is_idle:
            warn(f"{source}: the unknown key `{key}` is ignored.")
        else:
            problems.add(f"{source}: unknown key `{key}`.", fix)


def _where_it_belongs(key: str) -> str:
    return f"Move it to {next(place for place, level in _PLACES.items() if key in level.model_fields)}, or remove it."


def _without_unused_parameters(merge: MergeConfig, document: Json, source: str, problems: Problems) -> MergeConfig:
    unused = [each for each in unused_parameters(merge) if each.is_slip or _holds(document, each.path)]
    settings = merge.model_dump(mode="json", exclude_unset=True)
    for parameter in unused:
        settings = _without(settings, parameter.path)
        if parameter.is_slip:
            problems.add(f"{source}: `{'.'.join(map(str, parameter.path))}` {parameter.problem}", parameter.fix)
    for name, cause, fix in dict.fromkeys((path[-1], cause, fix) for path, cause, fix, slip in unused if not slip):
        warn(f"{source}: `{name}` {cause} It is ignored. {fix}")
    return MergeConfig.model_validate(settings)


def _holds(node: Any, path: Sequence[str | int]) -> bool:
    try:
        reduce(getitem, path, node)
    except (LookupError, TypeError):
        return False
    return True


def _without(node: Any, path: Sequence[str | int]) -> Any:
    """Returns a copy without the key at `path`. It copies because YAML aliases share their nodes."""
    key, *rest = path
    copy = node.copy()
    if rest:
        copy[key] = _without(node[key], rest)
    else:
        del copy[key]
    return copy


def _in_order(merges: list[MergeConfig], path: Location) -> list[MergeConfig]:
    named = {merge.name: merge for merge in merges}
    if len(named) < len(merges):
        raise InputError(f"{path} holds two merges of one name.", "Give each a `name` of its own. One may have none.")
    for name in filter(None, named):
        if not re.fullmatch(r"\w[\w .-]*(/\w[\w .-]*)*", name):
            raise InputError(f"{path}: `{name}` cannot be the name of a folder.", "Use letters, digits, - and _.")
    try:
        order = TopologicalSorter({name: sorted(earlier_merges(named[name], named)) for name in named if name})
        return [named[name] for name in [*order.static_order(), None] if name in named]
    except CycleError as cycle:
        cause = f"{path}: these merges read each other: {' -> '.join(cycle.args[1])}."
        raise InputError(cause, "Rename one, or break the cycle.") from None


def with_globs_expanded(settings: Json, outputs: Collection[UPath] = ()) -> Json:
    """Replaces each glob in `models`, such as `models/*`, by one entry for each match, with the glob's parameters.

    The job's own `outputs` never match, or the list would differ when it resumes.
    """
    if not isinstance(entries := settings.get("models"), list):
        return settings
    return settings | {"models": [each for entry in entries for each in _expanded(entry, outputs)]}


def _expanded(entry: Any, outputs: Collection[UPath]) -> list[Any]:
    pattern = entry.get("model") if isinstance(entry, dict) else entry
    if not isinstance(pattern, str) or "*" not in pattern or not is_pattern(pattern):
        return [entry]
    found = [name for name, is_folder in matches(pattern).items() if is_folder or name.endswith(".safetensors")]
    if not (models := [name for name in found if locate(name) not in outputs]):
        fix = "Check the pattern. Relative paths start at the working directory, and Hub ids are listed one by one."
        raise InputError(f"No folder or .safetensors file matches {pattern}.", fix)
    return [entry | {"model": model} for model in models] if isinstance(entry, dict) else models
