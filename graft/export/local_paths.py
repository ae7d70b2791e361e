"""Removes local paths from the files of an export. They show user names, and the names of private projects.

A path that only records where a model came from is dropped. Any other is cut to its last part.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from graft.models.card import CARD
from graft.models.shards import PIPELINE_INDEX
from graft.models.writing.side_files import Files, content, json_file

# A whole setting that is a path. One part alone, as in "/think", is not.
_PATH = re.compile(r"(/[^/\n]+/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|(gs|gcs|s3|file)://)[^\n]*")
_PATH_IN_TEXT = re.compile(r"(?<![\w./:~<-])(/(?P<root>[\w.-]+)/|[A-Z]:(\\|/(?!/)))[^\s`'\"()<>\[\],;]+")
_USUAL_ROOT = re.compile(
    r"(home|Users|root|mnt|media|Volumes|tmp|var|opt|srv|data|scratch|work|workspace|content|kaggle|net|nfs|lustre)\d*"
)
_SYSTEM_ROOTS = ("bin", "dev", "etc", "lib", "lib64", "proc", "sbin", "sys", "usr")  # as in a card's shell commands
_ORIGIN_KEY = re.compile(r"_?name_or_path|(tokenizer|special_tokens_map|added_tokens|vocab|merges)_file")
_TEXT_KEY = re.compile(r"\w*_tokens?|added_tokens_decoder|chat_template|prompts|id2label")
_MERGED_MODEL = re.compile(r"^- (`+) ?(.+?) ?\1: `", re.M)  # in the card of a merge by graft 0.1.0
_HUB_MODEL = re.compile(r"^- `(.+?)`: `[\w.-]+/[\w.-]+@[0-9a-f]{40}`", re.M)
_LOCAL_BASE_MODEL = re.compile(rf"^(base_model:| *-) +['\"]?{_PATH.pattern}\n", re.M)


def cleaned_files(files: Files) -> Files:
    """Returns a cleaned copy of each config and card that holds a path."""
    cleaned: Files = {}
    for path, file in files.items():
        name = path.rpartition("/")[2]
        if name in (CARD, PIPELINE_INDEX) or name.endswith("config.json"):
            data = content(file)
            if (new := _clean_card(data) if name == CARD else _clean_json(data)) != data:
                cleaned[path] = new
    return cleaned


def cleaned_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Cleans the metadata of a safetensors header, in which some trainers record their folders."""
    return {key: _last_part(text) if _PATH.fullmatch(text) else _clean_text(text) for key, text in metadata.items()}


def _clean_json(data: bytes) -> bytes:
    try:
        settings = json.loads(data)
        cleaned = _clean_value(settings)
    except (ValueError, RecursionError):  # no loader reads it either
        return _clean_card(data)
    return data if cleaned == settings else json_file(cleaned)


def _clean_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if _TEXT_KEY.fullmatch(key) else _clean_value(item)
            for key, item in value.items()
            if not (_ORIGIN_KEY.fullmatch(key) and isinstance(item, str) and re.search(r"[/\\]", item))
        }
    if isinstance(value, list):
        return list(map(_clean_value, value))
    return _last_part(value) if isinstance(value, str) and _PATH.fullmatch(value) else value


def _clean_card(data: bytes) -> bytes:
    text = data.decode(errors="surrogateescape")
    if front_matter := re.match(r"---\r?\n.*?\n---", text, re.S):  # the Hub refuses a path as a `base_model`
        text = _LOCAL_BASE_MODEL.sub("", front_matter[0]) + text[front_matter.end() :]
    if "Made by graft" in text:
        text = _clean_merge_card(text)
    return _clean_text(text).encode(errors="surrogateescape")


def _clean_merge_card(text: str) -> str:
    """Shortens the names that the card lists as its inputs, wherever they stand. They may be relative paths."""
    names = {match[2] for match in _MERGED_MODEL.finditer(text)} - set(_HUB_MODEL.findall(text))
    parts = {part for name in names for part in name.split("+")}
    for part in sorted(parts, key=len, reverse=True):
        for spelling in (json.dumps(part, ensure_ascii=False)[1:-1], part.replace("'", "''"), part):
            pattern = r"\s+".join(map(re.escape, spelling.split()))  # YAML folds a long line at a space
            text = re.sub(pattern, _last_part(part).replace("\\", ""), text)
    return re.sub(r"\b((?:model|base_model|source|path): +)(\S+)$", _shorten_setting, text, flags=re.M)


def _shorten_setting(match: re.Match[str]) -> str:
    return match[1] + _last_part(match[2]) if _PATH.fullmatch(match[2]) else match[0]


def _clean_text(text: str) -> str:
    return _PATH_IN_TEXT.sub(lambda match: _last_part(match[0]) if _is_local_root(match["root"]) else match[0], text)


def _is_local_root(root: str | None) -> bool:
    """Whether users keep files under this root, as a rule or on this machine. "/v1/chat" is no local path."""
    if root is None or _USUAL_ROOT.fullmatch(root):
        return True
    return root not in _SYSTEM_ROOTS and os.path.isdir(f"/{root}")


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
