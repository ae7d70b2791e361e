"""Qwen3.5, dense or with experts: gated delta nets, with a layer of gated attention after every few.

It is published with a vision tower, and with draft layers for multi-token prediction. For text, its M-RoPE is plain.
"""

from dataclasses import replace
from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture, DeltaNet, Experts, Layer, Mlp
from graft.models.families.family import (
    EXPERT_KEYS,
    FULL,
    FUSED_EXPERTS,
    NESTED_LAYOUT,
    RESTORE_CONFIG,
    SPLIT_EXPERTS,
    Family,
    Wrapper,
    attention_biases,
    count,
    read_activation,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
)
from graft.models.stored_layout import PLAIN_LAYOUTS

_LINEAR = "linear_attention"
_DELTA_NET_KEYS = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


def _read(config: Any, mlp: Mlp | None, experts: Experts | None) -> Architecture:
    if read_activation(config.hidden_act) != "silu":  # the convolution uses it too
        raise InputError(f"the activation `{config.hidden_act}` is not implemented for a delta net.", RESTORE_CONFIG)
    net = DeltaNet(*(count(config, key) for key in _DELTA_NET_KEYS))
    if net.num_value_heads % net.num_key_heads:
        raise InputError("`linear_num_key_heads` does not divide `linear_num_value_heads`.", RESTORE_CONFIG)
    if others := set(config.layer_types) - {FULL, _LINEAR}:
        raise InputError(f"`layer_types` holds `{min(others)}`, which is not implemented.", RESTORE_CONFIG)
    by_type = {FULL: Layer(read_attention(config, FULL), None, mlp, experts), _LINEAR: Layer(None, net, mlp, experts)}
    decoder = replace(read_decoder(config, [by_type[name] for name in config.layer_types]), norm_offset=1.0)
    return decoder.with_attention(biased_projections=attention_biases(config), qk_norm="each_head", output_gate=True)


def _read_moe(config: Any) -> Architecture:
    shared_size = count(config, "shared_expert_intermediate_size")
    experts = read_experts(config, "moe_intermediate_size", "silu", shared_size=shared_size)
    return replace(_read(config, None, experts), router_aux_loss_coef=config.router_aux_loss_coef)


QWEN3_5_TEXT = Family(
    "Qwen3_5ForCausalLM",
    lambda config: _read(config, read_mlp(config), None),
    frozenset({"hidden_act", "attention_bias", "layer_types", *_DELTA_NET_KEYS}),
    layouts=(*PLAIN_LAYOUTS, NESTED_LAYOUT),
    unused=lambda architecture, layout: ("mtp.", "model.visual."),
    partial_rope=True,
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_class="Qwen3_5MoeForCausalLM",
    read=_read_moe,
    keys=QWEN3_5_TEXT.keys | EXPERT_KEYS | {"num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"},
    stored=(FUSED_EXPERTS, SPLIT_EXPERTS),
)

QWEN3_5 = Wrapper("Qwen3_5ForConditionalGeneration", (NESTED_LAYOUT,), frozenset({"vision_config"}))
QWEN3_5_MOE = replace(QWEN3_5, model_class="Qwen3_5MoeForConditionalGeneration")
