"""Gemma 2 and 3: scaled embeddings, norms on both sides of each block, and local layers between global ones.

From 4B up, Gemma 3 is published with a vision tower.
"""

from dataclasses import replace
from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.models.families.family import (
    ATTENTION_PROJECTIONS,
    LLAVA_LAYOUTS,
    RESTORE_CONFIG,
    Family,
    Wrapper,
    read_decoder,
)

_KEYS = frozenset(
    {"hidden_activation", "attention_bias", "layer_types", "sliding_window", "query_pre_attn_scalar"}
    | {"attn_logit_softcapping", "final_logit_softcapping"}
)


def _read_gemma2(config: Any) -> Architecture:
    if config.query_pre_attn_scalar <= 0:
        raise InputError(f"`query_pre_attn_scalar` cannot be {config.query_pre_attn_scalar}.", RESTORE_CONFIG)
    decoder = read_decoder(config, config.layer_types, config.hidden_activation)
    return replace(
        decoder,
        query_scale=config.query_pre_attn_scalar**-0.5,
        biased_projections=ATTENTION_PROJECTIONS if config.attention_bias else (),
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=decoder.hidden_size**0.5,
        attn_logit_softcapping=config.attn_logit_softcapping,
        final_logit_softcapping=config.final_logit_softcapping,
    )


def _read_gemma3(config: Any) -> Architecture:
    # transformers keeps the attention cap in Gemma 3's config, but does not apply it.
    return replace(_read_gemma2(config), qk_norm=True, attn_logit_softcapping=None)


GEMMA2 = Family("Gemma2ForCausalLM", _read_gemma2, _KEYS)
GEMMA3_TEXT = Family("Gemma3ForCausalLM", _read_gemma3, _KEYS)

GEMMA3 = Wrapper(
    "Gemma3ForConditionalGeneration",
    LLAVA_LAYOUTS,
    frozenset({"vision_config", "mm_tokens_per_image"}),
    overrides={"final_logit_softcapping": None},  # only the text-only class applies it
)
