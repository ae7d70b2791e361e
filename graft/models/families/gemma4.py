"""Gemma 4. Its global layers have larger heads, and its last layers may reuse the keys and values of earlier ones.

The small models have per-layer embeddings, and one has experts beside each MLP. The `unified` type has neither.
"""

from dataclasses import replace
from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture, Experts, Layer, PerLayerEmbeddings
from graft.models.families.family import (
    DOWN,
    FULL,
    GATE,
    NESTED_LAYOUT,
    RESTORE_CONFIG,
    UP,
    Family,
    Wrapper,
    count,
    read_activation,
    read_attention,
    read_experts,
    read_mlp,
)
from graft.models.families.gemma import GEMMA_KEYS, read_gemma
from graft.models.stored_layout import PLAIN_LAYOUTS, Stored, TensorLayout

_KEYS = GEMMA_KEYS | {"per_layer_config", "use_bidirectional_attention"}
_KEYS |= {"attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"}
_EXPERT_KEYS = {"enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"}
_EXPERTS = (
    Stored("router.proj.weight", ("mlp.gate.weight",)),
    Stored("experts.gate_up_proj", (GATE, UP)),
    Stored("experts.down_proj", (DOWN,)),
)


def _read_unified(config: Any, experts: Experts | None = None) -> Architecture:
    if config.use_bidirectional_attention == "all":  # "vision" concerns only the tokens of an image
        raise InputError("`use_bidirectional_attention: all` is not implemented.", "Use a causal language model.")
    if others := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise InputError(f"`per_layer_config` sets `{min(others)}`, which is not implemented.", RESTORE_CONFIG)
    num_own = len(config.layer_types) - config.num_kv_shared_layers
    if config.num_kv_shared_layers < 0 or set(config.layer_types[: max(0, num_own)]) != set(config.layer_types):
        cause = f"`num_kv_shared_layers: {config.num_kv_shared_layers}` leaves some layers with no keys to reuse."
        raise InputError(cause, RESTORE_CONFIG)

    mlp, layers = read_mlp(config, config.hidden_activation), []
    wide_mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size) if config.use_double_wide_mlp else mlp
    for index, (layer_type, layer_config) in enumerate(zip(config.layer_types, config.per_layer_config, strict=False)):
        attention = replace(
            read_attention(layer_config, layer_type),
            values_from_keys=config.attention_k_eq_v and layer_type == FULL,
            shared_kv=layer_type if layer_type in config.layer_types[num_own:] else None,
            reuses_kv=index >= num_own,
        )
        layers.append(Layer(attention, mlp=wide_mlp if attention.reuses_kv else mlp, experts=experts))
    decoder = read_gemma(config, layers).with_attention(query_scale=1.0, qk_norm="each_head", value_norm=True)
    shared = {(each.shared_kv, each.num_kv_heads, each.head_dim) for each in decoder.attentions if each.shared_kv}
    if len(shared) > len(set(config.layer_types[num_own:])):
        raise InputError("`per_layer_config` gives layers that share their keys different sizes.", RESTORE_CONFIG)
    return replace(decoder, layer_scalars=True)


def _read(config: Any) -> Architecture:
    experts = None
    if config.enable_moe_block:
        activation = read_activation(config.hidden_activation)
        experts = read_experts(config, "moe_intermediate_size", activation, "top_k_experts")
    decoder = _read_unified(config, experts)
    if not config.hidden_size_per_layer_input:
        return decoder
    table = PerLayerEmbeddings(
        count(config, "vocab_size_per_layer_input"), count(config, "hidden_size_per_layer_input")
    )
    if table.vocab_size < decoder.vocab_size:
        raise InputError("`vocab_size_per_layer_input` is less than `vocab_size`.", RESTORE_CONFIG)
    return replace(decoder, per_layer_embeddings=table)


def _unused(architecture: Architecture, layout: TensorLayout) -> tuple[str, ...]:
    """The published files hold key and value weights even for the layers that reuse those of others."""
    reusing = [index for index, each in enumerate(architecture.attentions) if each.reuses_kv]
    modules = ("k_proj", "v_proj", "k_norm", "v_norm")
    return tuple(layout.tensor_name(f"self_attn.{module}.", index) for index in reusing for module in modules)


GEMMA4_UNIFIED_TEXT = Family(
    "Gemma4UnifiedForCausalLM", _read_unified, _KEYS, layouts=(*PLAIN_LAYOUTS, NESTED_LAYOUT), unused=_unused
)
GEMMA4_TEXT = replace(
    GEMMA4_UNIFIED_TEXT,
    model_class="Gemma4ForCausalLM",
    read=_read,
    keys=_KEYS | _EXPERT_KEYS | {"vocab_size_per_layer_input", "hidden_size_per_layer_input"},
    stored=(_EXPERTS,),
)

GEMMA4 = Wrapper("Gemma4ForConditionalGeneration", (NESTED_LAYOUT,), frozenset({"vision_config", "audio_config"}))
GEMMA4_UNIFIED = replace(GEMMA4, model_class="Gemma4UnifiedForConditionalGeneration")
