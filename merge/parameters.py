"""A method's parameters as YAML gives them: values, gradients over layers, and filters on tensor names."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, NamedTuple

import numpy as np

from graft.core.config import as_list, near_miss
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.merge.config import FilteredValue, KeyPath, MergekitConfig, ModelEntry
from graft.merge.methods import Method, find_method
from graft.models.lookup import open_model

Parameters = dict[str, Any]

MAX_MAGNITUDE = 10**12  # of any parameter. Weights that are normalized may be counts of tokens
_MOVE_TO_TOP = "Move it to the top-level `parameters`."
_KEYS_BESIDE_PARAMETERS = (
    *("merge_method", "base_model", "layer_range", "dtype", "out_dtype", "seed"),
    *("tokenizer", "tokenizer_source", "chat_template", "unshared_tensors"),
)
_OTHER_NAMES = {
    "random_seed": "seed",
    "torch_dtype": "dtype",
    "base": "base_model",
    "layers": "layer_range",
    "params": "parameters",
    "normalize": "normalize_weights",
    "epsilon": "eps",
    "eps": "epsilon",
}
_TRUE, _FALSE = ("true", "yes", "on", "1", "1.0"), ("false", "no", "off", "0", "0.0")


class UnusedParameter(NamedTuple):
    path: KeyPath
    problem: str  # follows the parameter's name
    fix: str
    is_slip: bool  # it is misspelled or misplaced, so ignoring it would give another model than was meant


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
            if name in known:
                if isinstance(level, ModelEntry) and not is_per_model(known[name]):
                    is_slip = not changes_nothing(config, name, level.parameters[name])
                    yield UnusedParameter(path, "is shared by all models.", _MOVE_TO_TOP, is_slip)
                continue
            problem = f"is not a parameter of {config.merge_method}."
            if close := meant_name(name, known):
                yield UnusedParameter(path, problem, f"Did you mean `{close}`?", is_slip=True)
            elif key := meant_name(name, _KEYS_BESIDE_PARAMETERS):
                is_slip = not key_changes_nothing(config, key, level.parameters[name])
                yield UnusedParameter(path, problem, f"Write it as `{key}`, outside `parameters`.", is_slip)
            elif name in FilteredValue.model_fields:
                fix = "Put it under a parameter, as in `weight: [{filter: mlp, value: 0.3}, {value: 0.5}]`."
                yield UnusedParameter(path, problem, fix, is_slip=True)
            else:
                yield UnusedParameter(path, problem, f"It takes: {', '.join(known) or 'none'}.", is_slip=False)


def meant_name(word: str, known: Collection[str]) -> str | None:
    """Returns the known name that `word` is a slip for: a misspelling, or another tool's name for it."""
    return near_miss(word, known) or (_OTHER_NAMES[word] if _OTHER_NAMES.get(word) in known else None)


def changes_nothing(config: MergekitConfig, name: str, value: Any) -> bool:
    """Whether a misplaced parameter only repeats the value that the merge has without it."""
    if name == "int8_mask":  # it only saves memory in mergekit
        return True
    default = parameters_of(find_method(config.merge_method))[name].default
    placed = [level.parameters[name] for _, level in config.levels() if name in level.parameters]
    return all(each == value for each in placed) and config.parameters.get(name, default) == value


def key_changes_nothing(config: MergekitConfig, key: str, value: Any) -> bool:
    """Whether a misspelled or misplaced key would leave the merge as it is."""
    if key == "seed" and not find_method(config.merge_method).is_random:
        return True
    if key == "layer_range" and config.models:
        try:
            return all(value == [0, open_model(model).config.text.num_hidden_layers] for model in config.inputs())
        except InputError:
            return False
    return bool(getattr(config, key, None) == value)


def filters_of(config: MergekitConfig) -> set[str]:
    """Returns the texts that the parameters' filters look for in a tensor's name."""
    return {
        entry["filter"]
        for _, level in config.levels()
        for setting in level.parameters.values()
        for entry in _entries(setting)
        if entry.get("filter") not in (None, "*")
    }


def check_filters(config: MergekitConfig, tensors: Collection[str]) -> None:
    """Refuses a filter that matches none of the tensors' names, if it resembles a part of one."""
    filters = filters_of(config)
    names = [*tensors, "lm_head.weight"]  # a tied head is not stored, and a filter for it is no slip
    with Problems() as problems:
        for text in sorted(text for text in filters if not any(text in name for name in names)):
            parts = sorted({part for name in tensors for part in name.split(".") if not part.isdecimal()})
            words = [text, *re.findall(r"[^\W\d]\w*", text)]
            if close := next(filter(None, (near_miss(word, parts) for word in words)), None):
                example = next(name for name in sorted(tensors) if close in name.split("."))
                guess = "" if close in words else f"Did you mean `{close}`? "
                fix = f"{guess}A filter is plain text, and part of a name such as {example}."
                problems.add(f"The filter `{text}` matches no tensor.", fix)
            else:
                warn(f"The filter `{text}` matches no tensor, so it has no effect.")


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
                    kind = float if is_per_model(field) else field.type
                    _check_range(method, name, entry["value"], kind)
                    return _interpolate(entry["value"], position, name, kind)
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


def _check_range(method: type[Method], name: str, gradient: Any, kind: Any) -> None:
    if kind not in (int, float):
        return
    low, high = next((limits for key, *limits in method.limits if key == name), (-MAX_MAGNITUDE, MAX_MAGNITUDE))
    for value in as_list(gradient):
        if not low <= _converted(value, name, kind) <= high:
            half = " Half is 0.5." if (low, high) == (0, 1) else ""
            raise InputError(f"`{name}` cannot be {value}.", f"Use a number from {low:,} to {high:,}.{half}")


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
