"""The model types that graft can run, and the reading of their configs into an `Architecture`.

transformers resolves the config. Every key that its model acts on must be one that the family accounts for, or hold its
default value, so a setting that graft has never heard of is refused and not ignored.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from graft.core.errors import InputError, Problems
from graft.models.architecture import Architecture
from graft.models.config import TEXT_SECTION, ModelConfig, is_token_id_key
from graft.models.families import (
    apertus,
    cohere2,
    exaone4,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from graft.models.families.family import COMMON_KEYS, RESTORE_CONFIG, Family, Wrapper
from graft.models.stored_layout import PLAIN_LAYOUTS, TensorLayout
from graft.models.transformers_api import resolve_config
from graft.models.tying import says_tied

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED_TEXT,
    "gpt_oss": gpt_oss.GPT_OSS,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "smollm3": smollm3.SMOLLM3,
    "apertus": apertus.APERTUS,
    "granite": granite.GRANITE,
    "phi3": phi3.PHI3,
    "cohere2": cohere2.COHERE2,
    "exaone4": exaone4.EXAONE4,
}
WRAPPERS: dict[str, Wrapper] = {
    "mistral3": mistral.MISTRAL3,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "aya_vision": cohere2.AYA_VISION,
    "cohere2_vision": cohere2.COHERE2_VISION,
    "exaone4_5": exaone4.EXAONE4_5,
}
_OLDER_TYPES = {"exaone4_5_text": "exaone4"}  # of a decoder in a wrapper, which transformers renames

# Keys of transformers' config classes that do not change a loaded model's logits.
HARMLESS_KEYS = frozenset(
    {"transformers_version", "architectures", "dtype", "initializer_range", "use_cache", "pretraining_tp"}
    | {"output_hidden_states", "return_dict", "chunk_size_feed_forward", "id2label", "label2id", "problem_type"}
)
# Noise that transformers adds only while it trains. graft has none, so it runs such a model but does not train it.
TRAINING_NOISE_KEYS = ("attention_dropout", "embd_pdrop", "resid_pdrop", "router_jitter_noise")
# Keys that no class declares, but on which transformers' shared code acts in every model, with their neutral values.
UNDECLARED_KEYS = {"is_causal": True, "attention_chunk_size": None, "kv_sharing_modes": None, "per_layer_config": None}


def read_architecture(config: ModelConfig, to_run: bool = True) -> Architecture:
    """Returns the architecture of a model's text decoder, or refuses each setting that graft does not implement.

    Without `to_run`, it accepts quantization settings, and leaves it to the caller to check the tensors' types.
    """
    if not config:
        raise InputError(f"{config.source} is missing or empty.", "Name a model's folder, with its config.json.")
    with Problems() as problems, problems.checking(config.source):
        family, wrapper = _find_family(config)
    resolved = resolve_config(config)
    text = resolved.text_config if wrapper else resolved

    unsupported = list(_unsupported_settings(config.text, text, COMMON_KEYS.union(family.keys, TRAINING_NOISE_KEYS)))
    if wrapper:
        unsupported += _unsupported_settings(config, resolved, wrapper.keys | {TEXT_SECTION, "tie_word_embeddings"})
    if to_run and config.quantization:
        unsupported.append(("quantization_config", config.quantization))

    with Problems() as problems, problems.checking(config.source):
        for key, value in dict(unsupported).items():
            cause = f"{config.source}: `{key}: {value!s:.80}` is not implemented."
            problems.add(cause, f"Use a model without `{key}`, or remove it if the model does not need it.")
        if "per_layer_config" not in dict(unsupported):  # else its sizes differ by layer, and cannot be read
            architecture = family.read(text)
            _check_partial_rope(family, architecture)
    if wrapper:
        return replace(architecture, tie_word_embeddings=says_tied(config), **wrapper.overrides)
    return architecture


def check_trainable(config: ModelConfig) -> None:
    """Refuses a model that transformers would train with dropout or router jitter."""
    declared = {field.name for field in fields(resolve_config(config.settled()).get_text_config())}
    with Problems() as problems:
        for key in TRAINING_NOISE_KEYS:
            if key in declared and (value := config.text.get(key)):
                cause = f"{config.source}: `{key}: {value!s:.80}` is not implemented for training."
                problems.add(cause, f"Set `{key}` to 0 in a copy of the model, to train without it.")


def decoder_type(config: ModelConfig) -> str | None:
    """Returns the model type to look up in FAMILIES: the decoder's, inside a wrapper that graft knows."""
    if config.model_type not in WRAPPERS:
        return config.model_type
    return _OLDER_TYPES.get(config.text.model_type or "", config.text.model_type)


def stored_layouts(config: ModelConfig) -> list[TensorLayout]:
    """Returns every layout that the files of a model of this type may have, the usual one first."""
    family, wrapper = FAMILIES.get(decoder_type(config) or ""), WRAPPERS.get(config.model_type or "")
    if not family:
        return list(wrapper.layouts if wrapper else PLAIN_LAYOUTS)
    return [replace(layout, stored=stored) for layout in (wrapper or family).layouts for stored in family.stored]


def _check_partial_rope(family: Family, architecture: Architecture) -> None:
    for attention in architecture.attentions:
        rope, head_dim = attention.rope, attention.head_dim
        if rope and rope.rotary_dim(head_dim) < head_dim and not family.partial_rope:
            cause = f"`partial_rotary_factor: {rope.partial_rotary_factor}` is not implemented for this model type."
            raise InputError(cause, "Remove it: transformers turns whole heads in such a model.")


def _find_family(config: ModelConfig) -> tuple[Family, Wrapper | None]:
    wrapper = WRAPPERS.get(config.model_type or "")
    if wrapper and not config.is_wrapper:
        raise InputError(f"`{TEXT_SECTION}` is missing.", RESTORE_CONFIG)
    model_type = decoder_type(config)
    if not model_type or model_type not in FAMILIES:
        supported = ", ".join([*FAMILIES, *WRAPPERS])
        raise InputError(f"the model type `{model_type}` is not supported.", f"Use one of: {supported}.")
    family = FAMILIES[model_type]
    model_class = (wrapper or family).model_class
    if config.architectures and model_class.lower() not in map(str.lower, config.architectures):
        raise InputError(f"the architecture {config.architectures} is not supported.", f"Use a {model_class}.")
    return family, wrapper


def _unsupported_settings(config: ModelConfig, resolved: Any, implemented: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Yields each key, with its value, that changes what transformers computes and that graft does not implement."""
    declared = {field.name: field.default for field in fields(resolved)}
    for key, neutral in (declared | UNDECLARED_KEYS).items():
        if key in implemented or key in HARMLESS_KEYS or is_token_id_key(key):
            continue
        value = config.values.get(key)
        if value is not None and value != neutral and (value or neutral):  # false, null and {} all mean "off"
            yield key, value
