"""The token ids in config.json and generation_config.json: finding them, and following them when tokens move."""

import re
from collections.abc import Callable
from typing import Any

from graft.core.storage import Json
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.vocabulary import is_other_modality

NewId = Callable[[int], int | None]  # gives a token's new id, or None if the token is gone

_OTHER_ID_KEYS = re.compile(
    r"(_token_ids|suppress_tokens|(bad|force)_words_ids|(^|_)(\w*patch|start|end|newline|low_res|loc|mask)_id)$"
)
# A section for images or sound has ids of its own. Only these are the text tokenizer's.
_PLACEHOLDER_KEYS = ("image_token_id", "video_token_id", "audio_token_id")


def holds_ids(key: str) -> bool:
    """Whether a config's key holds a token id or a list of them."""
    return is_token_id_key(key) or bool(_OTHER_ID_KEYS.search(key))


def id_changes(settings: Json, new_id: NewId) -> Json:
    """The keys of a config that change when each id in it, at any depth, goes through `new_id`."""
    return {key: value for key, value in _renumbered(settings, new_id).items() if value != settings[key]}


def renumber_config(config: ModelConfig, new_id: NewId) -> ModelConfig:
    """The config with each id passed through `new_id`. An id that was left to its default is written if it changes."""
    config = config.with_values(id_changes(config.implied_token_ids | config.values, new_id))
    if config.is_wrapper:
        config = config.with_text_values(id_changes(config.text.implied_token_ids, new_id))
    return config


def with_token_ids(config: ModelConfig, ids: Json) -> ModelConfig:
    """Sets keys such as `eos_token_id`, both in a wrapper and in its text decoder."""
    return config.with_text_values(ids).with_values(ids)


def ids_in(settings: Json) -> list[int]:
    """Every token id in a config, at any depth."""
    found: list[int] = []
    _renumbered(settings, found.append)
    return found


def ids_by_key(settings: Json) -> dict[str, list[int]]:
    """The token ids of a config under each of its keys that holds any. A section's keys are named `section.key`."""
    found: dict[str, list[int]] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and not is_other_modality(key):
            found |= {f"{key}.{inner}": ids for inner, ids in ids_by_key(value).items()}
        elif ids := ids_in({key: value}):
            found[key] = ids
    return found


def config_ids(config: ModelConfig) -> list[int]:
    """Every token id that a model's config states or implies."""
    return [*ids_in(config.implied_token_ids | config.values), *ids_in(config.text.implied_token_ids)]


def _renumbered(value: Any, new_id: NewId, is_ids: bool = False) -> Any:
    """Lists drop the ids that are gone. A negative id means none, and stays."""
    if isinstance(value, dict):
        changed = {}
        for key, item in value.items():
            if isinstance(item, dict) and is_other_modality(key):
                placeholders = {name: item[name] for name in _PLACEHOLDER_KEYS if name in item}
                changed[key] = item | _renumbered(placeholders, new_id)
            else:
                changed[key] = _renumbered(item, new_id, holds_ids(key))
        return changed
    if is_ids and isinstance(value, list):
        items = (_renumbered(item, new_id, is_ids) for item in value)
        return [item for item in items if item not in (None, [])]
    if is_ids and isinstance(value, int) and value >= 0:
        return new_id(value)
    return value
