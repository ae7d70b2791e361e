"""The forms in which configs say what each layer is like, and how each form follows layers that move.

The tables come from the configuration and modeling files of transformers. A setting that looks as if it were about
layers, and that no table holds, is refused.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from graft.core.storage import Json


@dataclass(frozen=True)
class LayerSettings:
    """One stack's settings. A nested key is joined to its parents with dots."""

    values: Json
    depth: int
    drafts: int = 0  # a list may go on past the layers, with an entry for each draft layer
    computed: frozenset[str] = frozenset()  # the keys that transformers computes, and never reads from a file


class Rule(NamedTuple):
    """Whole numbers that mark some layers, such as the dense ones. `marks` takes a layer, the depth and them."""

    keys: tuple[str, ...]
    marks: Callable[..., bool]


def _first(key: str) -> Rule:
    return Rule((key,), lambda layer, depth, count: layer < count)


def _periodic(period: str, offset: str) -> Rule:
    return Rule((period, offset), lambda layer, depth, every, first: every > 0 and layer % every == first)


def _is_ernie_moe(layer: int, depth: int, every: int, first: int, last: int) -> bool:
    return every > 0 and (layer + 1) % every == 0 and first <= layer <= (depth - 1 if last == -1 else last)


RULES = (
    *map(_first, ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "dense_mlp_idx", "num_hash_layers")),
    Rule(("num_kv_shared_layers",), lambda layer, depth, count: layer >= depth - count),
    Rule(("moe_layer_freq",), lambda layer, depth, every: every > 0 and layer % every == 0),
    Rule(("moe_layer_interval", "moe_layer_start_index", "moe_layer_end_index"), _is_ernie_moe),
    _periodic("attn_layer_period", "attn_layer_offset"),
    _periodic("expert_layer_period", "expert_layer_offset"),
)

# Lists of layer numbers, each with the number of the first layer.
NUMBER_LISTS = {
    **dict.fromkeys(("mlp_only_layers", "moe_layers", "moe_layers_enum", "full_attn_idxs", "attn_layer_indices"), 0),
    **dict.fromkeys(("cross_attention_layers", "local_layer_ids", "index_layers", "rope_scaling_layers"), 0),
    **dict.fromkeys(("fullatt_block_indexes", "global_attn_indexes"), 0),
    **dict.fromkeys(("linear_attn_config.full_attn_layers", "linear_attn_config.kda_layers"), 1),
}
OVERRIDES = "per_layer_config"  # maps a layer's number to settings of its own
KV_SOURCES = "kv_source_layers"  # for each layer, the layer whose keys and values it reads

# Settings that transformers reads only to derive a list, and ignores once that list is written out.
SHORTHANDS = {
    **dict.fromkeys(
        (
            *("sliding_window_pattern", "_sliding_window_pattern", "prefix_dense_sliding_window_pattern"),
            *("full_attention_interval", "global_attn_every_n_layers", "global_attention_every_n_layers"),
            *("max_window_layers", "layer_group_size", "layer_switch"),
        ),
        "layer_types",
    ),
    **dict.fromkeys(
        ("first_k_dense_replace", "num_dense_blocks", "dense_mlp_idx", "num_hash_layers"), "mlp_layer_types"
    ),
    **dict.fromkeys(("index_topk_freq", "index_skip_topk_offset"), "indexer_types"),
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
}

# What ties a layer's weights to its place, or to the depth: by model type, and by a setting that is switched on.
_SHARED_BLOCKS = "the attention blocks that its layers share (`layers_block_type`)"
FIXED_BY_TYPE = {
    "diffllama": "`lambda_init`, which each layer computes from its number",
    "minimax": "the decay of its linear attention, which depends on each layer's number and on `num_hidden_layers`",
    "minimax_text_01": "its attention's decay, which depends on each layer's number and `num_hidden_layers`",
    "beam": "the attention residuals, whose number grows with each layer's place in `num_hidden_layers`",
    "zamba": _SHARED_BLOCKS,
    "zamba2": _SHARED_BLOCKS,
}
FIXED_BY_KEY = {
    "hidden_size_per_layer_input": "which packs the inputs of all layers into one tensor",
    "scale_attn_by_inverse_layer_idx": "which scales each layer's attention by its number",
    "use_weighted_layer_sum": "which packs a weight for each layer into one tensor",
}

