"""Checks and restores the bos, eos and pad tokens, which up to four files each name."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from graft.core.storage import Json
from graft.models.checks import Finding
from graft.models.config import CONFIG_FILE, TEXT_SECTION
from graft.models.consistency import embedding_count
from graft.models.folder import Model
from graft.models.tokenizer.compare import TokenizerGroup, group_tokenizers
from graft.models.tokenizer.files import (
    GENERATION_CONFIG,
    ROLES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TokenizerFiles,
    Tokens,
    as_ids,
    token_text,
)
from graft.models.writing.plan import own_config
from graft.models.writing.side_files import Files, content, json_file

# Generation goes by the first of these that names a token, so the others are compared with that one.
BY_ID = (GENERATION_CONFIG, CONFIG_FILE)
BY_TEXT = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP)

_FIX = "Make the files agree, or run `graft heal` with the model that this one came from as --reference."


@dataclass(frozen=True)
class SettingEdit:
    """A change to one key of one file. The fields are keys of `graft heal --json`."""

    file: str
    key: str  # as text_config.eos_token_id, if it is in a wrapper's text decoder
    old: Any
    new: Any

    def apply(self, files: Files) -> None:
        settings = json.loads(content(files[self.file]))
        section, _, key = self.key.rpartition(".")
        (settings[section] if section else settings)[key] = self.new
        files[self.file] = json_file(settings)


class SpecialTokens:
    """What each of a model's files says about its special tokens."""

    def __init__(self, model: Model) -> None:
        self.model, self.embedding_count = model, embedding_count(model.stored.tensors, own_config(model))
        self.tokenizer: TokenizerGroup | None = None
        self.settings: dict[str, Json] = {}
        if model.owns_folder:
            files = TokenizerFiles(model)
            self.tokenizer = next(iter(group_tokenizers([model])), None)
            self.settings = {
                GENERATION_CONFIG: files.generation_config,
                CONFIG_FILE: model.config_as_stored.stated_values,
                TOKENIZER_CONFIG: files.tokenizer_config,
                SPECIAL_TOKENS_MAP: files.special_tokens_map,
            }

    @property
    def tokens(self) -> Tokens:
        return self.tokenizer.tokens if self.tokenizer else []

    def findings(self, roles: Iterable[str] = ROLES) -> Iterator[Finding]:
        """Yields the files' disagreements. An id that has no embedding is found by `graft.models.consistency`."""
        yield from filter(None, (self._disagreement(role) for role in roles if not self._lacks_embedding(role)))

    def is_wrong(self, role: str) -> bool:
        return self._lacks_embedding(role) or bool(self._disagreement(role))

    def _lacks_embedding(self, role: str) -> bool:
        named = self.ids_by_file(role).values()
        return any(index is not None and not self._has_embedding(index) for ids in named for index in ids)

    def _disagreement(self, role: str) -> Finding | None:
        named = self.ids_by_file(role)
        for file, ids in named.items():
            if ids == [None]:
                cause = f"{file} names {self._text(file, role)!r} as {role}, which the vocabulary lacks."
                return Finding(self.model.name, "special-tokens", cause, _FIX)
        leading = set(next(iter(named.values()), ()))
        if all(leading & set(ids) for ids in named.values()):
            return None
        said = "; ".join(f"{' or '.join(map(self._shown, ids))} in {file}" for file, ids in named.items())
        return Finding(self.model.name, "special-tokens", f"The files disagree on the {role} token: {said}.", _FIX)

    def ids_by_file(self, role: str) -> dict[str, list[int | None]]:
        """Returns the ids that each file gives the role, if any. A token that the vocabulary lacks is None."""
        named: dict[str, list[int | None]] = {}
        for file, settings in self.settings.items():
            if file in BY_ID:
                named[file] = [i for i in as_ids(settings.get(f"{role}_token_id")) if type(i) is int and i >= 0]
            elif self.tokenizer and (text := self._text(file, role)):
                named[file] = [self.tokenizer.ids.get(text)]
        return {file: ids for file, ids in named.items() if ids}

    def edits_to_match(self, reference: "SpecialTokens", role: str) -> list[SettingEdit]:
        """Returns the edits that give each file the reference's tokens, if those are right and this model has them."""
        theirs = {file: [self._own_id(reference, i) for i in ids] for file, ids in reference.ids_by_file(role).items()}
        usable = all(self._has_embedding(index) for ids in theirs.values() for index in ids)
        if not theirs or not usable or reference.is_wrong(role):
            return []
        edits = []
        for file, ids in self.ids_by_file(role).items():
            closest_files = (file, *(BY_ID if file in BY_ID else BY_TEXT), *theirs)
            wanted = next(theirs[name] for name in closest_files if name in theirs)
            if file in BY_ID and wanted != ids:
                key, new = f"{role}_token_id", wanted if len(wanted) > 1 else wanted[0]
                edits.append(SettingEdit(file, self._key_path(file, key), self.settings[file][key], new))
            elif file in BY_TEXT and self.tokenizer and wanted[:1] != ids:
                key, text = f"{role}_token", self.tokenizer.token(wanted[0])
                old = self.settings[file][key]
                edits.append(SettingEdit(file, key, old, old | {"content": text} if isinstance(old, dict) else text))
        return edits

    def _has_embedding(self, index: int | None) -> bool:
        return index is not None and (not self.embedding_count or index < self.embedding_count)

    def _key_path(self, file: str, key: str) -> str:
        is_in_decoder = file == CONFIG_FILE and self.model.config_as_stored.values.get(key) is None
        return f"{TEXT_SECTION}.{key}" if is_in_decoder else key

    def _own_id(self, reference: "SpecialTokens", index: int | None) -> int | None:
        """Returns this model's id for the reference's token."""
        if not (self.tokenizer and reference.tokenizer):
            return index
        return self.tokenizer.ids.get(reference.tokenizer.token(index) or "")

    def _text(self, file: str, role: str) -> str | None:
        text = token_text(self.settings[file].get(f"{role}_token"))
        return text if isinstance(text, str) else None

    def _shown(self, index: int | None) -> str:
        token = self.tokenizer.token(index) if self.tokenizer else None
        return f"{token!r} ({index})" if token else str(index)
