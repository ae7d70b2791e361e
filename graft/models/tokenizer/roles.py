"""What a model's configs say of its tokens: which ones begin, end and pad a text, and where generation stops."""

from collections.abc import Callable
from typing import Any

from graft.core.storage import Json
from graft.models.folder import Model

ROLES = ("bos", "eos", "pad")
MAX_TOKEN_ID = 1 << 24


def tokenizer_settings(model: Model) -> Json:
    return model.json("special_tokens_map.json") | model.json("tokenizer_config.json")


def special_tokens(model: Model) -> dict[str, str | None]:
    """The roles that the tokenizer's configs name, as in {"eos_token": "</s>", "pad_token": None}."""
    settings = tokenizer_settings(model)
    roles = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in roles.items() if key.endswith("_token") and isinstance(text, str | None)}


def added_tokens(model: Model) -> dict[int, Json]:
    """By id, those that transformers finds outside tokenizer.json, with the keys of `tokenizers.AddedToken`."""
    named = special_tokens(model).values()
    plain = {
        int(index): {"content": text, "special": text in named, "normalized": text not in named}
        for text, index in model.json("added_tokens.json").items()
    }
    full = model.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    return plain | {int(i): {key: value for key, value in full[i].items() if key != "__type"} for i in full}


def media_tokens(model: Model) -> list[str]:
    """Tokens that stand in for an image or a sound.

    A text-only Gemma 3 shares its tokenizer with the models that see, and so names one that has no row.
    """
    named = special_tokens(model)
    return [text for medium in ("image", "audio", "video") if (text := named.get(f"{medium}_token"))]


def role_tokens(model: Model, token_at: Callable[[int], str | None]) -> dict[str, str]:
    """The text of bos, eos and pad, where the model has them. The tokenizer's configs outrank config.json."""
    named, config = special_tokens(model), model.json("config.json")
    by_id = {role: next(map(token_at, _valid(config.get(f"{role}_token_id"))), None) for role in ROLES}
    return {role: text for role in ROLES if (text := named.get(f"{role}_token", by_id[role]))}


def stop_ids(model: Model) -> list[int]:
    return _valid((model.json("config.json") | model.json("generation_config.json")).get("eos_token_id"))


def as_ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _valid(value: Any) -> list[int]:
    """Some configs write -1 for none."""
    return [index for index in as_ids(value) if isinstance(index, int) and 0 <= index < MAX_TOKEN_ID]


def holds_ids(key: str) -> bool:
    return key.endswith(("_token_id", "_token_index", "suppress_tokens", "bad_words_ids"))


def renumbered(settings: Any, new_id: Callable[[int], int | None], in_ids: bool = False) -> Any:
    """A config with every token id in it, at any depth, passed through `new_id`. Lists drop those that are gone."""
    if isinstance(settings, dict):
        return {key: renumbered(value, new_id, holds_ids(key)) for key, value in settings.items()}
    if in_ids and isinstance(settings, list):
        return [value for item in settings if (value := renumbered(item, new_id, in_ids)) not in (None, [])]
    return new_id(settings) if in_ids and isinstance(settings, int) and settings >= 0 else settings


def id_changes(settings: Json, new_id: Callable[[int], int | None]) -> Json:
    """Those keys of a config that `renumbered` changes."""
    return {key: value for key, value in renumbered(settings, new_id).items() if value != settings[key]}
