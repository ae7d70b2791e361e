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
from graft.models.families.family import COMMON_KEYS, RESTORE_CONFIG, SUPPORTED_ROPE, Family, Wrapper
from graft.models.families.gemma import GEMMA2, GEMMA3, GEMMA3_TEXT
from graft.models.families.llama import LLAMA
from graft.models.families.mistral import MISTRAL, MISTRAL3
from graft.models.families.qwen import QWEN2, QWEN3
from graft.models.transformers_api import resolve_config
from graft.models.tying import says_tied

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3_TEXT,
}
WRAPPERS: dict[str, Wrapper] = {"gemma3": GEMMA3, "mistral3": MISTRAL3}

# Keys of transformers' config classes that do not change a loaded model's logits.
HARMLESS_KEYS = frozenset(
    {"transformers_version", "architectures", "dtype", "initializer_range", "use_cache", "pretraining_tp"}
    | {"output_hidden_states", "return_dict", "chunk_size_feed_forward", "id2label", "label2id", "problem_type"}
)
# Keys that no class declares, but on which transformers' shared code acts in every model, with their neutral values.
UNDECLARED_KEYS = {"is_causal": True, "attention_chunk_size": None, "kv_sharing_modes": None, "per_layer_config": None}


def read_architecture(config: ModelConfig, to_run: bool = True) -> Architecture:
    """Returns the architecture of a model's text decoder, or refuses each setting that graft does not implement.

    Without `to_run`, it accepts settings that graft can describe to another program but not compute itself.
    """
    if not config:
        raise InputError(f"{config.source} is missing or empty.", "Name a model's folder, with its config.json.")
    with Problems() as problems, problems.checking(config.source):
        family, wrapper = _find_family(config)
    resolved = resolve_config(config)
    text = resolved.text_config if wrapper else resolved

    unsupported = list(_unsupported_settings(config.text, text, COMMON_KEYS | family.keys))
    if wrapper:
        unsupported += _unsupported_settings(config, resolved, wrapper.keys | {TEXT_SECTION, "tie_word_embeddings"})
    if to_run and (dropout := config.text.get("attention_dropout")):
        unsupported.append(("attention_dropout", dropout))
    if to_run and config.quantization:
        unsupported.append(("quantization_config", config.quantization))

    with Problems() as problems, problems.checking(config.source):
        for key, value in dict(unsupported).items():
            cause = f"{config.source}: `{key}: {value!s:.80}` is not implemented."
            problems.add(cause, f"Use a model without `{key}`, or remove it if the model does not need it.")
        if not text.is_heterogeneous:  # else its sizes differ by layer, which has just been refused
            architecture = family.read(text)
            if to_run and any(layer.rope.rope_type == "yarn" for layer in architecture.layers):
                raise InputError("`rope_type: yarn` is not implemented.", SUPPORTED_ROPE)
    if wrapper:
        return replace(architecture, tie_word_embeddings=says_tied(config), **wrapper.overrides)
    return architecture


def decoder_type(config: ModelConfig) -> str | None:
    """Returns the model type to look up in FAMILIES: the decoder's, inside a wrapper that graft knows."""
    return config.text.model_type if config.model_type in WRAPPERS else config.model_type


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
