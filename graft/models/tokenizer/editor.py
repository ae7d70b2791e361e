"""Edits a model's tokenizer files and generation_config.json, so that they all agree."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.tokenizer.class_defaults import class_defaults
from graft.models.tokenizer.files import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_FOLDER,
    GENERATION_CONFIG,
    MERGES_TXT,
    PROCESSOR_CHAT_TEMPLATE,
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCAB_JSON,
    TokenizerFiles,
    is_other_format,
    token_text,
)
from graft.models.tokenizer.portable import GENERIC_CLASS, MODEL_INPUT_NAMES, add_stated_framing, require_one_spelling
from graft.models.tokenizer.token_ids import NewId, id_changes

_OLDER_FORMATS = (SENTENCEPIECE_MODEL, VOCAB_JSON, MERGES_TXT, ADDED_TOKENS)  # they repeat parts of tokenizer.json


def added_token(text: str, special: bool) -> Json:
    """An entry for `added_tokens` in tokenizer.json, without its id."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": text, **flags, "special": special}


class TokenizerEditor:
    """A copy of a model's tokenizer files in memory. `files` has the result; a file with no change keeps its bytes."""

    def __init__(self, source: TokenizerFiles) -> None:
        require_one_spelling(source)
        self.source = source
        self.files = {name: source.read(name) for name in source.names}
        if source.has(GENERATION_CONFIG):
            self.files[GENERATION_CONFIG] = source.read(GENERATION_CONFIG)

    @cached_property
    def definition(self) -> Json:
        """The content of tokenizer.json, which `set_vocabulary` writes."""
        from graft.models.tokenizer.reader import read_definition  # most merges never need the tokenizers library

        definition = read_definition(self.source)
        # The generic class, which the output gets, ignores `add_bos_token` and `add_eos_token`.
        add_stated_framing(definition, self.source.tokenizer_config | self.source.special_tokens)
        return definition

    def json(self, name: str) -> Json:
        """The present content of a JSON file, or {} if there is none."""
        return json.loads(self.files.get(name, b"{}"))

    def update(self, name: str, changes: Json) -> None:
        """Sets keys of a JSON file, and creates the file if needed."""
        self.write(name, self.json(name) | changes)

    def write(self, name: str, content: Json, indent: int | None = 2) -> None:
        """Replaces the content of a JSON file."""
        old = self.json(name)
        if content != old or json.dumps(content) != json.dumps(old):  # the order of keys counts too
            self.files[name] = f"{json.dumps(content, ensure_ascii=False, indent=indent)}\n".encode()

    def set_vocabulary(
        self,
        vocab: dict[str, int],
        merges: Sequence[Sequence[str]],
        added_tokens: list[Json],
        sentencepiece_model: bytes | None = None,
        end: str = "\n",
    ) -> None:
        """Writes a new vocabulary into every file that holds one, and leaves out the files that cannot hold it.

        The rest of tokenizer.json stays as it is, so that whatever could read it still can. `end` ends that file.
        """
        model = self.definition["model"]
        if isinstance(model["vocab"], dict):  # Unigram's list of scored pieces only gains added tokens
            model["vocab"] = vocab
        if "merges" in model:
            model["merges"] = _in_same_form(merges, model["merges"])
        self.definition["added_tokens"] = added_tokens
        self.files[TOKENIZER_JSON] = (json.dumps(self.definition, ensure_ascii=False) + end).encode()

        ids = vocab | {token["content"]: token["id"] for token in added_tokens}
        self._update_older_formats(ids, merges, sentencepiece_model)
        if "added_tokens_decoder" in self.json(TOKENIZER_CONFIG):
            by_id = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in added_tokens}
            self.update(TOKENIZER_CONFIG, {"added_tokens_decoder": by_id})
        self._use_generic_class(ids)

    def remove_older_formats(self) -> None:
        """Leaves tokenizer.json as the only file with the whole vocabulary. Call it before `set_vocabulary`."""
        for name in _OLDER_FORMATS:
            self.files.pop(name, None)
        self.update(TOKENIZER_CONFIG, {"added_tokens_decoder": {}})  # `set_vocabulary` fills it

    def renumber(self, new_id: NewId) -> None:
        """Moves the ids in generation_config.json and those that frame a text. Call it before `set_vocabulary`."""
        self.update(GENERATION_CONFIG, id_changes(self.json(GENERATION_CONFIG), new_id))
        for key in ("post_processor", "padding"):
            self.definition[key] = _renumbered_framing(self.definition.get(key), new_id)

    def take_generation_config(self, other: TokenizerFiles, new_id: NewId) -> None:
        """Uses another model's generation_config.json, or its lack of one, with each id passed through `new_id`."""
        self.files.pop(GENERATION_CONFIG, None)
        if other.has(GENERATION_CONFIG):
            self.files[GENERATION_CONFIG] = other.read(GENERATION_CONFIG)
            self.update(GENERATION_CONFIG, id_changes(other.generation_config, new_id))

    def set_special_tokens(self, tokens: Mapping[str, str]) -> None:
        """Names the tokens for roles, as in {"eos_token": "<|im_end|>"}."""
        for name in self._files_that_name_tokens():
            self.update(name, dict(tokens))

    def set_model_specific_tokens(self, tokens: Mapping[str, str]) -> None:
        """Names tokens such as `image_token`. transformers 5 reads their keys, and 4 reads `extra_special_tokens`."""
        settings = self.json(TOKENIZER_CONFIG)
        extra = settings.get("extra_special_tokens") or {}
        if isinstance(extra, list):  # both versions also read the list under this key
            settings["additional_special_tokens"] = [*(settings.get("additional_special_tokens") or ()), *extra]
            extra = {}
        self.write(TOKENIZER_CONFIG, settings | dict(tokens) | {"extra_special_tokens": extra | dict(tokens)})

    def take_settings(self, other: TokenizerFiles, keys: Collection[str]) -> None:
        """Uses another model's values, or its lack of them, for these keys of tokenizer_config.json."""
        settings = {key: value for key, value in self.json(TOKENIZER_CONFIG).items() if key not in keys}
        theirs = {key: value for key, value in other.tokenizer_config.items() if key in keys}
        self.write(TOKENIZER_CONFIG, settings | theirs)

    def state_special_tokens(self, found: Mapping[str, str | None], vocab_size: int) -> None:
        """Names in tokenizer_config.json the special tokens that only other files, or only `found`, name."""
        implied = {**found, "model_input_names": MODEL_INPUT_NAMES}
        settings = implied | self.source.special_tokens | self.source.tokenizer_config
        if "vocab_size" in settings:
            settings["vocab_size"] = vocab_size
        self.write(TOKENIZER_CONFIG, settings)

    def add_special_tokens(self, ids: Mapping[str, int]) -> None:
        """Lists new special tokens that have no role."""
        if not ids:
            return
        for name in self._files_that_name_tokens():
            settings = self.json(name)
            is_version_5 = isinstance(settings.get("extra_special_tokens"), list)
            key = "extra_special_tokens" if is_version_5 else "additional_special_tokens"
            self.update(name, {key: [*(settings.get(key) or ()), *ids]})
        if ADDED_TOKENS in self.files:
            self.update(ADDED_TOKENS, dict(ids))

    def forget_missing_tokens(self, vocabulary: Collection[str]) -> None:
        """Stops naming special tokens that are not in `vocabulary`, which transformers would add back."""
        for name in self._files_that_name_tokens():
            named = {key: value for key, value in self.json(name).items() if _names_tokens(key, value)}
            self.update(name, {key: _only_known(value, vocabulary) for key, value in named.items()})

    def set_chat_templates(self, templates: Mapping[str, str]) -> None:
        """Replaces all chat templates. They go in tokenizer_config.json and in Jinja files, which processors read."""
        old = [CHAT_TEMPLATE, PROCESSOR_CHAT_TEMPLATE, *(n for n in self.files if n.startswith(CHAT_TEMPLATE_FOLDER))]
        for name in old:
            self.files.pop(name, None)
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        is_single = list(templates) == ["default"]
        self.update(TOKENIZER_CONFIG, {"chat_template": templates["default"] if is_single else listed})
        # Any Jinja file hides the config's list, so there are files for all templates or for none.
        if all(re.fullmatch(r"[\w-]+", name) for name in templates):
            for name, text in templates.items():
                self.files[CHAT_TEMPLATE if name == "default" else f"{CHAT_TEMPLATE_FOLDER}/{name}.jinja"] = (
                    text.encode()
                )

    def _files_that_name_tokens(self) -> list[str]:
        return [TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP] if SPECIAL_TOKENS_MAP in self.files else [TOKENIZER_CONFIG]

    def _update_older_formats(
        self, ids: dict[str, int], merges: Sequence[Sequence[str]], sentencepiece_model: bytes | None
    ) -> None:
        if VOCAB_JSON in self.files:
            self.write(VOCAB_JSON, ids, indent=None)
        if MERGES_TXT in self.files:
            self.files[MERGES_TXT] = "\n".join(["#version: 0.2", *map(" ".join, merges), ""]).encode()
        self.write(ADDED_TOKENS, {text: ids[text] for text in self.json(ADDED_TOKENS) if text in ids})
        stale = list(filter(is_other_format, self.files))
        if sentencepiece_model:
            self.files[SENTENCEPIECE_MODEL] = sentencepiece_model
        elif SENTENCEPIECE_MODEL in self.files:
            stale.append(SENTENCEPIECE_MODEL)
        for name in stale:
            del self.files[name]
            warn(f"The {name} of {self.source.model.name} is left out: graft cannot write the new tokens into it.")

    def _use_generic_class(self, ids: dict[str, int]) -> None:
        """Switches to the generic tokenizer class, and writes out the settings that the old class implied.

        A model's own class would rebuild parts of tokenizer.json, and add back tokens that were removed.
        """
        settings = self.json(TOKENIZER_CONFIG) | {"tokenizer_class": GENERIC_CLASS}
        settings.pop("auto_map", None)
        implied = {"model_input_names": MODEL_INPUT_NAMES} | class_defaults(self.source)
        for key, value in implied.items():
            if settings.get(key) is not None or key in self.source.special_tokens:
                continue
            if not key.endswith("_token") or value in ids:
                settings[key] = value
        self.write(TOKENIZER_CONFIG, settings)