_ABOUT_LAYERS = re.compile(r"layer|blocks|interval|period|pattern|every|_freq$|first_k|depth|idxs?$|indices|indexes")
_NOT_ABOUT_LAYERS = re.compile(
    r"token|norm|drop|mtp|nextn|^architectures$|^(rope_(scaling|parameters)|id2label|label2id|task_specific_params)\."
    r"|^(time_step_limit|mamba_dt_limit|mlp_multipliers|ssm_multipliers|axial_pos_\w+|num_buckets|languages)$"
    r"|^(sequence_kernel|(image|patch|merge_kernel|window_kernel)_size|(sparse_attention_config\.)?\w*index_\w+_blocks)$"
    r"|^(vocab_size_per_layer_input|altup_active_idx|rescale_every|num_random_blocks|scale_depth)$"
    r"|^(encoder_layers|decoder_layers|num_encoder_layers|num_decoder_layers|attention_types)$"
    r"|^layer_scale_init_value$"
    r"|^sparse_attention_config\.\w+_blocks$"
)
_NAMES_A_LAYER = re.compile(r"\b(layers|h|blocks)\\?\.\d")


def per_layer_values(settings: LayerSettings, key: str) -> list[Any] | None:
    """Returns what the setting says of each layer, or None if it has no form that graft knows."""
    value: Any = settings.values.get(key)
    layers = range(settings.depth)
    if key in NUMBER_LISTS and isinstance(value, list | str | None):
        numbers = [int(each) for each in re.findall(r"\d+", value)] if isinstance(value, str) else value or ()
        return [layer + NUMBER_LISTS[key] in numbers for layer in layers]
    if key == OVERRIDES and isinstance(value, dict | None):
        overrides = {int(number): each for number, each in (value or {}).items()}
        return [overrides.get(layer) for layer in layers]
    is_pattern = isinstance(value, str) and key.endswith("pattern") and key not in SHORTHANDS
    if not (isinstance(value, list) or is_pattern) or _NOT_ABOUT_LAYERS.search(key):
        return None
    if key != KV_SOURCES and _ABOUT_LAYERS.search(key) and _looks_like_layer_numbers(value):
        return None
    return list(value[: settings.depth]) if len(value) - settings.depth in (0, settings.drafts) else None


def in_form_of(settings: LayerSettings, key: str, values: list[Any]) -> Any:
    """Spells a value for each layer in the form that the setting has."""
    old = settings.values[key]
    if key in NUMBER_LISTS:
        numbers = [layer + NUMBER_LISTS[key] for layer, is_marked in enumerate(values) if is_marked]
        return ",".join(map(str, numbers)) if isinstance(old, str) else numbers
    if key == OVERRIDES:
        return {str(layer): overrides for layer, overrides in enumerate(values) if overrides}
    values = [*values, *old[settings.depth :]]
    return "".join(values) if isinstance(old, str) else values


def rules_in(settings: LayerSettings) -> Iterator[Rule]:
    """Yields the rules whose numbers these settings give."""
    return (rule for rule in RULES if all(type(settings.values.get(key)) is int for key in rule.keys))


def marked_layers(settings: LayerSettings, rule: Rule) -> list[bool]:
    numbers = [settings.values.get(key) or 0 for key in rule.keys]
    return [rule.marks(layer, settings.depth, *numbers) for layer in range(settings.depth)]


def fit_rule(settings: LayerSettings, rule: Rule, marked: Sequence[bool]) -> Json | None:
    """Finds numbers with which the rule marks just these layers, or None. It keeps the present ones where it can."""
    choices = [[settings.values[key], *range(len(marked) + 1)] for key in rule.keys]
    for numbers in product(*choices):
        if all(rule.marks(layer, len(marked), *numbers) == wanted for layer, wanted in enumerate(marked)):
            return dict(zip(rule.keys, numbers, strict=True))
    return None


def may_be_about_layers(key: str, value: Any) -> bool:
    """Whether a setting of no known form may single out some layers."""
    if not value or _NOT_ABOUT_LAYERS.search(key):
        return False
    if _NAMES_A_LAYER.search(str(value)):
        return True
    if isinstance(value, str):
        return "pattern" in key
    is_every_layer = value == 1 and bool(re.search("interval|period|every|freq", key))
    return bool(_ABOUT_LAYERS.search(key)) and not isinstance(value, bool | float) and not is_every_layer


def providers(settings: LayerSettings) -> Iterator[tuple[str, list[int | None]]]:
    """Yields each setting that makes layers reuse an earlier layer's work, with the layer that each one reads."""
    values, layers = settings.values, range(settings.depth)
    if isinstance(values.get(KV_SOURCES), list):
        yield KV_SOURCES, values[KV_SOURCES]
    if shared := values.get("num_kv_shared_layers"):
        kinds, own = values.get("layer_types") or [None for _ in layers], range(settings.depth - shared)
        last_of_kind = {kinds[layer]: layer for layer in own}
        yield "num_kv_shared_layers", [layer if layer in own else last_of_kind.get(kinds[layer]) for layer in layers]
    if kinds := per_layer_values(settings, "indexer_types"):
        full = [layer for layer in layers if kinds[layer] != "shared"]
        yield "indexer_types", [max((each for each in full if each <= layer), default=None) for layer in layers]


def _looks_like_layer_numbers(value: Any) -> bool:
    return len(value) > 2 and list(value) in (list(range(len(value))), list(range(1, len(value) + 1)))
