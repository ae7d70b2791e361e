"""Tokens that a user names: the words of a list, and special tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from graft.core.corpus import composed
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Location, require_file, translate_storage_errors
from graft.models.tokenizer.token_strings import to_bytes
from graft.tokenizer.learn.base import BpeTokenizer, NewToken

MAX_BYTES = 10_000_000
MAX_WORD_LENGTH = 100


class MergeSteps:
    """Makes any text one token, by adding the merges that lead to it.

    Each new merge joins two parts that the merges so far leave side by side, so no earlier merge can cut across it.
    """

    def __init__(self, base: BpeTokenizer, tokens: list[NewToken]) -> None:
        self.base, self.model = base, base.tokenizer.backend.model
        self.characters = {token.string for token in tokens if not token.parts}
        self.ranks = {token.parts: rank for rank, token in enumerate(tokens) if token.parts}
        self.next_rank = len(tokens)

    def towards(self, text: str) -> Iterator[NewToken]:
        """Yields the tokens that make `text` one token. Its characters come first, so that the rest are whole."""
        for character in dict.fromkeys(text):
            yield from self._join(self.base.token_string(character))
        yield from self._join(self.base.token_string(text))

    def reaches(self, text: str) -> bool:
        return len(self.split(self.base.token_string(text))) == 1

    def split(self, string: str) -> list[str]:
        """The parts that the merges leave. A character that the base lacks stays whole."""
        parts: list[str] = []
        for known, run in groupby(string, self.base.vocabulary.__contains__):
            parts += [token.value for token in self.model.tokenize("".join(run))] if known else run
        while joins := [(self.ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in self.ranks]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return parts

    def _join(self, string: str) -> Iterator[NewToken]:
        if missing := [c for c in dict.fromkeys(string) if c not in self.base.vocabulary]:
            if self.base.byte_level:  # some lack bytes that their own corpus never showed
                return
            yield from (NewToken(character) for character in missing if character not in self.characters)
            self.characters.update(missing)
        while pair := next((pair for pair in pairwise(self.split(string)) if self.base.may_join(*pair)), None):
            self.ranks[pair] = self.next_rank
            self.next_rank += 1
            yield NewToken("".join(pair), pair)


def read_word_list(location: Location) -> list[str]:
    """Reads a file with one word on each line."""
    path, fix = require_file(location), "Write one word on each line, and save it as UTF-8."
    with translate_storage_errors(path), path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 10 MB for a word list.", "Give running text as the corpus.")
    try:
        lines = [line.strip() for line in composed(data.decode("utf-8-sig")).splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", fix) from None
    for number, line in enumerate(lines, start=1):
        if "\0" in line or "\t" in line or len(line) > MAX_WORD_LENGTH:
            cause = f"{path}, line {number} is not a word of up to {MAX_WORD_LENGTH} characters: {line[:40]!r}."
            raise InputError(cause, fix)
    if not any(lines):
        raise InputError(f"{path} holds no words.", fix)
    return list(dict.fromkeys(filter(None, lines)))


def word_tokens(base: BpeTokenizer, learned: list[NewToken], words: Sequence[str]) -> list[NewToken]:
    """The tokens to add after `learned` so that each word is one token, both after a space and without one."""
    tokens: list[NewToken] = []
    steps, cut = MergeSteps(base, learned), []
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


def special_tokens(base: BpeTokenizer, texts: Sequence[str], learned: Sequence[NewToken] = ()) -> list[NewToken]:
    """Checks the texts of new special tokens, and returns the tokens."""
    taken, decoder = {token.string for token in (*base.unembedded, *learned)}, base.tokenizer.backend.decoder
    with Problems() as problems:
        for text in texts:
            if len(text) > MAX_WORD_LENGTH or not text.strip():
                cause = f"The special token {text[:40]!r} is blank, or longer than {MAX_WORD_LENGTH} characters."
                problems.add(cause, "Give a short name, such as <|tool|>.")
            elif text in base.vocabulary or text in taken:
                problems.add(f"The special token {text!r} is a token already.", "Leave it out, or choose another text.")
            elif decoder and (decoded := decoder.decode([text])) != text:
                problems.add(f"The special token {text!r} would decode as {decoded!r}.", "Write it in plain ASCII.")
            elif len(text) == 1 or (base.tokenizer.backend.model.ignore_merges and base.words(text) == [text]):
                cause = f"The special token {text!r} is a plain word to this tokenizer, so ordinary text would give it."
                problems.add(cause, f"Put signs around it, as in <|{text}|>.")
    return [NewToken(text, special=True) for text in dict.fromkeys(texts)]
