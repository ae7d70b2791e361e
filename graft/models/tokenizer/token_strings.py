"""The bytes that a token stands for, which is how tokens compare across tokenizers."""

import json
import re

from tokenizers import Tokenizer

SPACE = "▁"
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")

# A byte-level vocabulary writes each byte as one visible character: itself if it is one, else the next spare one.
_HIDDEN = [*range(33), *range(127, 161), 173]
_TO_VISIBLE = {byte: 256 + place for place, byte in enumerate(_HIDDEN)}
_FROM_VISIBLE = {visible: byte for byte, visible in _TO_VISIBLE.items()}


def is_byte_level(tokenizer: Tokenizer) -> bool:
    splitter = json.loads(tokenizer.pre_tokenizer.__getstate__()) if tokenizer.pre_tokenizer else {}
    return any(step.get("type") == "ByteLevel" for step in splitter.get("pretokenizers", [splitter]))


def to_bytes(spelling: str, byte_level: bool) -> bytes:
    if byte_level:
        return spelling.translate(_FROM_VISIBLE).encode("latin-1", "replace")
    return spelling.replace(SPACE, " ").encode()


def spell(data: bytes, byte_level: bool) -> str:
    """The reverse of `to_bytes`. SentencePiece has no spelling for part of a character, which stays a surrogate."""
    if byte_level:
        return data.decode("latin-1").translate(_TO_VISIBLE)
    return data.decode(errors="surrogateescape").replace(" ", SPACE)


def token_bytes(tokenizer: Tokenizer) -> dict[int, bytes]:
    """By id, in order. Added tokens are left out."""
    byte_level, added = is_byte_level(tokenizer), tokenizer.get_added_tokens_decoder()
    ids = sorted((index, spelling) for spelling, index in tokenizer.get_vocab().items() if index not in added)
    return {
        index: bytes.fromhex(spelling[3:5]) if BYTE_PIECE.fullmatch(spelling) else to_bytes(spelling, byte_level)
        for index, spelling in ids
    }


def shared_ids(one: Tokenizer, other: Tokenizer) -> dict[int, int]:
    """The ids in `one` of the tokens that both have, each with its id in `other`."""
    theirs = {data: index for index, data in token_bytes(other).items()}  # `a` comes after <0x61>, and wins
    shared = {index: theirs[data] for index, data in token_bytes(one).items() if data in theirs}
    added = ((index, other.token_to_id(token.content)) for index, token in one.get_added_tokens_decoder().items())
    return shared | {index: found for index, found in added if found is not None}
