"""Gemma 2 and 3: scaled embeddings, norms on both sides of each block, and local layers between global ones.

From 4B up, Gemma 3 is published with a vision tower.
"""

from dataclasses import replace
from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture, Layer
from graft.models.families.family import (
    LLAVA_LAYOUTS,
    RESTORE_CONFIG,
    Family,
    Wrapper,
    attention_biases,
    dense_layers,
    read_decoder,
    read_mlp,
)

GEMMA_KEYS = frozenset(
    {"hidden_activation", "attention_bias", "layer_types", "sliding_window", "final_logit_softcapping"}
)
_KEYS = GEMMA_KEYS | {"query_pre_attn_scalar", "attn_logit_softcapping"}


def read_gemma(config: Any, layers: list[Layer]) -> Architecture:
    """Reads what every Gemma has."""
    decoder = read_decoder(config, layers).with_attention(biased_projections=attention_biases(config))
    return replace(
        decoder,
        norm_placement="sandwich",
        embedding_scale=decoder.hidden_size**0.5,
        final_logit_softcapping=config.final_logit_softcapping,
    )


def _read_gemma2(config: Any) -> Architecture:
    if config.query_pre_attn_scalar <= 0:
        raise InputError(f"`query_pre_attn_scalar` cannot be {config.query_pre_attn_scalar}.", RESTORE_CONFIG)
    layers = dense_layers(config, config.layer_types, read_mlp(config, config.hidden_activation))
    decoder = replace(read_gemma(config, layers), norm_offset=1.0)
    return decoder.with_attention(query_scale=config.query_pre_attn_scalar**-0.5, softcap=config.attn_logit_softcapping)


def _read_gemma3(config: Any) -> Architecture:
    # transformers keeps the attention cap in Gemma 3's config, but does not apply it.
    return _read_gemma2(config).with_attention(qk_norm="each_head", softcap=None)


GEMMA2 = Family("Gemma2ForCausalLM", _read_gemma2, _KEYS)
GEMMA3_TEXT = Family("Gemma3ForCausalLM", _read_gemma3, _KEYS)

GEMMA3 = Wrapper(
    "Gemma3ForConditionalGeneration",
    LLAVA_LAYOUTS,
    frozenset({"vision_config", "mm_tokens_per_image"}),
    overrides={"final_logit_softcapping": None},  # only the text-only class applies it
)
