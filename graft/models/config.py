"""config.json, as graft writes it."""

from upath import UPath

from graft.core.storage import Json, write_json
from graft.weights.dtypes import CONFIG_NAMES


def write_config(out: UPath, config: Json, dtype: str | None = None) -> None:
    """Call it last: it completes a folder."""
    write_json(out / "config.json", portable_config(config, dtype))


def portable_config(config: Json, dtype: str | None = None) -> Json:
    """Spelled so that transformers 4 and 5 read the same model."""
    config = {key: value for key, value in config.items() if key != "transformers_weights"}  # it names the old files
    if dtype in CONFIG_NAMES:
        config["dtype"] = config["torch_dtype"] = CONFIG_NAMES[dtype]
    match config.get("rope_parameters"):  # 4 ignores it
        case {"full_attention": {"rope_theta": _} as full, "sliding_attention": {"rope_theta": local}} if (
            config.get("model_type") == "gemma3_text"
        ):
            config |= _older_rope(full, config) | {"rope_local_base_freq": local}
        case dict(rope) if "rope_theta" in rope:
            config |= _older_rope(rope, config)
    if isinstance(inner := config.get("text_config"), dict):
        config["text_config"] = portable_config(inner)
    return config


def _older_rope(rope: Json, config: Json) -> Json:
    """A `rope_scaling` that someone has added, as Qwen's guide to long contexts says to, wins in both versions."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_plain = rope.get("rope_type", "default") == "default"
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": config.get("rope_scaling") or (None if is_plain else scaling),
    }
