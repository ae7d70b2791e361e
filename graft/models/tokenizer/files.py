"""Reads a model's tokenizer files: its vocabulary, special tokens, stop tokens and chat templates.

This is the cheap reader. It builds no tokenizer and does not import transformers.
"""

import base64
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import xxhash

from graft.core.errors import InputError
from graft.core.storage import Json, is_file, list_names, read_small_file
from graft.models.folder import Model
from graft.models.tokenizer.definition import TokenizerDefinition

TOKENIZER_JSON = "tokenizer.json"
SENTENCEPIECE_MODEL = "tokenizer.model"
VOCAB_JSON = "vocab.json"
MERGES_TXT = "merges.txt"
TEKKEN_JSON = "tekken.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
CHAT_TEMPLATE_FOLDER = "additional_chat_templates"
NEW_TOKENS_RECORD = "graft_vocabulary.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_CONFIG = "processor_config.json"

TOKENIZER_FILES = (
    TOKENIZER_JSON,
    SENTENCEPIECE_MODEL,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    VOCAB_JSON,
    MERGES_TXT,
    CHAT_TEMPLATE,
    PROCESSOR_CHAT_TEMPLATE,
    NEW_TOKENS_RECORD,
)
CLASS_TABLE_FILE = Path(__file__).with_name("class_defaults.json")  # written by `class_defaults.py`
# Vocabularies that no class of transformers names, or that come under many names.
_OTHER_FORMATS = re.compile(
    r"(sentencepiece|spm|tiktoken)\.model|tokenizer\.model\.v\w+|tekken[\w.-]*\.json|[\w.-]+\.(tiktoken|spm)"
)
# A folder with only tekken.json has no file that names these.
_TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
ROLES = ("bos", "eos", "pad")
_STANDARD_TOKENS = [f"{role}_token" for role in (*ROLES, "unk", "sep", "cls", "mask")]
MAX_TOKEN_ID = 1 << 24
CHAT_TEMPLATE_FIX = f"Correct {CHAT_TEMPLATE}, or `chat_template` in {TOKENIZER_CONFIG}."

Tokens = list[str | None]  # token strings by id; None where no token has the id

_parsed: dict[bytes, Tokens] = {}  # the latest vocabularies, by the digest of their file
_MAX_PARSED = 2


@cache
def class_table() -> Json:
    """What transformers' tokenizer classes imply, and the names of their files."""
    return json.loads(CLASS_TABLE_FILE.read_bytes())


def is_other_format(name: str) -> bool:
    """Whether this file holds a vocabulary in a format that graft carries along, but cannot edit."""
    is_known = name in class_table()["file_names"] or bool(_OTHER_FORMATS.fullmatch(name))
    return is_known and name not in TOKENIZER_FILES


def is_tokenizer_file(name: str) -> bool:
    """Whether this path, relative to a model's folder, belongs to the tokenizer."""
    folder, _, inner = name.partition("/")
    if folder == CHAT_TEMPLATE_FOLDER:
        return not inner or inner.endswith(".jinja")
    return name in TOKENIZER_FILES or is_other_format(name)


