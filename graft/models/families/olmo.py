"""OLMo 2 and 3: norms on each block's output, and over all heads of the queries and keys. OLMo 3 has local layers."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import Family, attention_biases, dense_layers, read_decoder


def _read(config: Any, layer_types: list[str] | None = None) -> Architecture:
    decoder = replace(read_decoder(config, dense_layers(config, layer_types)), norm_placement="post")
    return decoder.with_attention(biased_projections=attention_biases(config), qk_norm="all_heads")


OLMO2 = Family("Olmo2ForCausalLM", _read, frozenset({"hidden_act", "attention_bias"}))
OLMO3 = Family(
    "Olmo3ForCausalLM", lambda config: _read(config, config.layer_types), OLMO2.keys | {"layer_types", "sliding_window"}
)
