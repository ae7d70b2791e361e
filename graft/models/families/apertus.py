"""Apertus: normed queries and keys, and an MLP with no gate whose activation, xIELU, is learned (arXiv:2411.13010)."""

from typing import Any

from graft.models.architecture import Architecture, Mlp
from graft.models.families.family import Family, attention_biases, count, dense_layers, read_decoder
from graft.models.stored_layout import renamed

_NORMS = {
    "attention_layernorm.weight": "input_layernorm.weight",
    "feedforward_layernorm.weight": "post_attention_layernorm.weight",
}


def _read(config: Any) -> Architecture:
    decoder = read_decoder(config, dense_layers(config, mlp=Mlp(count(config, "intermediate_size"), "xielu")))
    return decoder.with_attention(biased_projections=attention_biases(config), qk_norm="each_head")


APERTUS = Family("ApertusForCausalLM", _read, frozenset({"attention_bias"}), stored=(renamed(_NORMS),))
