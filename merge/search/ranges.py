"""The numbers that a search tries: `{min: 0, max: 1.5}` in place of a parameter's value."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from graft.core.config import Config
from graft.core.errors import Problems
from graft.core.storage import Json
from graft.merge.config import MergekitConfig
from graft.merge.methods import find_method
from graft.merge.parameters import MAX_MAGNITUDE, is_per_model, parameters_of

MAX_RANGES = 2000
DIGITS = 4  # a range is cut into about this power of ten of steps, so that its values are short to write

Values = dict[str, float]  # of each searched number, by its name


class Range(Config):
    """A number to search. Ranges of one `name` are one number."""

    min: float = Field(ge=-MAX_MAGNITUDE)
    max: float = Field(le=MAX_MAGNITUDE)
    start: float | None = None  # the first trial's value; by default the middle
    name: str | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.min < self.max or not self.min <= self.first <= self.max:
            raise ValueError("Give a `min` below `max`, and any `start` between them")
        return self

    @property
    def first(self) -> float:
        return self.at(0.5) if self.start is None else self.start

    def at(self, share: float) -> float:
        """Returns the value at this share of the way from `min` to `max`."""
        width = self.max - self.min
        value = round(self.min + float(share) * width, DIGITS - math.ceil(math.log10(width)))
        return min(self.max, max(self.min, value)) + 0.0

    def share_of(self, value: float) -> float:
        return (value - self.min) / (self.max - self.min)


def lift_ranges(settings: Json) -> tuple[Json, Json]:
    """Returns a merge's settings with each range's first value in its place, and the ranges by their dotted keys."""
    ranges: Json = {}

    def lifted(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, dict) and node.keys() & {"min", "max"} and path[-1:] not in ((), ("tokens",)):
            if "parameters" not in path[:-1]:
                raise ValueError(f"`{'.'.join(path)}` is a range, but only the numbers under `parameters` can be")
            ranges[".".join(path)] = node
            try:
                return Range.model_validate(node).first
            except ValidationError:  # which is reported where the ranges are kept
                return 0
        if isinstance(node, dict):
            return {key: lifted(value, (*path, str(key))) for key, value in node.items()}
        return [lifted(value, (*path, str(i))) for i, value in enumerate(node)] if isinstance(node, list) else node

    return lifted(settings, ()), ranges


def searched_numbers(ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Returns each number's range by its name, which is its dotted key unless it has its own."""
    return {each.name or key: each for key, each in ranges.items()}


def with_values(settings: Any, ranges: Mapping[str, Range], values: Values) -> Json:
    """Puts the values into a merge's settings, which it changes and returns."""
    for key, each in ranges.items():
        *path, last = _path(key)
        reduce(getitem, path, settings)[last] = values[each.name or key]
    return settings


def check_ranges(config: MergekitConfig, ranges: Mapping[str, Range]) -> None:
    """Refuses a range that its parameter does not allow."""
    method, numbers = find_method(config.merge_method), searched_numbers(ranges)
    known, settings = parameters_of(method), config.model_dump(mode="json", exclude_unset=True)
    with Problems() as problems:
        if not 0 < len(numbers) <= MAX_RANGES:
            fix = f"Write from 1 to {MAX_RANGES:,} of its parameters as ranges, as in `weight: {{min: 0, max: 1.5}}`."
            problems.add(f"The config has {len(numbers):,} numbers to search.", fix)
        for key, each in ranges.items():
            path = _path(key)
            if "parameters" not in path[:-1] or not _is_number(settings, path):
                problems.add(f"`{key}` is not a number under `parameters`.", "Write the range in the number's place.")
                continue
            name = str(path[path.index("parameters") + 1])
            if name in known and not is_per_model(known[name]) and known[name].type not in (int, float):
                problems.add(f"`{key}` is a range, but `{name}` is not a number.", "Give it one value.")
            for low, high in (limits for limited, *limits in method.limits if limited == name):
                if each.min < low or each.max > high:
                    problems.add(f"`{key}` goes past what `{name}` can be.", f"Keep it from {low:,} to {high:,}.")
            if each != numbers[each.name or key]:
                problems.add(f"The ranges named `{each.name}` differ.", "Make them equal, or give them other names.")


def _path(key: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in key.split(".")]


def _is_number(settings: Any, path: Sequence[str | int]) -> bool:
    try:
        return type(reduce(getitem, path, settings)) in (int, float)
    except (LookupError, TypeError):
        return False
