"""Rotary position embeddings (RoPE; Su et al. 2021, arXiv:2104.09864), and the ways to scale them."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

Positive = Annotated[float, Field(gt=0, lt=1e38)]
RopeType = Literal["default", "linear", "llama3", "yarn"]


class Rope(BaseModel):
    """transformers' `rope_parameters`, for one type of layer."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_type: RopeType = "default"
    rope_theta: Positive
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=0, lt=2**32)] | None = None
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="after")
    def _scaling_has_a_factor(self) -> Self:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"Give {self.rope_type} RoPE a `factor`")
        return self

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns the radians per position for each pair of a head's channels. YaRN is not computed."""
        return self._unscaled_frequencies(head_dim) * self.frequency_scales(head_dim)

    def frequency_scales(self, head_dim: int) -> np.ndarray:
        """Returns what the scaling multiplies each frequency by.

        Linear scaling divides all by `factor`. llama3 divides only the low ones, with a ramp up to the high ones.
        """
        if self.rope_type == "default":
            return np.ones(head_dim // 2)
        assert self.factor
        if self.rope_type == "linear":
            return np.full(head_dim // 2, 1 / self.factor)
        assert self.rope_type == "llama3" and self.original_max_position_embeddings
        rotations = self.original_max_position_embeddings * self._unscaled_frequencies(head_dim) / (2 * np.pi)
        unscaled_share = np.interp(rotations, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return unscaled_share + (1 - unscaled_share) / self.factor

    def _unscaled_frequencies(self, head_dim: int) -> np.ndarray:
        return self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
