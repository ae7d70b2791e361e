"""The keys of `graft eval`, and of a recipe's eval stage."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from graft.core.config import Config, ModelRef, TextRef, as_list, path_as_str

DEFAULT_LENGTH = 2048


def _as_named(value: Any) -> Any:
    return {"text": value} if isinstance(path_as_str(value), str) else value


class EvalConfig(Config):
    """The settings of `graft eval`. `text` is one file or glob, or several by name."""

    guessed_keys: ClassVar[Mapping[str, str]] = {
        "max_length": "sequence_length",
        "max_tokens": "max_new_tokens",
        "dtype": "precision",
    }

    models: Annotated[list[ModelRef], BeforeValidator(as_list), Field(min_length=1)]
    text: Annotated[dict[str, TextRef], BeforeValidator(_as_named, dict[str, str] | str)]
    text_field: str = "text"
    prompt: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[])
    max_new_tokens: Annotated[int, Field(gt=0, le=100_000)] = 64
    sequence_length: Annotated[int, Field(ge=2)] | None = None
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    accelerator: Literal["auto", "tpu", "gpu", "cpu"] = "auto"
