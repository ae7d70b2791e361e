"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from typing import Any

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.models.families.family import RESTORE_CONFIG, Family
from graft.models.families.llama import LLAMA, read_llama

_KEYS = {"no_rope_layers", "no_rope_layer_interval", "layer_types", "sliding_window", "use_sliding_window"}


def _read(config: Any) -> Architecture:
    decoder = read_llama(config, config.layer_types)
    has_rope = [bool(flag) for flag in config.no_rope_layers[: decoder.num_hidden_layers]]  # 1 marks a layer with RoPE
    if len(has_rope) != decoder.num_hidden_layers:
        raise InputError("`no_rope_layers` has fewer entries than there are layers.", RESTORE_CONFIG)
    return decoder.with_rope_only_in(has_rope)


SMOLLM3 = Family("SmolLM3ForCausalLM", _read, LLAMA.keys | _KEYS)
