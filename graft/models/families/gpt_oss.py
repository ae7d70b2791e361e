"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a short window in every other layer."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture, Layer
from graft.models.families.family import (
    DOWN,
    EXPERT_KEYS,
    GATE,
    UP,
    Family,
    attention_biases,
    read_attentions,
    read_decoder,
    read_experts,
)
from graft.models.stored_layout import Stored

_KEYS = {"attention_bias", "layer_types", "sliding_window", "num_local_experts", "swiglu_alpha", "swiglu_limit"}
_STORED = (
    Stored("mlp.router.weight", ("mlp.gate.weight",)),
    Stored("mlp.router.bias", ("mlp.gate.bias",)),
    Stored("mlp.experts.gate_up_proj", (GATE, UP), interleaved=True, transposed=True),
    Stored("mlp.experts.gate_up_proj_bias", ("mlp.experts.gate_proj.bias", "mlp.experts.up_proj.bias"), True),
    Stored("mlp.experts.down_proj", (DOWN,), transposed=True),
    Stored("mlp.experts.down_proj_bias", ("mlp.experts.down_proj.bias",)),
)


def _read(config: Any) -> Architecture:
    swiglu = {"swiglu_alpha": config.swiglu_alpha, "swiglu_limit": config.swiglu_limit}
    experts = read_experts(config, "intermediate_size", "clamped_swiglu", bias=True, **swiglu)
    layers = [Layer(attention, experts=experts) for attention in read_attentions(config, config.layer_types)]
    decoder = read_decoder(config, layers).with_attention(biased_projections=attention_biases(config), sinks=True)
    return replace(decoder, router_aux_loss_coef=config.router_aux_loss_coef)


GPT_OSS = Family("GptOssForCausalLM", _read, EXPERT_KEYS | _KEYS, stored=(_STORED,))
