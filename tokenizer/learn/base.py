"""The tokenizer that is to be expanded: how it splits text into words, and which tokens it could hold."""

import json
import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models, pre_tokenizers

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.conversion import NORMAL, Proto, read_proto
from graft.models.tokenizer.definition import TokenizerDefinition
from graft.models.tokenizer.files import SENTENCEPIECE_MODEL, TokenizerFiles
from graft.models.tokenizer.reader import Tokenizer, load_backend, wrap_backend
from graft.models.tokenizer.token_strings import BYTE_PIECE, SPACE, from_bytes, to_bytes

_SPACED_WORD = re.compile(f"{SPACE}*[^{SPACE}]+|{SPACE}+")
_SCRIPTS = pre_tokenizers.UnicodeScripts()


@dataclass(frozen=True)
class NewToken:
    """A token that an expansion adds."""

    string: str  # the token string, as in tokenizer.json
    parts: tuple[str, str] | None = None  # the merge that makes it; a single character needs none
    special: bool = False


@dataclass(frozen=True)
class PieceRules:
    """The settings that a SentencePiece base was trained with. The defaults are Llama's and Mistral's."""

    longest: int = 16
    split_digits: bool = True
    split_scripts: bool = True

    def allow(self, string: str) -> bool:
        """Whether SentencePiece could have trained this piece."""
        text = string.removeprefix(SPACE)
        if len(string) > self.longest or SPACE in text or BYTE_PIECE.fullmatch(text):
            return False
        if any(map(str.isspace, text)) or (self.split_digits and any(map(str.isdecimal, text))):
            return False
        # Accents and joiners take the script of the letter before them.
        letters = "".join(c for c in text if unicodedata.category(c) not in ("Mn", "Cf"))
        return not self.split_scripts or len(_SCRIPTS.pre_tokenize_str(letters)) <= 1


@dataclass(frozen=True)
class BpeTokenizer:
    """A base model's BPE tokenizer, with its vocabulary and merges laid open."""

    tokenizer: Tokenizer
    vocabulary: dict[str, int]  # added tokens included
    added: dict[str, Json]  # the added tokens' entries in tokenizer.json
    merges: list[tuple[str, str]]
    first_new_id: int
    rules: PieceRules | None  # None for a byte-level base, whose pre-tokenizer is its only rule
    proto: Proto | None  # its tokenizer.model
    unembedded: list[NewToken]  # media tokens with no embedding. They are added first, and so keep their ids

    @property
    def byte_level(self) -> bool:
        return self.rules is None

    @property
    def role_tokens(self) -> dict[str, str | None]:
        """The tokens that begin and end a text, and the one for unknown text, by their keys in a config."""
        backend, bos = self.tokenizer.backend, self.tokenizer.bos
        return {
            "bos_token": None if bos is None else backend.id_to_token(bos),
            "eos_token": backend.id_to_token(self.tokenizer.eos),
            "unk_token": backend.model.unk_token,
        }

    def words(self, text: str) -> list[str]:
        """Splits text into the pre-tokens that no new token may cross, as token strings."""
        normalizer, splitter = self.tokenizer.backend.normalizer, self.tokenizer.backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [part for word in words for part in _SPACED_WORD.findall(word)] if self.rules else words

    def token_string(self, text: str) -> str:
        """The text as this tokenizer writes it in tokenizer.json."""
        return from_bytes(text.encode(), self.byte_level)

    def bytes_of(self, token: NewToken) -> bytes:
        return token.string.encode() if token.special else to_bytes(token.string, self.byte_level)

    def may_join(self, left: str, right: str) -> bool:
        """Whether a new merge of the two tokens would work."""
        if left + right in self.vocabulary or left in self.added or right in self.added:
            return False
        return self.byte_level or not (BYTE_PIECE.fullmatch(left) or BYTE_PIECE.fullmatch(right))

    def may_learn(self, left: str, right: str) -> bool:
        """Whether the base's own training could have joined them."""
        return self.may_join(left, right) and (self.rules is None or self.rules.allow(left + right))

    def bpe_model(self, tokens: list[NewToken]) -> BackendTokenizer:
        """The BPE model alone, with `tokens` added. It takes the output of `words`."""
        vocabulary = self.vocabulary | {t.string: index for index, t in enumerate(tokens, start=self.first_new_id)}
        merges = self.merges + [token.parts for token in tokens if token.parts]
        whole_words = self.tokenizer.backend.model.ignore_merges
        return BackendTokenizer(
            models.BPE(vocabulary, merges, byte_fallback=not self.byte_level, ignore_merges=whole_words)
        )

    def sub_tokens(self, data: bytes) -> list[int]:
        """Encodes bytes with no space or start token before them. The result is never empty."""
        ids = []
        for is_part, run in groupby(from_bytes(data, self.byte_level), lambda c: "\udc80" <= c <= "\udcff"):
            if is_part:
                ids += [self.vocabulary.get(f"<0x{ord(c) & 0xFF:02X}>", self.tokenizer.eos) for c in run]
            else:
                ids += [token.id for token in self.tokenizer.backend.model.tokenize("".join(run))]
        return ids or [self.tokenizer.eos]


def read_bpe_tokenizer(model: Model) -> BpeTokenizer:
    """Reads a model's tokenizer, and refuses a kind that graft cannot expand."""
    files, backend = TokenizerFiles(model), load_backend(model)
    definition = TokenizerDefinition(json.loads(backend.to_str()))
    _require_expandable(model, definition)
    vocabulary = backend.get_vocab()
    rules, proto = None, None
    if not definition.is_byte_level:
        rules = PieceRules()
        if files.has(SENTENCEPIECE_MODEL):
            proto = read_proto(files)
            _require_same_pieces(model, proto, definition.vocab, backend)
            trainer = proto.trainer_spec
            rules = PieceRules(trainer.max_sentencepiece_length, trainer.split_digits, trainer.split_by_unicode_script)
    return BpeTokenizer(
        tokenizer=wrap_backend(backend, model),
        vocabulary=vocabulary,
        added=definition.added_tokens,
        merges=definition.merges,
        first_new_id=max(vocabulary.values()) + 1,
        rules=rules,
        proto=proto,
        unembedded=[NewToken(text, special=True) for text in files.media_tokens if text not in vocabulary],
    )


def _require_expandable(model: Model, definition: TokenizerDefinition) -> None:
    settings = definition.model
    if not definition.is_bpe:
        kind = settings["type"]
    elif definition.marks_word_parts:
        kind = "BPE that marks the parts of words"
    elif definition.is_byte_level:
        return
    elif not settings["byte_fallback"] or any(f"<0x{byte:02X}>" not in definition.vocab for byte in range(128, 245)):
        kind = "BPE without byte fallback"
    else:
        return
    raise InputError(
        f"The tokenizer of {model.name} is {kind}; graft expands byte-level BPE and BPE with byte fallback.",
        "Choose a base with such a tokenizer, such as Llama, Mistral, Qwen or SmolLM2.",
    )


def _require_same_pieces(model: Model, proto: Proto, vocabulary: dict[str, int], backend: BackendTokenizer) -> None:
    listed = {piece.piece: index for index, piece in enumerate(proto.pieces) if piece.type == NORMAL}
    added = backend.get_added_tokens_decoder()
    if (
        any(vocabulary.get(piece) != index for piece, index in listed.items())
        or any(index >= len(proto.pieces) and index not in added for index in vocabulary.values())
        or backend.id_to_token(len(proto.pieces) - 1) is None
    ):
        cause = f"The tokenizer.model and tokenizer.json of {model.name} hold different tokens."
        raise InputError(cause, "Remove the one that is out of date.")