class TokenizerFiles:
    """The tokenizer files and generation_config.json of one model. A file is read when it is first needed."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def has(self, name: str) -> bool:
        return is_file(self.model.file(name))

    def read(self, name: str) -> bytes:
        return read_small_file(self.model.file(name))

    def read_json(self, name: str) -> Json:
        """A new copy of one JSON file, or {} if the model does not have it."""
        return self.model.json(name)

    @cached_property
    def names(self) -> list[str]:
        """The tokenizer files that the model has, as paths relative to its folder. Those on the Hub are fetched."""
        others = sorted(filter(is_other_format, self.model.file_names()))
        if absent := [name for name in others if not self.has(name)]:
            self.model.fetch(absent)
        return [*filter(self.has, [*TOKENIZER_FILES, *others]), *self._named_template_files.values()]

    @cached_property
    def vocabulary_file(self) -> str | None:
        """The file that decides the token ids, or None if the model has no tokenizer."""
        return next(filter(self.has, (TOKENIZER_JSON, SENTENCEPIECE_MODEL, VOCAB_JSON, TEKKEN_JSON)), None)

    @cached_property
    def tokenizer_config(self) -> Json:
        return self.read_json(TOKENIZER_CONFIG)

    @cached_property
    def special_tokens_map(self) -> Json:
        return self.read_json(SPECIAL_TOKENS_MAP)

    @cached_property
    def generation_config(self) -> Json:
        return self.read_json(GENERATION_CONFIG)

    @property
    def stated_config(self) -> Json:
        """The keys that config.json states, in a wrapper or else in its text decoder. A null states nothing.

        Defaults are left out: a model type's default ids belong to one tokenizer, which may not be this one.
        """
        return self.model.config.stated_values

    @cached_property
    def special_tokens(self) -> dict[str, str | None]:
        """The special tokens that the tokenizer's configs name, as in {"eos_token": "</s>", "pad_token": None}."""
        implied = _TEKKEN_TOKENS if self.vocabulary_file == TEKKEN_JSON else {}
        settings = implied | self.special_tokens_map | self.tokenizer_config
        named = {key: token_text(value) for key, value in settings.items() if key.endswith("_token")}
        return {key: text for key, text in named.items() if isinstance(text, str | None)}

    @property
    def media_tokens(self) -> list[str]:
        """The placeholder tokens for images, audio and video.

        A text-only Gemma 3 has the tokenizer of the multimodal ones, so its image token has no embedding.
        """
        named = (self.special_tokens.get(f"{medium}_token") for medium in ("image", "audio", "video"))
        return [text for text in named if text]

    @property
    def model_specific_tokens(self) -> dict[str, str]:
        """The special tokens that only some models have, as in {"boi_token": "<start_of_image>"}."""
        tokens = {key: text for key, text in self.special_tokens.items() if key not in _STANDARD_TOKENS}
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(named := self.tokenizer_config.get(key), dict):
                tokens |= {role: token_text(token) for role, token in named.items()}
        return {key: text for key, text in tokens.items() if isinstance(text, str)}

    @property
    def processor_tokens(self) -> list[str]:
        """The tokens that a multimodal processor puts in a prompt, such as Mistral 3's [IMG_BREAK]."""
        named = (token_text(value) for key, value in self.read_json(PROCESSOR_CONFIG).items() if key.endswith("_token"))
        return [text for text in named if isinstance(text, str)]

    @cached_property
    def added_tokens(self) -> dict[int, Json]:
        """The added tokens that are listed outside tokenizer.json, by id, with the keys of `tokenizers.AddedToken`."""
        named = self.special_tokens.values()
        tokens: dict[int, Json] = {
            int(index): {"content": text, "special": text in named, "normalized": text not in named}
            for text, index in self.read_json(ADDED_TOKENS).items()
        }
        for index, entry in (self.tokenizer_config.get("added_tokens_decoder") or {}).items():
            tokens[int(index)] = {key: value for key, value in entry.items() if key != "__type"}
        return tokens

    def role_tokens(self, token_at: Callable[[int], str | None]) -> dict[str, str]:
        """The bos, eos and pad tokens that the model has. The tokenizer's configs take priority over config.json."""
        tokens = {}
        for role in ROLES:
            ids = valid_ids(self.stated_config.get(f"{role}_token_id"))
            if text := self.special_tokens.get(f"{role}_token", token_at(ids[0]) if ids else None):
                tokens[role] = text
        return tokens

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which generation stops."""
        return valid_ids((self.stated_config | _without_nulls(self.generation_config)).get("eos_token_id"))

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. A model with one template calls it "default".

        Jinja files take priority over tokenizer_config.json, and that over a processor's chat_template.json.
        """
        files = self._named_template_files
        if self.has(CHAT_TEMPLATE):
            files = {"default": CHAT_TEMPLATE} | files
        try:
            stated = self.tokenizer_config.get("chat_template")
            templates = _by_name(stated or self.read_json(PROCESSOR_CHAT_TEMPLATE).get("chat_template"))
            # transformers reads these files as text, which turns Windows line ends into \n.
            templates |= {name: re.sub(r"\r\n?", "\n", self.read(file).decode()) for name, file in files.items()}
            # Encoding fails for anything that is not valid text.
            return {name: text.encode().decode() for name, text in templates.items() if text}
        except (TypeError, KeyError, AttributeError, UnicodeError) as error:
            cause = f"The chat template of {self.model.name} cannot be read: {error}."
            raise InputError(cause, CHAT_TEMPLATE_FIX) from None

    @cached_property
    def _named_template_files(self) -> dict[str, str]:
        names = sorted(list_names(self.model.file(CHAT_TEMPLATE_FOLDER)))
        jinja = (name for name in names if name.endswith(".jinja") and not name.startswith("."))
        return {name.removesuffix(".jinja"): f"{CHAT_TEMPLATE_FOLDER}/{name}" for name in jinja}

    def parse_vocabulary(self) -> Tokens:
        """The tokens in `vocabulary_file`. This is the one slow step, so equal files share one list: do not edit it."""
        digest = xxhash.xxh3_128_digest(self.read(self.vocabulary_file or TOKENIZER_JSON))
        if (tokens := _parsed.get(digest)) is None:
            with self._reporting_damage():
                tokens = _parsed[digest] = _with_tokens([], self._tokens_by_id())
            for oldest in list(_parsed)[:-_MAX_PARSED]:
                _parsed.pop(oldest, None)
        return tokens

    def _tokens_by_id(self) -> dict[int, str]:
        if self.vocabulary_file == SENTENCEPIECE_MODEL:
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(model_proto=self.read(SENTENCEPIECE_MODEL))
            return {index: pieces.id_to_piece(index) for index in range(len(pieces))}
        if self.vocabulary_file == TEKKEN_JSON:
            return _tekken_tokens(self.read_json(TEKKEN_JSON))
        if self.vocabulary_file == VOCAB_JSON:
            return {index: token for token, index in self.read_json(VOCAB_JSON).items()}
        definition = TokenizerDefinition(self.read_json(TOKENIZER_JSON))
        added = {entry["id"]: text for text, entry in definition.added_tokens.items()}
        return {index: token for token, index in definition.vocab.items()} | added

    def with_added_tokens(self, tokens: Tokens) -> Tokens:
        """`tokens` with `added_tokens` at the ids that are free. Returns the same list if there are none to add."""
        with self._reporting_damage():
            added = {index: entry["content"] for index, entry in self.added_tokens.items()}
            return _with_tokens(tokens, {i: text for i, text in added.items() if i >= len(tokens) or tokens[i] is None})

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            cause = f"The tokenizer files of {self.model.name} are damaged: {error!r}."
            raise InputError(cause, "Download or copy them again.") from None


