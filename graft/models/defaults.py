"""Generates defaults.json from the installed transformers. Usage: python -m graft.models.defaults

With the table, a merge and `graft inspect` read any config as transformers would, and need not import it.
"""

import json
from typing import Any

from graft.core.storage import Json
from graft.models.config import DEFAULTS_FILE, TEXT_SECTION, is_token_id_key
from graft.models.transformers_api import import_transformers, quiet_transformers

KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings", "is_encoder_decoder"),
    *("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
)


def defaults_text() -> str:
    """Returns the table, with one line for each model type that has a vocabulary or wraps a text decoder."""
    transformers = import_transformers()
    lines = []
    for model_type in sorted(transformers.CONFIG_MAPPING.keys()):
        config_class = transformers.CONFIG_MAPPING[model_type]
        if hasattr(config_class, "vocab_size") or hasattr(config_class, TEXT_SECTION):
            with quiet_transformers():
                lines.append(f"{json.dumps(model_type)}: {json.dumps(_describe(config_class))}")
    return '{"model_types": {\n' + ",\n".join(lines) + "\n}}\n"


def _describe(config_class: Any) -> Json:
    aliases = {key: name for key, name in config_class.attribute_map.items() if key in KEYS}
    keys = [*KEYS, *sorted(filter(is_token_id_key, config_class.__dataclass_fields__))]
    values = {key: getattr(config_class, aliases.get(key, key), None) for key in keys}
    if not values["is_encoder_decoder"]:
        del values["is_encoder_decoder"]
    sections = config_class.sub_configs_defaults or {}
    entry = {
        "values": {key: value for key, value in values.items() if isinstance(value, int | list)},
        "aliases": aliases,
        "sections": {name: sections[name].model_type for name in sorted(sections)},
        "ties_with_decoder": TEXT_SECTION in sections and _ties_with_decoder(config_class),
        "per_layer": _derived_layer_lists(config_class, values["num_hidden_layers"]),
    }
    return {key: value for key, value in entry.items() if value or key == "values"}


def _ties_with_decoder(config_class: Any) -> bool:
    """Whether a wrapper is tied whenever its decoder's section says so, as LLaVA is."""
    try:
        return bool(
            config_class(tie_word_embeddings=False, text_config={"tie_word_embeddings": True}).tie_word_embeddings
        )
    except Exception:  # some types have no default config, or need another library
        return False


def _derived_layer_lists(config_class: Any, num_layers: object) -> list[str]:
    """Finds the keys for which a default config builds a list with one entry for each layer."""
    if not isinstance(num_layers, int) or config_class.sub_configs_defaults:
        return []
    values = vars(config_class())
    return sorted(key for key, value in values.items() if isinstance(value, list) and len(value) == num_layers > 1)


if __name__ == "__main__":
    DEFAULTS_FILE.write_text(defaults_text(), encoding="utf-8")
