"""Phi-3 and Phi-4: Mistral with fused projections. Some have longrope, or turn only the start of each head."""

from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import Family, all_sliding, dense_layers, read_decoder
from graft.models.stored_layout import Stored

_FUSED = (
    Stored("self_attn.qkv_proj.weight", tuple(f"self_attn.{name}_proj.weight" for name in "qkv")),
    Stored("mlp.gate_up_proj.weight", ("mlp.gate_proj.weight", "mlp.up_proj.weight")),
)


def _read(config: Any) -> Architecture:
    return read_decoder(config, dense_layers(config, all_sliding(config)))


PHI3 = Family(
    "Phi3ForCausalLM",
    _read,
    frozenset({"hidden_act", "sliding_window", "original_max_position_embeddings"}),
    stored=(_FUSED,),
    partial_rope=True,
)
