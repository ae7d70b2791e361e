"""Rotary position embeddings (RoPE; Su et al. 2021, arXiv:2104.09864), and the ways to scale them."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

Positive = Annotated[float, Field(gt=0, lt=1e38)]
RopeType = Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]


class Rope(BaseModel):
    """transformers' `rope_parameters`, for one type of layer."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_type: RopeType = "default"
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=1, lt=2**32)] | None = None
    attention_factor: float | None = None
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # longrope
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # Ministral 3 multiplies queries by 1 + beta * ln(1 + position // original_max_position_embeddings).
    llama_4_scaling_beta: float | None = None

    @model_validator(mode="after")
    def _scaling_is_complete(self) -> Self:
        if self.rope_type not in ("default", "proportional") and self.factor is None:
            raise ValueError(f"Give {self.rope_type} RoPE a `factor`")
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise ValueError("Give yarn RoPE a `rope_theta` above 1")
        if self.llama_4_scaling_beta and not self.original_max_position_embeddings:
            raise ValueError("Give `original_max_position_embeddings` beside `llama_4_scaling_beta`")
        return self

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many of a head's first channels are paired up. Proportional RoPE pairs all, and turns a share."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)

    def frequencies(self, head_dim: int, long: bool = False) -> np.ndarray:
        """Returns the radians per position for each pair. `long` is for a text past longrope's original length."""
        return self._unscaled_frequencies(head_dim) * self.frequency_scales(head_dim, long)

    def frequency_scales(self, head_dim: int, long: bool = False) -> np.ndarray:
        """Returns what the scaling multiplies each frequency by.

        Linear scaling divides all by `factor`. llama3 and YaRN (arXiv:2309.00071) divide only the low ones, with a ramp
        up to the high ones. longrope (arXiv:2402.13753) lists a divisor for each.
        """
        pairs, factor = np.arange(self.rotary_dim(head_dim) // 2), self.factor or 1.0
        match self.rope_type:
            case "default":
                return np.ones(len(pairs))
            case "linear":
                return np.full(len(pairs), 1 / factor)
            case "proportional":
                return np.where(pairs < int(self.partial_rotary_factor * head_dim // 2), 1 / factor, 0)
            case "longrope":
                return 1 / np.array(self.long_factor if long else self.short_factor)
            case "llama3":
                rotations = self._original_length * self._unscaled_frequencies(head_dim) / (2 * np.pi)
                unscaled_share = np.interp(rotations, [self.low_freq_factor, self.high_freq_factor], [0, 1])
            case "yarn":
                low, high = self._yarn_ramp(self.rotary_dim(head_dim))
                unscaled_share = 1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return unscaled_share + (1 - unscaled_share) / factor

    @property
    def amplitude(self) -> float:
        """What cos and sin are multiplied by: `attention_factor`, or its default."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        log_factor = math.log(max(1.0, self.factor or 1.0))
        if self.rope_type == "longrope":
            return math.sqrt(1 + log_factor / math.log(self._original_length))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * log_factor) / (1 + 0.1 * self.mscale_all_dim * log_factor)
        return 1 + 0.1 * log_factor

    @property
    def _original_length(self) -> int:
        assert self.original_max_position_embeddings
        return self.original_max_position_embeddings

    def _yarn_ramp(self, rotary_dim: int) -> tuple[float, float]:
        """Returns the pairs that turn `beta_fast` and `beta_slow` times within the original length."""
        low, high = (
            rotary_dim * math.log(self._original_length / (2 * math.pi * turns)) / (2 * math.log(self.rope_theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, rotary_dim - 1)

    def _unscaled_frequencies(self, head_dim: int) -> np.ndarray:
        rotary_dim = self.rotary_dim(head_dim)
        return self.rope_theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
