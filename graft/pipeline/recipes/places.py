"""Where each command's settings name models and text files. Everything else is free text, and is left alone."""

from collections.abc import Callable
from typing import Any

from graft.core.storage import Json

Change = Callable[[str], str]

_TEXT_KEYS = {
    "expand": ("corpus", "valid", "replay", "words"),
    "train": ("data", "valid"),
    "merge": ("check",),
    "eval": ("text",),
    "export": (),
}
_MODEL_KEYS = {"expand": ("model", "donor"), "train": ("model",), "eval": ("models",), "export": ("model",)}
_MERGE_MODEL_KEYS = ("model", "models", "base_model", "source", "tokenizer_source")  # at any depth
_NOT_MODELS = ("union", "base")  # what a tokenizer's source may also be
COMMANDS = tuple(_TEXT_KEYS)


def change_texts(command: str, settings: Json, change: Change) -> Json:
    return _change_under(_TEXT_KEYS[command], settings, change)


def change_models(command: str, settings: Json, change: Change) -> Json:
    if command != "merge":
        return _change_under(_MODEL_KEYS[command], settings, change)

    def in_merge(key: str, text: str) -> str:
        is_model = key in _MERGE_MODEL_KEYS and not (key.endswith("source") and text in _NOT_MODELS)
        return change(text) if is_model else text

    return _change_strings(settings, in_merge)


def named_models(command: str, settings: Json) -> list[str]:
    found: dict[str, str] = {}
    change_models(command, settings, lambda model: found.setdefault(model, model))
    return list(found)


def _change_under(keys: tuple[str, ...], settings: Json, change: Change) -> Json:
    return {
        key: _change_strings(value, lambda key, text: text if key == "text_field" else change(text))
        if key in keys
        else value
        for key, value in settings.items()
    }


def _change_strings(node: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """`change` gets each string, with the nearest key above it."""
    if isinstance(node, dict) and key == "model" and "path" in node:  # mergekit's long form of `path@revision`
        return change(key, "@".join(str(part) for part in (node["path"], node.get("revision")) if part))
    if isinstance(node, dict):
        return {name: _change_strings(value, change, str(name)) for name, value in node.items()}
    if isinstance(node, list):
        return [_change_strings(value, change, key) for value in node]
    return change(key, node) if isinstance(node, str) else node
