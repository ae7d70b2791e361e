"""Finds the settings by which two models would compute different things from the same weights."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from graft.core.errors import InputError
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.families import HARMLESS_KEYS, TRAINING_NOISE_KEYS, read_architecture
from graft.models.transformers_api import resolve_config

# The tensors themselves show any difference in these.
_SHOWN_BY_TENSORS = ("_bias", "vocab_size", "vocab_size_per_layer_input", "tie_word_embeddings")
_NO_EFFECT = {*HARMLESS_KEYS, *TRAINING_NOISE_KEYS, "torch_dtype", "_name_or_path", "transformers.js_config"}
_NO_EFFECT |= {"max_position_embeddings", "quantization_config", "auto_map", "_diffusers_version"}


def changed_settings(one: ModelConfig, other: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each setting of the text decoder that differs. It imports transformers only if needed."""
    changed = _differing(one.text.values, other.text.values)
    if changed:
        with suppress(InputError):  # transformers does not know the type
            changed = _differing(_resolved(one), _resolved(other))
    if changed and _have_one_architecture(one, other):  # as with a sliding window that is turned off
        return {}
    return changed


def _differing(one: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = (key for key in one | other if key not in _NO_EFFECT and not key.endswith(_SHOWN_BY_TENSORS))
    pairs = {key: (one.get(key), other.get(key)) for key in keys if not is_token_id_key(key)}
    return {key: (ours, theirs) for key, (ours, theirs) in pairs.items() if ours != theirs}


def _resolved(config: ModelConfig) -> dict[str, Any]:
    text = resolve_config(config).get_text_config()
    values = text.to_dict()
    return {"model_type": text.model_type} | {field.name: values.get(field.name) for field in fields(text)}


def _have_one_architecture(*configs: ModelConfig) -> bool:
    try:
        found = [read_architecture(config, to_run=False) for config in configs]
    except InputError:
        return False
    neutral: dict[str, Any] = {"vocab_size": 0, "max_position_embeddings": 0, "tie_word_embeddings": False}
    return len({replace(each, **neutral, router_aux_loss_coef=0) for each in found}) == 1
