"""How a config describes a model's stacks of layers, and how to keep it right when layers are added, dropped or moved.

This works for any model type. transformers is imported only to derive per-layer settings that a config leaves implicit.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from graft.models.config import TEXT_SECTION, ModelConfig

# For vision towers and for model types that transformers does not know.
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth")
# Lists with one entry for each layer that do not have "layer" in their name.
_OTHER_PER_LAYER_KEYS = ("intermediate_size", "activation_sparsity_pattern")
# Which layers of a mixture of experts have a plain MLP: a list of their numbers, or a count from the first.
_DENSE_LAYERS, _NUM_DENSE_LAYERS = "mlp_only_layers", "first_k_dense_replace"
_OTHER_MODULES = re.compile(r"(model\.)?\w*(vision|visual|audio|projector|connector)\w*\.")


class Layer(NamedTuple):
    """One layer of the model, or of the section of a model, that `config` describes."""

    config: ModelConfig
    number: int


def is_outside_decoder(config: ModelConfig, tensor_name: str) -> bool:
    """Whether the tensor belongs to a multimodal wrapper's other modules, such as its vision tower or projector."""
    return config.is_wrapper and bool(_OTHER_MODULES.match(tensor_name))


def with_layers(config: ModelConfig, stack: str, layers: Sequence[Layer]) -> ModelConfig:
    """Returns the config of a model whose `stack`, such as `model.layers`, consists of these layers of other models.

    Each layer keeps its own settings, such as its attention type.
    """
    name = _section_name(stack)
    layers = [Layer(layer.config.section(name) or layer.config, layer.number) for layer in layers]
    if section := config.section(name):
        return config.with_values({name: _restacked(section, layers).values})
    return _restacked(config, layers)


def _section_name(stack: str) -> str:
    if "vision" in stack or "visual" in stack:
        return "vision_config"
    return "audio_config" if "audio" in stack else TEXT_SECTION


def _restacked(section: ModelConfig, layers: Sequence[Layer]) -> ModelConfig:
    changes: dict[str, Any] = {_depth_key(section): len(layers)}
    if section.get(_DENSE_LAYERS):
        changes[_DENSE_LAYERS] = [i for i, (source, n) in enumerate(layers) if n in (source.get(_DENSE_LAYERS) or ())]
    if section.get(_NUM_DENSE_LAYERS):
        changes[_NUM_DENSE_LAYERS] = sum(n < (source.get(_NUM_DENSE_LAYERS) or 0) for source, n in layers)
    if _has_same_layers(section, layers):
        return section.with_values(changes)

    sources = []  # each distinct config once, since deriving its lists is slow
    for layer in layers:
        if layer.config not in sources:
            sources.append(layer.config)
    lists_of_sources = [_per_layer_lists(source) for source in sources]
    lists_of_layers = [(lists_of_sources[sources.index(source)], n) for source, n in layers]
    lists = {
        key: [source_lists[key][n] for source_lists, n in lists_of_layers]
        for key in _per_layer_lists(section)
        if all(key in source_lists for source_lists in lists_of_sources)
    }
    stated = {key: values for key, values in lists.items() if key not in section.implied_layer_keys}
    section = section.with_values(changes | stated)
    # An implied list is spelled out, unless all layers are alike and transformers will derive just that.
    derived = _derived_lists(section)
    return section.with_values(
        {key: values for key, values in lists.items() if values != derived.get(key) or len(set(map(str, values))) > 1}
    )


def _has_same_layers(section: ModelConfig, layers: Sequence[Layer]) -> bool:
    """Whether the layers are the section's own, all of them and in their order."""
    return list(layers) == [Layer(section, n) for n in range(_depth(section))]


def _per_layer_lists(section: ModelConfig) -> dict[str, list[Any]]:
    """Returns the settings that have one value for each layer, stated or implied."""
    depth = _depth(section)
    stated = {
        key: value
        for key, value in section.values.items()
        if isinstance(value, list) and len(value) == depth and key != _DENSE_LAYERS
        if "layer" in key or key in _OTHER_PER_LAYER_KEYS
    }
    return stated | _derived_lists(section)


def _derived_lists(section: ModelConfig) -> dict[str, list[Any]]:
    """Returns the per-layer lists that transformers derives from other keys, as `layer_types` for Gemma 2."""
    if not section.implied_layer_keys:
        return {}
    from graft.models.transformers_api import resolve_config

    resolved = resolve_config(section)
    derived = {key: getattr(resolved, key, None) for key in section.implied_layer_keys}
    return {key: value for key, value in derived.items() if isinstance(value, list) and len(value) == _depth(section)}


def _depth_key(section: ModelConfig) -> str:
    standard = section.stored_key(_DEPTH_KEYS[0])
    return next((key for key in (standard, *_DEPTH_KEYS) if key in section.values), standard)


def _depth(section: ModelConfig) -> int:
    key = _depth_key(section)
    depth = section.get(key if key in section.values else _DEPTH_KEYS[0])
    return depth if isinstance(depth, int) else 0
