"""The keys of `graft eval`, and of a recipe's eval stage."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from graft.core.config import Config, ModelRef, PathRef, Size, TextRef, as_list, path_as_str
from graft.core.redaction import redact

DEFAULT_LENGTH = 2048  # of a text's windows

_Files = dict[str, str] | list[str] | str
MaxNewTokens = Annotated[int, Field(gt=0, le=100_000)]


def _by_file_name(paths: Sequence[Any]) -> dict[str, Any]:
    """Names each file by the shortest end of its path that no other shares. Cards and reports show these names."""
    by_parts = {tuple(re.split(r"[/\\]+", redact(str(path)).rstrip("/\\"))): path for path in paths}

    def name(parts: tuple[str, ...]) -> str:
        size = next(n for n in count(1) if sum(other[-n:] == parts[-n:] for other in by_parts) == 1)
        return "/".join(parts[-size:])

    return {name(parts): path for parts, path in by_parts.items()}


def _as_texts(value: Any) -> Any:
    return {"text": value} if isinstance(path_as_str(value), str) else _as_named(value)


def _as_named(value: Any) -> Any:
    paths = as_list(value)
    return _by_file_name(paths) if all(isinstance(path_as_str(path), str) for path in paths) else value


class DeviceSettings(Config):
    """How a model is run."""

    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    accelerator: Literal["auto", "tpu", "gpu", "cpu"] = "auto"
    memory: Annotated[Size, Field(ge=0)] | None = None  # for the weights, on each device


class ModelSettings(DeviceSettings):
    sequence_length: Annotated[int, Field(ge=2)] | None = None


class ScoringSettings(ModelSettings):
    """How texts and tasks are put to a model."""

    num_fewshot: Annotated[int, Field(ge=0, le=1000)] | None = None  # None is 0, or an lm-eval task's own number
    chat_template: bool = False
    limit: PositiveInt | None = None


class GoalSettings(ScoringSettings):
    """What a model is scored on. `text` and `tasks` are each one file, a list, or several by name."""

    text: Annotated[dict[str, TextRef], BeforeValidator(_as_texts, _Files)] = Field(default={})
    text_field: str = "text"
    tasks: Annotated[dict[str, TextRef], BeforeValidator(_as_named, _Files)] = Field(default={})
    lm_eval: Annotated[list[Annotated[str, BeforeValidator(path_as_str)]], BeforeValidator(as_list)] = Field(default=[])
    lm_eval_folder: PathRef | None = None


class EvalConfig(GoalSettings):
    """The settings of `graft eval`."""

    guessed_keys: ClassVar[Mapping[str, str]] = {
        "max_length": "sequence_length",
        "max_tokens": "max_new_tokens",
        "dtype": "precision",
        "task": "tasks",
        "shots": "num_fewshot",
        "apply_chat_template": "chat_template",
        "include_path": "lm_eval_folder",
        "log_samples": "per_item",
    }

    models: Annotated[list[ModelRef], BeforeValidator(as_list), Field(min_length=1)]
    per_item: bool = False
    prompt: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[])
    max_new_tokens: MaxNewTokens = 64

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if not (self.text or self.tasks or self.lm_eval or self.prompt):
            raise ValueError("Give at least one of `text`, `tasks`, `lm_eval` and `prompt`")
        return self
