"""Writes a changed vocabulary into every file of a model that names tokens or their ids."""

import json
from dataclasses import dataclass
from typing import Any

from graft.core.progress import warn
from graft.core.storage import Json, is_file
from graft.models.folder import TOKENIZER_FILES, Model
from graft.models.small_files import read_small_file
from graft.models.tokenizer.new_rows import FILE
from graft.models.tokenizer.roles import id_changes, renumbered, special_tokens
from graft.models.tokenizer.sentencepiece_file import rewritten_proto
from graft.tokenizer.base import Base, NewToken

GENERATION = "generation_config.json"
_PAD_LEFT = ("Llama", "CodeLlama", "Gemma", "Cohere")  # these classes of tokenizer do, unless told otherwise
_SPECIAL = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


@dataclass(frozen=True)
class Rewritten:
    files: dict[str, bytes]  # all the tokenizer's files, and the generation config
    config_changes: Json  # the keys of config.json whose token ids moved


def tokenizer_files(model: Model, base: Base, tokens: list[NewToken], kept: list[int] | None = None) -> Rewritten:
    """`tokens` follow the old ones, which keep their ids unless `kept` leaves some out. A file stays if it can."""
    surgery = _Surgery(model, base, tokens, kept)
    files = {name: read_small_file(f) for name in (*TOKENIZER_FILES, GENERATION) if is_file(f := model.file(name))}
    files.pop(FILE, None)
    for name, value in surgery.json_files().items():
        if name.startswith("tokenizer") or (name in files and value != model.json(name)):
            indent = None if name in ("tokenizer.json", "vocab.json") else 2
            files[name] = f"{json.dumps(value, ensure_ascii=False, indent=indent)}\n".encode()
    if "merges.txt" in files:
        files["merges.txt"] = "\n".join(["#version: 0.2", *map(" ".join, surgery.merges), ""]).encode()
    if base.proto:
        pieces = {token.spelling: token.special for token in tokens}
        files["tokenizer.model"] = rewritten_proto(base.proto, base.codec.backend, surgery.moved, pieces)
    elif files.pop("tokenizer.model", None):
        warn(f"The tokenizer.model of {model.name} is left out: it cannot hold new byte-level tokens.")
    return Rewritten(files, {} if kept is None else id_changes(model.raw_config, surgery.moved.get))


class _Surgery:
    def __init__(self, model: Model, base: Base, tokens: list[NewToken], kept: list[int] | None) -> None:
        self.model, self.base, self.prunes = model, base, kept is not None
        self.moved = {old: new for new, old in enumerate(kept or range(base.first_new_id))}
        # Added tokens go into the vocabulary too, or `tokenizers` would number them again after the new ones.
        old = sorted((self.moved[index], token) for token, index in base.vocabulary.items() if index in self.moved)
        self.vocabulary = {token: index for index, token in old}
        self.vocabulary |= {token.spelling: index for index, token in enumerate(tokens, start=len(self.moved))}
        self.merges = [pair for pair in base.merges if "".join(pair) in self.vocabulary]
        self.merges += [token.parts for token in tokens if token.parts]
        self.special = [token.spelling for token in tokens if token.special]
        added = base.added | {text: {"content": text, **_SPECIAL} for text in self.special}
        self.added = {text: entry | {"id": self.vocabulary[text]} for text, entry in added.items()}

    def json_files(self) -> dict[str, Json]:
        generation = self.model.json(GENERATION)
        beside = [*self.model.json("added_tokens.json"), *self.special]
        return {
            "tokenizer.json": self._definition(),
            "tokenizer_config.json": self._settings(),
            "special_tokens_map.json": self._with_special(self.model.json("special_tokens_map.json")),
            "added_tokens.json": {text: self.vocabulary[text] for text in beside if text in self.vocabulary},
            "vocab.json": self.vocabulary,
            GENERATION: renumbered(generation, self.moved.get) if self.prunes else generation,
        }

    def _definition(self) -> Json:
        """The source's own JSON with the least change, so that whatever could read it still can."""
        source = self.model.json("tokenizer.json") or json.loads(self.base.codec.backend.to_str())
        as_strings = any(isinstance(merge, str) for merge in source["model"]["merges"][:1])
        grown = {"vocab": self.vocabulary, "merges": list(map(" ".join, self.merges)) if as_strings else self.merges}
        framing = {key: self._framing(source.get(key)) for key in ("post_processor", "padding")}
        return source | framing | {"added_tokens": list(self.added.values()), "model": source["model"] | grown}

    def _framing(self, node: Any, key: str = "") -> Any:
        """The ids that tokenizer.json puts around a text."""
        if isinstance(node, dict):
            return {name: self._framing(value, name) for name, value in node.items()}
        if isinstance(node, list):
            return [self._framing(item, key) for item in node]
        return self.moved.get(node, node) if key in ("ids", "cls", "sep", "pad_id") else node

    def _settings(self) -> Json:
        """Names the class that takes tokenizer.json as it is, and spells out what the old class left unsaid."""
        tokenizer, codec = self.base.codec.backend, self.base.codec
        implied = {
            "bos_token": None if codec.bos is None else tokenizer.id_to_token(codec.bos),
            "eos_token": tokenizer.id_to_token(codec.eos),
            "unk_token": tokenizer.model.unk_token,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        settings = implied | special_tokens(self.model) | self.model.json("tokenizer_config.json")
        settings.pop("auto_map", None)
        if str(settings.get("tokenizer_class")).startswith(_PAD_LEFT):
            settings.setdefault("padding_side", "left")
        if "vocab_size" in settings:
            settings["vocab_size"] = len(self.vocabulary)
        if "added_tokens_decoder" in settings:
            entries = (dict(entry) for entry in self.added.values())
            settings["added_tokens_decoder"] = {str(entry.pop("id")): entry for entry in entries}
        return self._with_special(settings) | {"tokenizer_class": "PreTrainedTokenizerFast"}

    def _with_special(self, settings: Json) -> Json:
        if not self.special:
            return settings
        newer = isinstance(settings.get("extra_special_tokens"), list)  # as transformers 5 names the list
        key = "extra_special_tokens" if newer else "additional_special_tokens"
        return settings | {key: [*(settings.get(key) or ()), *self.special]}