def token_text(token: Any) -> Any:
    """The text of a token that a config gives either as a string or as an object with `content`."""
    return token.get("content") if isinstance(token, dict) else token


def as_ids(value: Any) -> list[Any]:
    """A config's value for one id or several, as a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def valid_ids(value: Any) -> list[int]:
    """The real token ids in a config's value. Some configs write -1 for none."""
    return [index for index in as_ids(value) if isinstance(index, int) and 0 <= index < MAX_TOKEN_ID]


def _without_nulls(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _tekken_tokens(tekken: Json) -> dict[int, str]:
    """The special tokens, of which older files give only the number, and then the ordinary ones."""
    from graft.models.tokenizer.token_strings import from_bytes  # it imports the tokenizers library

    reserved, size = tekken["config"]["default_num_special_tokens"], tekken["config"]["default_vocab_size"]
    tokens = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    if tokens:
        tokens = {index: f"<SPECIAL_{index}>" for index in range(reserved)} | tokens
    else:
        tokens = dict(enumerate(("<unk>", "<s>", "</s>")))
    for index, entry in enumerate(tekken["vocab"][: size - reserved], start=reserved):
        tokens[index] = from_bytes(base64.b64decode(entry["token_bytes"]), byte_level=True)
    return tokens


def _by_name(stated: Any) -> Json:
    """A config's `chat_template`: one template, a list of named ones, or a mapping from names."""
    if isinstance(stated, list):
        return {str(entry["name"]): entry["template"] for entry in stated}
    return dict(stated) if isinstance(stated, dict) else {"default": stated}


def _with_tokens(tokens: Tokens, by_id: dict[int, str]) -> Tokens:
    if not by_id:
        return tokens
    if not 0 <= min(by_id) <= max(by_id) < MAX_TOKEN_ID:
        raise ValueError(f"a token id is not between 0 and {MAX_TOKEN_ID}")
    tokens = tokens + [None] * (max(by_id) + 1 - len(tokens))
    for index, token in by_id.items():
        tokens[index] = sys.intern(token)  # the many inputs of a merge share one copy of each string
    return tokens
