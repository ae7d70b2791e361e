"""A method's parameters as YAML gives them: values, gradients over layers, and filters on tensor names."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, NamedTuple

import numpy as np

from graft.core.errors import InputError
from graft.merge.config import KeyPath, MergekitConfig, ModelEntry
from graft.merge.methods import Method, find_method

Parameters = dict[str, Any]

_TRUE, _FALSE = ("true", "yes", "on", "1", "1.0"), ("false", "no", "off", "0", "0.0")


class UnusedParameter(NamedTuple):
    path: KeyPath
    problem: str  # follows the parameter's name
    fix: str


def parameters_of(method: type[Method]) -> dict[str, Field[Any]]:
    """Returns a method's fields by their YAML names. `lambda` is a Python keyword, so its field is `lambda_`."""
    return {field.name.rstrip("_"): field for field in fields(method)}


def is_per_model(field: Field[Any]) -> bool:
    return bool(field.metadata.get("per_model"))


def unused_parameters(config: MergekitConfig) -> Iterator[UnusedParameter]:
    """Yields each parameter that the method would ignore."""
    known = parameters_of(find_method(config.merge_method))
    for level_path, level in config.levels():
        for name in level.parameters:
            path = (*level_path, "parameters", name)
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                fix = f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(known) or 'none'}."
                yield UnusedParameter(path, f"is not a parameter of {config.merge_method}.", fix)
            elif isinstance(level, ModelEntry) and not is_per_model(known[name]):
                yield UnusedParameter(path, "is shared by all models.", "Move it to the top-level `parameters`.")


def configure(
    method: type[Method],
    tensor: str,
    position: float,
    levels: Sequence[Parameters],
    models: Sequence[tuple[str, str, Parameters]],
) -> Method:
    """Builds the method with its parameters for one tensor, at `position` from 0 to 1 in its slice.

    `levels` go from the slice outwards. `models` gives each one's name, its name for the tensor, and its parameters.
    """

    def value(name: str, field: Field[Any], tensor: str, levels: Iterable[Parameters], whose: str = "") -> Any:
        for level in levels:
            for entry in _entries(level[name]) if name in level else ():
                if entry.get("filter") in (None, "*") or entry["filter"] in tensor:
                    return _interpolate(entry["value"], position, name, float if is_per_model(field) else field.type)
        if field.default is not MISSING:
            return field.default
        if any(name in level for level in levels):
            raise InputError(f"No filter of `{name}`{whose} matches some tensors.", "End its list with `- value: ...`.")
        raise InputError(f"`{name}`{whose} is not set.", f"Add `parameters: {{{name}: ...}}`.")

    values = {}
    for name, field in parameters_of(method).items():
        if is_per_model(field):
            each = [value(name, field, its_name, [own, *levels], f" of {model}") for model, its_name, own in models]
            values[field.name] = np.array(each)
        else:
            values[field.name] = value(name, field, tensor, levels)
    try:
        return method(**values)
    except ValueError as error:
        raise InputError(f"The parameters cannot be used: {error}.", "Change them.") from None


def _entries(setting: Any) -> list[Any]:
    if isinstance(setting, list) and any(isinstance(entry, dict) for entry in setting):
        return setting
    return [setting if isinstance(setting, dict) else {"value": setting}]


def _interpolate(gradient: Any, position: float, name: str, kind: Any) -> Any:
    """Returns a gradient's value at `position`. Numbers are interpolated, and other values change in steps."""
    if not isinstance(gradient, list):
        return _converted(gradient, name, kind)
    place = position * (len(gradient) - 1)
    low, high = (_converted(gradient[min(int(place) + step, len(gradient) - 1)], name, kind) for step in (0, 1))
    return kind(low + place % 1 * (high - low)) if kind in (int, float) else low


def _converted(value: Any, name: str, kind: Any) -> Any:
    if kind is bool:
        word = str(value).lower()
        if word in _TRUE or word in _FALSE:
            return word in _TRUE
        raise InputError(f"`{name}` cannot be {value!r}.", "Use true or false.")
    if kind not in (int, float):
        return value
    try:
        number = float(value)
        if math.isfinite(number):
            return kind(number)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"`{name}` cannot be {value!r}.", "Use a number, such as 0.5.")
