"""The `lora` key of a train config. docs/lora.md explains it."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from graft.core.config import Config, as_list


class LoraConfig(Config):
    guessed_keys: ClassVar[Mapping[str, str]] = {
        "r": "rank",
        "lora_r": "rank",
        "lora_alpha": "alpha",
        "modules_to_save": "new_tokens",
        "trainable_token_indices": "new_tokens",
    }

    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    alpha: Annotated[float, Field(ge=1e-3, le=1e5)] | None = None  # None is twice the rank
    target_modules: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[])  # none stands for all
    new_tokens: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
