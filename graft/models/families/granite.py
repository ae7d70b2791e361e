"""Granite: Llama, with constant multipliers on the embeddings, the attention scores, each block and the logits."""

from dataclasses import replace
from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.models.families.family import RESTORE_CONFIG, Family
from graft.models.families.llama import LLAMA, read_llama

_KEYS = {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"}


def _read(config: Any) -> Architecture:
    if not config.logits_scaling:
        raise InputError("`logits_scaling` cannot be 0.", RESTORE_CONFIG)
    return replace(
        read_llama(config).with_attention(query_scale=float(config.attention_multiplier)),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )


GRANITE = Family("GraniteForCausalLM", _read, LLAMA.keys | _KEYS)
