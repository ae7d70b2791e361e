"""Reads mergekit's YAML files as leniently as mergekit does, but names whatever it ignores."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import getitem
from typing import Any

from pydantic import ValidationError
from upath import UPath

from graft.core.config import validate
from graft.core.errors import InputError, Problems
from graft.core.globs import is_pattern, matches
from graft.core.progress import warn
from graft.core.storage import Json, Location, locate
from graft.core.yaml_files import override, read_documents
from graft.merge.config import MergeConfig
from graft.merge.methods import METHODS, find_method
from graft.merge.parameters import parameters_of
from graft.merge.plan import preflight, unused_parameters
from graft.models.lookup import open_model

_REFERENCE_KEYS = ("model", "base_model", "tokenizer_source", "source")


def read_merges(
    path: Location, overrides: Sequence[str] = (), options: Json | None = None, out: Location | None = None
) -> list[MergeConfig]:
    """The file's merges, each after those that it reads. `overrides` and `options` apply to all, and strictly."""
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
    return locate(f"{str(locate(out)).rstrip('/')}-intermediates")


def earlier_merges(merge: MergeConfig, names: Iterable[str | None]) -> set[str]:
    return {reference.partition("+")[0] for reference in merge.references()} & set(filter(None, names))


def check_before_earlier_merges(merge: MergeConfig, merges: Sequence[MergeConfig]) -> None:
    """A merge that keeps its first input's shapes and tokens can be stood in for by that input."""
    named = {each.name: each for each in merges if each.name}

    def stand_in(reference: str) -> str | None:
        name, plus, lora = reference.partition("+")
        if not (earlier := named.get(name)):
            return reference
        reshapes = earlier.vocabulary or earlier.truncate_embeddings or earlier.unshared_tensors != "refuse"
        first = None if reshapes or not earlier.models else stand_in(earlier.inputs()[0])
        return first and first + plus + lora

    found = {reference: stand_in(reference) for reference in merge.references()}
    if all(found.values()):
        marked = with_folders(merge, {name: f"@{name}" for name in named})
        preflight(marked, {f"@{reference}": str(model) for reference, model in found.items()})
        return
    with Problems() as problems:
        for model in filter(None, found.values()):
            with problems.checking():
                _ = open_model(model).weights


def with_folders(merge: MergeConfig, folders: Mapping[str, str]) -> MergeConfig:
    """Puts each named merge's folder in place of its name."""

    def resolved(node: Any, key: str = "") -> Any:
        if isinstance(node, dict):
            return {name: resolved(value, name) for name, value in node.items()}
        if isinstance(node, list):
            return [resolved(value) for value in node]
        if key in _REFERENCE_KEYS and isinstance(node, str):
            name, plus, lora = node.partition("+")
            return folders.get(name, name) + plus + lora
        return node

    return MergeConfig.model_validate(resolved(merge.model_dump(mode="json", exclude_unset=True)))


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
    unused = [each for each in unused_parameters(merge) if _holds(document, each[0])]
    settings = merge.model_dump(mode="json", exclude_unset=True)
    for path, _, _ in unused:
        settings = _without(settings, path)
    for name, cause, mend in dict.fromkeys((path[-1], cause, mend) for path, cause, mend in unused):
        warn(f"{source}: `{name}` {cause} It is ignored. {mend}")
    return MergeConfig.model_validate(settings)


def _holds(node: Any, path: Sequence[str | int]) -> bool:
    try:
        reduce(getitem, path, node)
    except (LookupError, TypeError):
        return False
    return True


def _without(node: Any, path: Sequence[str | int]) -> Any:
    """A copy, because YAML aliases share their nodes."""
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
        raise InputError(cause, "Rename one, or break the circle.") from None


def with_globs_expanded(settings: Json, outputs: Collection[UPath] = ()) -> Json:
    """Each match becomes an entry of its own, with the pattern's parameters. The job records the list.

    The job's own `outputs` are no matches, or the list would differ when it resumes.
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
        mend = "Check the pattern. Relative paths start at the working directory, and Hub ids are listed one by one."
        raise InputError(f"No folder or .safetensors file matches {pattern}.", mend)
    return [entry | {"model": model} for model in models] if isinstance(entry, dict) else models
