"""Converts between token strings and the bytes that they stand for, by which tokenizers can be compared."""

import re
from collections.abc import Iterable
from typing import Any, cast

from tokenizers import Tokenizer, pre_tokenizers

SPACE = "▁"
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")

# A byte-level vocabulary writes each byte as one visible character: itself if it is one, else the next spare one.
_HIDDEN = [*range(33), *range(127, 161), 173]
_TO_VISIBLE = {byte: 256 + place for place, byte in enumerate(_HIDDEN)}
_FROM_VISIBLE = {visible: byte for byte, visible in _TO_VISIBLE.items()}


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer writes each byte as one character, as GPT-2's does."""
    return _has_byte_level(tokenizer.pre_tokenizer)


def _has_byte_level(step: Any) -> bool:
    if isinstance(step, pre_tokenizers.Sequence):
        steps = cast(Iterable[Any], step)  # it iterates by index, which its type stub does not say
        return any(map(_has_byte_level, steps))
    return isinstance(step, pre_tokenizers.ByteLevel)


def to_bytes(string: str, byte_level: bool) -> bytes:
    """The bytes that a token string stands for."""
    if byte_level:
        return string.translate(_FROM_VISIBLE).encode("latin-1", "replace")
    return string.replace(SPACE, " ").encode()


def from_bytes(data: bytes, byte_level: bool) -> str:
    """The reverse of `to_bytes`. SentencePiece cannot write part of a character, so that stays a surrogate."""
    if byte_level:
        return data.decode("latin-1").translate(_TO_VISIBLE)
    return data.decode(errors="surrogateescape").replace(" ", SPACE)


def token_bytes(tokenizer: Tokenizer) -> dict[int, bytes]:
    """The bytes of each token, in the order of the ids. Added tokens are left out."""
    byte_level, added = is_byte_level(tokenizer), tokenizer.get_added_tokens_decoder()
    ids = sorted((index, string) for string, index in tokenizer.get_vocab().items() if index not in added)
    return {
        index: bytes.fromhex(string[3:5]) if BYTE_PIECE.fullmatch(string) else to_bytes(string, byte_level)
        for index, string in ids
    }


def shared_ids(one: Tokenizer, other: Tokenizer) -> dict[int, int]:
    """The ids in `one` of the tokens that both have, each with its id in `other`."""
    theirs = {data: index for index, data in token_bytes(other).items()}  # `a` comes after <0x61>, and wins
    shared = {index: theirs[data] for index, data in token_bytes(one).items() if data in theirs}
    added = ((index, other.token_to_id(token.content)) for index, token in one.get_added_tokens_decoder().items())
    return shared | {index: found for index, found in added if found is not None}
