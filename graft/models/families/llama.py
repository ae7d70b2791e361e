"""Llama 2 and 3, and the models that share their type, such as SOLAR and SmolLM2."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import ATTENTION_PROJECTIONS, MLP_PROJECTIONS, Family, read_decoder


def _read(config: Any) -> Architecture:
    attention_biases = ATTENTION_PROJECTIONS if config.attention_bias else ()
    mlp_biases = MLP_PROJECTIONS if config.mlp_bias else ()
    return replace(read_decoder(config), biased_projections=attention_biases + mlp_biases)


LLAMA = Family("LlamaForCausalLM", _read, frozenset({"hidden_act", "attention_bias", "mlp_bias"}))
