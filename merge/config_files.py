"""Reads mergekit's YAML files as leniently as mergekit does, but names whatever it ignores.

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

from graft.core.config import map_refs, validate
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, Location, is_pattern, locate, matches
from graft.core.yaml_files import override, read_documents
from graft.merge.config import MergeConfig
from graft.merge.methods import METHODS, find_method
from graft.merge.parameters import parameters_of, unused_parameters


def read_merges(
    path: Location, overrides: Sequence[str] = (), options: Json | None = None, out: Location | None = None
) -> list[MergeConfig]:
    """Returns the file's merges, each after those that it reads.

    `overrides` and `options` apply to all of them. An unknown key there is an error, and in the file a warning.
    """
    documents, merges = read_documents(path), []
    outputs = [locate(out), default_intermediates(out)] if out else []
    with Problems() as problems:
        for number, document in enumerate(documents, start=1):
            source = f"{path}, document {number}" if len(documents) > 1 else str(path)
            with problems.checking():
                settings = override(_without_unknown_keys(document, source), overrides) | (options or {})
                merge = validate(MergeConfig, with_globs_expanded(settings, outputs), source)
                merges.append(_without_unused_parameters(merge, document, source))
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


def _without_unknown_keys(settings: Json, source: str) -> Json:
    if "experts" in settings and "merge_method" not in settings:
        raise InputError(f"{source} is for mergekit-moe.", "graft builds no mixture of experts: use mergekit for it.")
    try:
        MergeConfig.model_validate(settings)
    except ValidationError as failure:
        for error in failure.errors():
            if error["type"] in ("unknown_key", "invalid_key"):
                hint = "Put it under `parameters`." if _is_parameter(error["loc"][-1], settings) else error["msg"]
                warn(f"{source}: the unknown key `{'.'.join(map(str, error['loc']))}` is ignored. {hint}")
                settings = _without(settings, error["loc"])
    return settings


def _is_parameter(key: str | int, settings: Json) -> bool:
    method = str(settings.get("merge_method"))
    return method in METHODS and key in parameters_of(find_method(method))


def _without_unused_parameters(merge: MergeConfig, document: Json, source: str) -> MergeConfig:
    unused = [each for each in unused_parameters(merge) if _holds(document, each.path)]
    settings = merge.model_dump(mode="json", exclude_unset=True)
    for parameter in unused:
        settings = _without(settings, parameter.path)
    for name, cause, fix in dict.fromkeys((path[-1], cause, fix) for path, cause, fix in unused):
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
