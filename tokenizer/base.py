"""The tokenizer that is to be expanded: how it cuts text into words, and which tokens it could hold."""

import json
import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models, pre_tokenizers

from graft.core.errors import InputError
from graft.core.storage import Json, is_file
from graft.models.folder import Model
from graft.models.tokenizer.reader import Tokenizer, codec_around, read_tokenizer
from graft.models.tokenizer.roles import media_tokens
from graft.models.tokenizer.sentencepiece_file import NORMAL, Proto, read_proto
from graft.models.tokenizer.token_strings import BYTE_PIECE, SPACE, is_byte_level, spell, to_bytes

_SPACED_WORD = re.compile(f"{SPACE}*[^{SPACE}]+|{SPACE}+")
_SCRIPTS = pre_tokenizers.UnicodeScripts()


@dataclass(frozen=True)
class NewToken:
    spelling: str  # in the base's alphabet, as in tokenizer.json
    parts: tuple[str, str] | None = None  # the merge that makes it; a single character needs none
    special: bool = False


@dataclass(frozen=True)
class PieceRules:
    """The settings that a SentencePiece base was trained with. The defaults are Llama's and Mistral's."""

    longest: int = 16
    split_digits: bool = True
    split_scripts: bool = True

    def allow(self, spelling: str) -> bool:
        text = spelling.removeprefix(SPACE)
        if len(spelling) > self.longest or SPACE in text or BYTE_PIECE.fullmatch(text):
            return False
        if any(map(str.isspace, text)) or (self.split_digits and any(map(str.isdecimal, text))):
            return False
        # Accents and joiners take the script of the letter before them.
        letters = "".join(c for c in text if unicodedata.category(c) not in ("Mn", "Cf"))
        return not self.split_scripts or len(_SCRIPTS.pre_tokenize_str(letters)) <= 1


@dataclass(frozen=True)
class Base:
    codec: Tokenizer
    vocabulary: dict[str, int]  # added tokens included
    added: dict[str, Json]  # the added tokens' entries in tokenizer.json
    merges: list[tuple[str, str]]
    first_new_id: int
    rules: PieceRules | None  # None for a byte-level base, whose pre-tokenizer is its only rule
    proto: Proto | None  # its tokenizer.model
    rowless: list[NewToken]  # named past the embedding's end. They come first among new tokens, and so keep their ids

    @property
    def byte_level(self) -> bool:
        return self.rules is None

    def words(self, text: str) -> list[str]:
        """The stretches that no new token may cross, in the base's alphabet."""
        normalizer, splitter = self.codec.backend.normalizer, self.codec.backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [part for word in words for part in _SPACED_WORD.findall(word)] if self.rules else words

    def spell(self, text: str) -> str:
        return spell(text.encode(), self.byte_level)

    def bytes_of(self, token: NewToken) -> bytes:
        return token.spelling.encode() if token.special else to_bytes(token.spelling, self.byte_level)

    def may_join(self, left: str, right: str) -> bool:
        if left + right in self.vocabulary or left in self.added or right in self.added:
            return False
        return self.byte_level or not (BYTE_PIECE.fullmatch(left) or BYTE_PIECE.fullmatch(right))

    def may_learn(self, left: str, right: str) -> bool:
        """Whether the base's own training could have joined them."""
        return self.may_join(left, right) and (self.rules is None or self.rules.allow(left + right))

    def bare(self, tokens: list[NewToken]) -> BackendTokenizer:
        """The BPE model alone, which takes spelled words, with `tokens` added."""
        vocabulary = self.vocabulary | {t.spelling: index for index, t in enumerate(tokens, start=self.first_new_id)}
        merges = self.merges + [token.parts for token in tokens if token.parts]
        whole_words = self.codec.backend.model.ignore_merges
        return BackendTokenizer(
            models.BPE(vocabulary, merges, byte_fallback=not self.byte_level, ignore_merges=whole_words)
        )

    def sub_tokens(self, data: bytes) -> list[int]:
        """The old ids that spell these bytes, with no space or start token before them. Never none."""
        ids = []
        for is_part, run in groupby(spell(data, self.byte_level), lambda c: "\udc80" <= c <= "\udcff"):
            if is_part:
                ids += [self.vocabulary.get(f"<0x{ord(c) & 0xFF:02X}>", self.codec.eos) for c in run]
            else:
                ids += [token.id for token in self.codec.backend.model.tokenize("".join(run))]
        return ids or [self.codec.eos]


def read_base(model: Model) -> Base:
    tokenizer = read_tokenizer(model)
    definition = json.loads(tokenizer.to_str())
    _require_expandable(model, tokenizer, definition)
    vocabulary = tokenizer.get_vocab()
    rules, proto = None, None
    if not is_byte_level(tokenizer):
        rules = PieceRules()
        if is_file(model.file("tokenizer.model")):
            proto = read_proto(model)
            _require_same_pieces(model, proto, definition["model"]["vocab"], tokenizer)
            trainer = proto.trainer_spec
            rules = PieceRules(trainer.max_sentencepiece_length, trainer.split_digits, trainer.split_by_unicode_script)
    added = {token["content"]: token for token in definition["added_tokens"]}
    merges = [(left, right) for left, right in definition["model"]["merges"]]
    rowless = [NewToken(text, special=True) for text in media_tokens(model) if text not in vocabulary]
    codec, first_new_id = codec_around(tokenizer, model), max(vocabulary.values()) + 1
    return Base(codec, vocabulary, added, merges, first_new_id, rules, proto, rowless)


def _require_expandable(model: Model, tokenizer: BackendTokenizer, definition: Json) -> None:
    settings = definition["model"]
    if not isinstance(tokenizer.model, models.BPE):
        kind = settings["type"]
    elif settings["continuing_subword_prefix"] or settings["end_of_word_suffix"]:
        kind = "BPE that marks the parts of words"
    elif is_byte_level(tokenizer):
        return
    elif not settings["byte_fallback"] or any(f"<0x{byte:02X}>" not in settings["vocab"] for byte in range(128, 245)):
        kind = "BPE without byte fallback"
    else:
        return
    raise InputError(
        f"The tokenizer of {model.name} is {kind}; graft expands byte-level BPE and BPE with byte fallback.",
        "Choose a base with such a tokenizer, such as Llama, Mistral, Qwen or SmolLM2.",
    )


def _require_same_pieces(model: Model, proto: Proto, vocabulary: dict[str, int], tokenizer: BackendTokenizer) -> None:
    listed = {piece.piece: index for index, piece in enumerate(proto.pieces) if piece.type == NORMAL}
    added = tokenizer.get_added_tokens_decoder()
    if (
        any(vocabulary.get(piece) != index for piece, index in listed.items())
        or any(index >= len(proto.pieces) and index not in added for index in vocabulary.values())
        or tokenizer.id_to_token(len(proto.pieces) - 1) is None
    ):
        cause = f"The tokenizer.model and tokenizer.json of {model.name} hold different tokens."
        raise InputError(cause, "Remove the one that is out of date.")
