"""Cohere 2 (Command R7B, Command A): one layer norm feeds attention and the MLP. Only local layers have RoPE."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import (
    LLAVA_LAYOUTS,
    NESTED_LAYOUT,
    Family,
    Wrapper,
    attention_biases,
    dense_layers,
    read_decoder,
)

_KEYS = frozenset({"hidden_act", "attention_bias", "layer_types", "sliding_window", "layer_norm_eps", "logit_scale"})


def _read(config: Any) -> Architecture:
    decoder = read_decoder(config, dense_layers(config, config.layer_types), config.layer_norm_eps)
    decoder = decoder.with_attention(biased_projections=attention_biases(config), interleaved_rope=True)
    decoder = decoder.with_rope_only_in([bool(attention.sliding_window) for attention in decoder.attentions])
    return replace(decoder, norm_placement="parallel", norm_type="layer", logit_scale=config.logit_scale)


COHERE2 = Family("Cohere2ForCausalLM", _read, _KEYS)

AYA_VISION = Wrapper(
    "AyaVisionForConditionalGeneration",
    LLAVA_LAYOUTS,
    frozenset(
        {"vision_config", "vision_feature_select_strategy", "vision_feature_layer", "downsample_factor"}
        | {"adapter_layer_norm_eps"}
    ),
)
COHERE2_VISION = Wrapper(
    "Cohere2VisionForConditionalGeneration",
    (NESTED_LAYOUT,),
    frozenset({"vision_config", "downsample_factor", "alignment_intermediate_size"}),
    overrides={"logit_scale": 1.0},  # this class does not apply it
)
