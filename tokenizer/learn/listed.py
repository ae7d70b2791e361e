"""Tokens that a user names: the words of a list, and special tokens."""

from collections.abc import Sequence

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Location, require_file, translate_storage_errors
from graft.models.tokenizer.token_strings import to_bytes
from graft.tokenizer.base import Base, NewToken
from graft.tokenizer.learn.steps import Steps

MOST_BYTES = 10_000_000
LONGEST_WORD = 100


def read_word_list(location: Location) -> list[str]:
    path, mend = require_file(location), "Write one word on each line, and save it as UTF-8."
    with translate_storage_errors(path), path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is over the limit of 10 MB for a word list.", "Give running text as the corpus.")
    try:
        lines = [line.strip() for line in data.decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", mend) from None
    for number, line in enumerate(lines, start=1):
        if "\0" in line or "\t" in line or len(line) > LONGEST_WORD:
            cause = f"{path}, line {number} is not a word of up to {LONGEST_WORD} characters: {line[:40]!r}."
            raise InputError(cause, mend)
    if not any(lines):
        raise InputError(f"{path} holds no words.", mend)
    return list(dict.fromkeys(filter(None, lines)))


def word_tokens(base: Base, learned: list[NewToken], words: Sequence[str]) -> list[NewToken]:
    """What it takes, after `learned`, for each word to be one token, both after a space and without one."""
    tokens: list[NewToken] = []
    steps, cut = Steps(base, learned), []
    for word in words:
        # The letter before it takes the space that some bases put at the start of a text.
        parts = [to_bytes(part, base.byte_level).decode() for part in base.words(f"a {word}")[1:]]
        parts = [part for part in parts if part.strip()]
        forms = [*parts, *(part.removeprefix(" ") for part in parts[:1])]
        for form in forms:
            tokens += steps.towards(form)
        if len(parts) != 1 or not all(map(steps.reaches, forms)):
            cut.append(word)
    if cut:
        warn(
            f"The base's tokenizer cuts {len(cut):,} of the listed words before it merges, such as {cut[0]!r}. "
            "Their parts became tokens instead."
        )
    return tokens


def special_tokens(base: Base, texts: Sequence[str], learned: Sequence[NewToken] = ()) -> list[NewToken]:
    taken, decoder = {token.spelling for token in (*base.rowless, *learned)}, base.codec.backend.decoder
    with Problems() as problems:
        for text in texts:
            if text in base.vocabulary or text in taken:
                problems.add(f"The special token {text!r} is a token already.", "Leave it out, or spell it otherwise.")
            elif decoder and (decoded := decoder.decode([text])) != text:
                problems.add(f"The special token {text!r} would decode as {decoded!r}.", "Spell it in plain ASCII.")
            elif len(text) == 1 or (base.codec.backend.model.ignore_merges and base.words(text) == [text]):
                cause = f"The special token {text!r} is a plain word to this tokenizer, so ordinary text would give it."
                problems.add(cause, f"Put signs around it, as in <|{text}|>.")
    return [NewToken(text, special=True) for text in dict.fromkeys(texts)]
