"""Mistral 7B, Nemo and Small: Llama with an optional sliding window. Mistral 3 adds a vision tower."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import LLAVA_LAYOUTS, Family, Wrapper, read_decoder


def _read(config: Any) -> Architecture:
    # A file with `layer_types` is read by transformers' Ministral class. In Mistral's own, every layer slides.
    layer_types = ["sliding_attention"] * config.num_hidden_layers
    if config.model_type == "ministral":
        layer_types = config.layer_types
    return replace(read_decoder(config, layer_types), model_type="mistral")


MISTRAL = Family("MistralForCausalLM", _read, frozenset({"hidden_act", "sliding_window", "layer_types"}))

MISTRAL3 = Wrapper(
    "Mistral3ForConditionalGeneration",
    LLAVA_LAYOUTS,
    frozenset(
        {"vision_config", "vision_feature_layer", "projector_hidden_act", "multimodal_projector_bias"}
        | {"spatial_merge_size"}
    ),
)