def _in_same_form(merges: Sequence[Sequence[str]], old: list[Any]) -> list[Any]:
    """The merges as strings, which older loaders need, unless the source has pairs or a token contains a space."""
    has_pairs = bool(old) and not isinstance(old[0], str)
    if has_pairs or any(" " in left or " " in right for left, right in merges):
        return list(merges)
    return list(map(" ".join, merges))


def _renumbered_framing(node: Any, new_id: NewId, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _renumbered_framing(value, new_id, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_renumbered_framing(item, new_id, key) for item in node]
    if key in ("ids", "cls", "sep", "pad_id") and isinstance(node, int) and (moved := new_id(node)) is not None:
        return moved
    return node


def _names_tokens(key: str, value: Any) -> bool:
    if key.endswith("_special_tokens"):
        return isinstance(value, list | dict)
    return key.endswith("_token") and isinstance(value, str | dict)


def _only_known(value: Any, vocabulary: Collection[str]) -> Any:
    """A token, a list of tokens or a mapping of roles to tokens, without those that `vocabulary` lacks."""
    if isinstance(value, list):
        return [token for token in value if token_text(token) in vocabulary]
    if isinstance(value, dict) and "content" not in value:
        return {role: token for role, token in value.items() if _only_known(token, vocabulary)}
    return value if token_text(value) in vocabulary else None
