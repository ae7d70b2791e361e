"""EXAONE 4: norms on each block's output. If it has local layers, only they have RoPE. 4.5 adds a vision tower."""

from dataclasses import replace
from typing import Any

from graft.models.architecture import Architecture
from graft.models.families.family import NESTED_LAYOUT, SLIDING, Family, Wrapper, dense_layers, read_decoder

_KEYS = frozenset({"hidden_act", "layer_types", "sliding_window", "sliding_window_pattern"})


def _read(config: Any) -> Architecture:
    decoder = read_decoder(config, dense_layers(config, config.layer_types)).with_attention(qk_norm="each_head")
    has_rope = [config.sliding_window is None or layer_type == SLIDING for layer_type in config.layer_types]
    return replace(decoder.with_rope_only_in(has_rope), norm_placement="post")


EXAONE4 = Family("Exaone4ForCausalLM", _read, _KEYS, unused=lambda architecture, layout: ("mtp.",))
EXAONE4_5 = Wrapper("Exaone4_5_ForConditionalGeneration", (NESTED_LAYOUT,), frozenset({"vision_config"}))
