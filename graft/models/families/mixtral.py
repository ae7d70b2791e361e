"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture, Layer
from graft.models.families.family import (
    DOWN,
    EXPERT_KEYS,
    FUSED_EXPERTS,
    GATE,
    UP,
    Family,
    all_sliding,
    read_activation,
    read_attentions,
    read_decoder,
    read_experts,
)
from graft.models.stored_layout import renamed

_PUBLISHED = renamed(
    {
        "block_sparse_moe.gate.weight": "mlp.gate.weight",
        "block_sparse_moe.experts.*.w1.weight": GATE,
        "block_sparse_moe.experts.*.w3.weight": UP,
        "block_sparse_moe.experts.*.w2.weight": DOWN,
    }
)


def _read(config: Any) -> Architecture:
    experts = read_experts(config, "intermediate_size", read_activation(config.hidden_act))
    layers = [Layer(attention, experts=experts) for attention in read_attentions(config, all_sliding(config))]
    return replace(read_decoder(config, layers), router_aux_loss_coef=config.router_aux_loss_coef)


MIXTRAL = Family(
    "MixtralForCausalLM",
    _read,
    EXPERT_KEYS | {"hidden_act", "sliding_window", "num_local_experts"},
    stored=(_PUBLISHED, FUSED_EXPERTS),
)
