"""`keep` and `script`: which tokens may be learned."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import regex

from graft.core.errors import InputError, Problems
from graft.models.tokenizer.token_strings import SPACE, to_bytes

_SECONDS_FOR_A_WORD = 5
# Decoded with surrogateescape, the end of one character and the start of another show as surrogates.
_FRAGMENTS = regex.compile("([\udc80-\udcbf]*)([^\udc80-\udcff]*)([\udcc0-\udcff][\udc80-\udcbf]*)?")


def compile_patterns(keep: str | None, scripts: Sequence[str]) -> list[regex.Pattern]:
    with Problems() as problems:
        for name in scripts:
            if not _is_script(name):
                problems.add(
                    f"{name!r} is not the name of a script in Unicode.",
                    "Use one such as Hangul, Thai, Devanagari or Latin. Japanese is three: Han, Hiragana and Katakana.",
                )
        try:
            patterns = [] if keep is None else [regex.compile(keep)]
        except regex.error as error:
            cause = f"`keep` is not a regular expression: {error}, in {keep!r}."
            raise InputError(cause, r"Write it as for Python, such as [가-힣] or ^\p{Thai}+$.") from None
    if scripts:  # with the letters and marks that they share with other scripts, such as the Japanese ー
        own = "".join(rf"\p{{sc={name}}}[\p{{scx={name}}}&&[\p{{L}}\p{{M}}]]" for name in scripts)
        patterns.append(regex.compile(rf"\A[{own}\p{{sc=Inherited}}]+\Z", regex.VERSION1))
    return patterns


def _is_script(name: str) -> bool:
    try:
        return name.isidentifier() and bool(regex.compile(rf"\p{{sc={name}}}"))
    except regex.error:
        return False


class TokenFilter:
    """Passes a token if every pattern is found in its text, and passes the steps that lead to such tokens.

    A step is a wanted character or part of one. A character is wanted if it lies in a match, alone or in a word.
    """

    def __init__(self, patterns: list[regex.Pattern], words: Iterable[str], byte_level: bool) -> None:
        self.patterns, self.words, self.byte_level = patterns, words, byte_level

    def passes(self, string: str) -> bool:
        if not self.patterns:
            return True
        if not (parts := _FRAGMENTS.fullmatch(self._text(string))):
            return False
        end, whole, start = parts.groups("")
        if any(fragment not in self._steps for fragment in (end, start) if fragment):
            return False
        if whole in ("", " "):
            return bool(end or start)
        return whole.removeprefix(" ") in self._steps or bool(self._found(whole))

    @property
    def matches_anything(self) -> bool:
        return bool(self._steps)

    def _text(self, string: str) -> str:
        return to_bytes(string, self.byte_level).decode(errors="surrogateescape")

    def _found(self, text: str) -> str:
        """What the first pattern finds, if each finds something. A leading space may be left out or written as ▁."""
        forms = [text[1:], text, SPACE + text[1:]] if text.startswith(" ") else [text]
        try:
            found = [
                "".join(match[0] for form in forms for match in pattern.finditer(form, timeout=_SECONDS_FOR_A_WORD))
                for pattern in self.patterns
            ]
        except TimeoutError:
            cause = f"`keep` takes over {_SECONDS_FOR_A_WORD} seconds to search {text[:40]!r}."
            raise InputError(cause, "Write it without repeats inside repeats.") from None
        return found[0] if all(found) else ""

    @cached_property
    def _steps(self) -> set[str]:
        texts = list(map(self._text, self.words))
        wanted = set(filter(self._found, set().union(*texts)))
        for text in texts:
            if not wanted.issuperset(text.removeprefix(" ")):
                wanted.update(self._found(text))
        encoded = [character.encode() for character in wanted - {" ", SPACE}]
        spans = (data[i:j] for data in encoded for i in range(len(data)) for j in range(i + 1, len(data) + 1))
        return {span.decode(errors="surrogateescape") for span in spans}
