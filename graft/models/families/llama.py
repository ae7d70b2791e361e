"""Llama 2 and 3, and the models that share their type, such as SOLAR and SmolLM2."""

from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import Family, attention_biases, dense_layers, read_decoder, read_mlp


def read_llama(config: Any, layer_types: list[str] | None = None) -> Architecture:
    layers = dense_layers(config, layer_types, read_mlp(config, bias=config.mlp_bias))
    return read_decoder(config, layers).with_attention(biased_projections=attention_biases(config))


LLAMA = Family("LlamaForCausalLM", read_llama, frozenset({"hidden_act", "attention_bias", "mlp_bias"}))
