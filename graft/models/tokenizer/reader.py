"""Builds a model's tokenizer from its files, to encode and decode text."""

import json
from dataclasses import dataclass, replace

from tokenizers import AddedToken
from tokenizers import Tokenizer as BackendTokenizer

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.files import SENTENCEPIECE_MODEL, TEKKEN_JSON, TOKENIZER_JSON, TokenizerFiles
from graft.models.tokenizer.portable import stated_framing


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer of the tokenizers library, with the ids that begin and end a text."""

    backend: BackendTokenizer
    bos: int | None
    eos: int
    adds_bos: bool
    stop_ids: frozenset[int]
    config_adds_eos: bool = False
    reads_special_tokens: bool = False  # whether text that spells a special token is that token

    @property
    def start(self) -> int:
        """The token that a document's first token is scored after."""
        return self.eos if self.bos is None else self.bos

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.backend.get_vocab().values()) + 1

    @property
    def framing(self) -> list[int]:
        """The ids that the tokenizer's files put around a text, which are those of an empty text."""
        before, after = self._framing_sides()
        return before + after

    @property
    def adds_eos(self) -> bool:
        """Whether the tokenizer's files put EOS after a text."""
        return self._framing_sides()[1] == [self.eos]

    def _framing_sides(self) -> tuple[list[int], list[int]]:
        """The ids before and after a text. The config counts for a side on which tokenizer.json puts nothing."""
        ids = self.backend.encode("").ids
        split = int(_backend_adds(self.backend, self.bos) or ids[:1] != [self.eos])
        stated_before, stated_after = [self.start] if self.adds_bos else [], [self.eos] if self.config_adds_eos else []
        return ids[:split] or stated_before, ids[split:] or stated_after

    def without_config_bos(self) -> "Tokenizer":
        """A copy that ignores `add_bos_token` in tokenizer_config.json, for a run that began without that BOS."""
        return replace(self, adds_bos=_backend_adds(self.backend, self.bos))

    def with_special_tokens(self) -> "Tokenizer":
        """A copy for rendered chat, whose markers are special tokens."""
        return replace(self, reads_special_tokens=True)

    @property
    def special_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Encodes texts, and adds no special tokens. By default, text that spells one is plain text."""
        self.backend.encode_special_tokens = not self.reads_special_tokens  # set each time, because pickling drops it
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def documents(self, texts: list[str]) -> list[list[int]]:
        """Encodes texts for training: BOS if the tokenizer adds one, the text, then EOS."""
        start = [self.start] if self.adds_bos else []
        return [[*start, *ids, self.eos] for ids in self.encode(texts)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def load_tokenizer(model: Model) -> Tokenizer:
    """Loads a model's tokenizer. Where it has a tokenizer.json, that file decides the ids."""
    return wrap_backend(load_backend(model), model)


def load_backend(model: Model) -> BackendTokenizer:
    """Loads the tokenizers library's tokenizer, with the tokens that the model's other files add."""
    files = TokenizerFiles(model)
    backend = _from_vocabulary_file(files)
    backend.no_truncation()
    backend.no_padding()
    backend.add_tokens([token for token in _added_tokens(files) if backend.token_to_id(token.content) is None])
    return _without_unembedded_media(backend, files)


def wrap_backend(backend: BackendTokenizer, model: Model) -> Tokenizer:
    """Finds the ids that begin and end a text, by the model's configs."""
    files = TokenizerFiles(model)
    ids = {role: backend.token_to_id(text) for role, text in files.role_tokens(backend.id_to_token).items()}
    bos, eos = ids.get("bos"), ids.get("eos")
    if eos is None:
        raise InputError(f"{model.name} has no end-of-text token.", "Set eos_token in its tokenizer_config.json.")
    stated = stated_framing(files.tokenizer_config | files.special_tokens)
    adds_bos = bos is not None and ("bos" in stated or _backend_adds(backend, bos))
    return Tokenizer(backend, bos, eos, adds_bos, frozenset([eos, *files.stop_ids]), "eos" in stated)


def read_definition(files: TokenizerFiles) -> Json:
    """The content of tokenizer.json. A model without one gets it by conversion."""
    if files.vocabulary_file == TOKENIZER_JSON:
        return files.read_json(TOKENIZER_JSON)
    return json.loads(load_backend(files.model).to_str())


def _backend_adds(backend: BackendTokenizer, bos: int | None) -> bool:
    return backend.encode("").ids[:1] == [bos]


def _from_vocabulary_file(files: TokenizerFiles) -> BackendTokenizer:
    if files.vocabulary_file is None:
        cause = f"{files.model.name} has no tokenizer.json, tokenizer.model, vocab.json or tekken.json."
        raise InputError(cause, "Copy in the tokenizer files of its base model.")
    if files.vocabulary_file == TOKENIZER_JSON:
        data = files.read(TOKENIZER_JSON)
        try:
            return BackendTokenizer.from_str(data.decode())
        except Exception as error:  # the library raises nothing narrower
            cause = f"{files.model.file(TOKENIZER_JSON)} is not a tokenizer: {error}."
            raise InputError(cause, "Download or copy it again.") from None

    from graft.models.tokenizer.conversion import convert_sentencepiece, convert_tekken, convert_vocab_and_merges

    if files.vocabulary_file == SENTENCEPIECE_MODEL:
        return convert_sentencepiece(files)
    if files.vocabulary_file == TEKKEN_JSON:
        return convert_tekken(files)
    return convert_vocab_and_merges(files)


def _added_tokens(files: TokenizerFiles) -> list[AddedToken]:
    try:
        return [AddedToken(**entry) for _, entry in sorted(files.added_tokens.items())]
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"{files.model.name} lists its added tokens wrongly: {error}."
        raise InputError(cause, "Download added_tokens.json and tokenizer_config.json again.") from None


def _without_unembedded_media(backend: BackendTokenizer, files: TokenizerFiles) -> BackendTokenizer:
    """Removes media tokens that have no embedding. The model cannot read them, so they must stay plain text."""
    vocab_size = files.model.config.vocab_size
    if vocab_size is None:
        return backend
    unembedded = [text for text in files.media_tokens if (backend.token_to_id(text) or 0) >= vocab_size]
    if not unembedded:
        return backend
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["content"] not in unembedded]
    return BackendTokenizer.from_str(json.dumps(definition))
