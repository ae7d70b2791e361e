"""Rotary position embeddings, as llama.cpp is told of them."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, model_validator

from graft.core.storage import Json

Count = Annotated[int, Field(gt=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Count
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # llama.cpp computes with these values, whatever the file says.
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    beta_fast: float = Field(32, ge=32, le=32)
    beta_slow: float = Field(1, ge=1, le=1)
    truncate: Literal[True] = True
    attention_factor: None = None
    mscale_all_dim: None = None

    @model_validator(mode="after")
    def _scaling_has_a_factor(self) -> "Rope":
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"{self.rope_type} rope needs a factor")
        return self

    def keys(self) -> Json:
        keys: Json = {"rope.freq_base": self.rope_theta}
        if self.rope_type in ("linear", "yarn"):
            keys |= {"rope.scaling.type": self.rope_type, "rope.scaling.factor": self.factor}
        if self.rope_type == "yarn":
            keys["rope.scaling.original_context_length"] = self.original_max_position_embeddings
        return keys

    def llama3_divisors(self, head_size: int) -> np.ndarray:
        """What each frequency is divided by: 1 for short wavelengths, `factor` for long ones, and a ramp between."""
        assert self.factor
        wavelengths = 2 * np.pi * self.rope_theta ** (np.arange(0, head_size, 2) / head_size)
        turns = self.original_max_position_embeddings / wavelengths
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return 1 / (kept + (1 - kept) / self.factor)
