"""Qwen2 and Qwen2.5, with biases on queries, keys and values, and dense Qwen3, with normed queries and keys."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import ATTENTION_PROJECTIONS, Family, read_decoder

_KEYS = frozenset({"hidden_act", "layer_types", "sliding_window", "use_sliding_window", "max_window_layers"})


def _read_qwen2(config: Any) -> Architecture:
    return replace(read_decoder(config, config.layer_types), biased_projections=("q_proj", "k_proj", "v_proj"))


def _read_qwen3(config: Any) -> Architecture:
    biases = ATTENTION_PROJECTIONS if config.attention_bias else ()
    return replace(read_decoder(config, config.layer_types), biased_projections=biases, qk_norm=True)


QWEN2 = Family("Qwen2ForCausalLM", _read_qwen2, _KEYS)
QWEN3 = Family("Qwen3ForCausalLM", _read_qwen3, _KEYS | {"attention_bias"})
