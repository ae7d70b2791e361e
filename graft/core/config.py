"""Typed settings: the base class of every config, and the field types that name its inputs."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError
from upath import UPath

from graft.core.errors import Problems
from graft.core.sizes import parse_count, parse_size
from graft.core.storage import Json

CONFIGS = Path(__file__).parents[1] / "configs"  # those that ship with graft

C = TypeVar("C", bound=BaseModel)
RefKind = Literal["model", "text", "path"]


@dataclass(frozen=True)
class _Ref:
    kind: RefKind


@dataclass(frozen=True)
class Keywords:
    """Marks values of a reference field that name no input: `Annotated[ModelRef, Keywords(("union", "base"))]`."""

    words: tuple[str, ...]


def path_as_str(value: Any) -> Any:
    """Turns a path object into a string, and leaves any other value alone."""
    if isinstance(value, UPath):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Size = Annotated[int, BeforeValidator(parse_size)]
Count = Annotated[int, BeforeValidator(parse_count)]  # such as 20B
ModelRef = Annotated[str, BeforeValidator(path_as_str), _Ref("model")]  # a folder, file or Hub id, with any +adapters
TextRef = Annotated[str, BeforeValidator(path_as_str), _Ref("text")]  # a text file, a glob or a folder
PathRef = Annotated[str, BeforeValidator(path_as_str), _Ref("path")]  # any other location, such as a cache folder


def as_list(value: Any) -> Any:
    """Wraps a single item in a list, so that people may write one item where a list is expected."""
    return value if isinstance(value, list | tuple) else [value]


class Config(BaseModel):
    """The base class of configs. They are immutable, and an unknown key is an error that suggests the right one."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    # Other tools' names for this class's settings, each with graft's own key. They are refused, not accepted.
    guessed_keys: ClassVar[Mapping[str, str]] = {}

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_odd_numbers(cls, given: Any, validate: Any) -> Any:
        """Refuses `true` for a number, which Python would take as 1, and integers that NumPy and JAX cannot hold."""
        value = validate(given)
        if isinstance(given, bool) and type(value) in (int, float):
            raise ValueError("Give a number")
        if type(value) is int and abs(value) >= 2**64:
            raise ValueError("Give a smaller number")
        return value

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_keys(cls, value: Any, validate: Any) -> Any:
        """Adds suggestions here, because only the class that refused a key knows which keys it takes."""
        try:
            return validate(value)
        except ValidationError as failure:
            errors: list[Any] = [{**error, "type": _with_suggestion(error, cls)} for error in failure.errors()]
            raise ValidationError.from_exception_data(cls.__name__, errors) from None


def _with_suggestion(error: ErrorDetails, config_class: type[Config]) -> PydanticCustomError:
    kind: Any = error["type"]
    message: Any = error["msg"].removeprefix("Value error, ")
    if kind == "extra_forbidden":
        kind, message = "unknown_key", _suggest_key(str(error["loc"][-1]), config_class)
    return PydanticCustomError(kind, message)


def _suggest_key(key: str, config_class: type[Config]) -> str:
    for parent in config_class.__mro__:
        if key in vars(parent).get("guessed_keys", {}):
            return f"Use `{vars(parent)['guessed_keys'][key]}`."
    known = list(config_class.model_fields)
    if section := _section_with(key, config_class):
        return f"Move it under `{section}`."
    close = difflib.get_close_matches(key, known, n=1) or [name for name in known if key.endswith(f"_{name}")]
    return f"Did you mean `{close[0]}`?" if close else f"Use only: {', '.join(known)}."


def _section_with(key: str, config_class: type[Config]) -> str | None:
    """Returns the field whose own settings have this key, if only one does."""
    sections = [
        name
        for name, field in config_class.model_fields.items()
        for part in (field.annotation, *_annotation_parts(field.annotation))
        if key in getattr(part, "model_fields", ())
    ]
    return sections[0] if len(set(sections)) == 1 else None


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `word` is probably a slip for. A word that resembles none gives None."""
    by_spelling = {name.casefold().replace("-", "_"): name for name in known}
    close = difflib.get_close_matches(word.casefold().replace("-", "_"), by_spelling, n=1, cutoff=0.75)
    return by_spelling[close[0]] if close else None


def validate(kind: type[C], settings: Any, source: object) -> C:
    """Builds a config, or reports everything that is wrong with `settings` under the name `source`."""
    try:
        return kind.model_validate(settings)
    except ValidationError as failure:
        with Problems() as problems:
            for error in failure.errors():
                problems.add(*_cause_and_fix(error, source))
        raise


def _cause_and_fix(error: ErrorDetails, source: object) -> tuple[str, str]:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "unknown_key":
        return f"{source}: unknown key `{key}`.", error["msg"]
    if error["type"] == "missing":
        return f"{source}: `{key}` is missing.", "Add it."
    message = error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if not key:
        return f"{source}: the settings do not fit together.", message
    return f"{source}: `{key}` cannot be {error['input']!r:.80}.", message


def canonical_settings(config: BaseModel, always: Collection[str] = ()) -> Json:
    """Returns the settings in a form for digests, which stays the same when a key with a default is added.

    Keys that have their default value are left out, at any depth, except for the top-level keys in `always`.
    """
    chosen = config.model_dump(mode="json", exclude_defaults=True)
    return {
        key: chosen.get(key, value)
        for key, value in config.model_dump(mode="json").items()
        if key in chosen or key in always
    }


def list_refs(config: BaseModel, kind: RefKind) -> list[str]:
    """Lists the config's references of one kind, at any depth, each once and in the order of the fields."""
    found: dict[str, str] = {}
    map_refs(config, kind, lambda ref: found.setdefault(ref, ref))
    return list(found)


def map_refs(config: C, kind: RefKind, change: Callable[[str], str]) -> C:
    """Returns a copy of the config with `change` applied to each reference of one kind. Unset fields stay unset."""
    updates = {}
    for name, field in type(config).model_fields.items():
        marks = [*field.metadata, *_annotation_parts(field.annotation)]
        keywords = {word for mark in marks if isinstance(mark, Keywords) for word in mark.words}
        old = getattr(config, name)
        new = _map_value(old, kind, change, _Ref(kind) in marks, keywords)
        if new != old:
            updates[name] = new
    return config.model_copy(update=updates)


def _map_value(value: Any, kind: RefKind, change: Callable[[str], str], is_ref: bool, keywords: set[str]) -> Any:
    if isinstance(value, BaseModel):
        return map_refs(value, kind, change)
    if isinstance(value, dict):
        return {key: _map_value(item, kind, change, is_ref, keywords) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_value(item, kind, change, is_ref, keywords) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if is_ref and isinstance(value, str) and value not in keywords else value


def _annotation_parts(annotation: Any) -> Iterator[Any]:
    """Yields the type arguments and `Annotated` metadata of an annotation, at any depth."""
    for part in get_args(annotation):
        yield part
        yield from _annotation_parts(part)
