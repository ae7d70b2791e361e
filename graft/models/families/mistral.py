"""Mistral 7B, Nemo and Small: Llama with an optional sliding window. Mistral 3 adds a vision tower.

Ministral 3 scales its queries by position, which its `rope_parameters` describe.
"""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import LLAVA_LAYOUTS, Family, Wrapper, all_sliding, dense_layers, read_decoder


def _read_mistral(config: Any) -> Architecture:
    # A file with `layer_types` is read by transformers' Ministral class.
    layer_types = config.layer_types if config.model_type == "ministral" else all_sliding(config)
    return replace(read_decoder(config, dense_layers(config, layer_types)), model_type="mistral")


def _read_ministral3(config: Any) -> Architecture:
    return read_decoder(config, dense_layers(config, all_sliding(config)))


MISTRAL = Family("MistralForCausalLM", _read_mistral, frozenset({"hidden_act", "sliding_window", "layer_types"}))
MINISTRAL3 = Family("Ministral3ForCausalLM", _read_ministral3, frozenset({"hidden_act", "sliding_window"}))

MISTRAL3 = Wrapper(
    "Mistral3ForConditionalGeneration",
    LLAVA_LAYOUTS,
    frozenset(
        {"vision_config", "vision_feature_layer", "projector_hidden_act", "multimodal_projector_bias"}
        | {"spatial_merge_size"}
    ),
)
