"""Qwen2 and Qwen2.5, with biases on queries, keys and values, and Qwen3, with normed queries and keys."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture, Layer
from graft.models.families.family import (
    EXPERT_KEYS,
    FUSED_EXPERTS,
    SPLIT_EXPERTS,
    Family,
    all_sliding,
    attention_biases,
    count,
    dense_layers,
    read_activation,
    read_decoder,
    read_experts,
)

_KEYS = frozenset({"hidden_act", "layer_types", "sliding_window", "use_sliding_window", "max_window_layers"})
_MOE_KEYS = {"num_experts", "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"}


def _read_qwen2(config: Any) -> Architecture:
    decoder = read_decoder(config, dense_layers(config, config.layer_types))
    return decoder.with_attention(biased_projections=("q_proj", "k_proj", "v_proj"))


def _read_qwen3(config: Any, layers: list[Layer] | None = None) -> Architecture:
    decoder = read_decoder(config, layers or dense_layers(config, config.layer_types))
    return decoder.with_attention(biased_projections=attention_biases(config), qk_norm="each_head")


def _read_qwen3_moe(config: Any) -> Architecture:
    activation, step = read_activation(config.hidden_act), count(config, "decoder_sparse_step")
    experts = read_experts(config, "moe_intermediate_size", activation, normalize=config.norm_topk_prob)
    layers = [
        layer if index in config.mlp_only_layers or (index + 1) % step else Layer(layer.attention, experts=experts)
        for index, layer in enumerate(dense_layers(config, all_sliding(config)))
    ]
    return replace(_read_qwen3(config, layers), router_aux_loss_coef=config.router_aux_loss_coef)


QWEN2 = Family("Qwen2ForCausalLM", _read_qwen2, _KEYS)
QWEN3 = Family("Qwen3ForCausalLM", _read_qwen3, _KEYS | {"attention_bias"})
QWEN3_MOE = Family(
    "Qwen3MoeForCausalLM", _read_qwen3_moe, QWEN3.keys | EXPERT_KEYS | _MOE_KEYS, stored=(SPLIT_EXPERTS, FUSED_EXPERTS)
)
