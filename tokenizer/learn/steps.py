"""Makes any chosen spelling a token that BPE produces, by adding the steps that lead to it."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from graft.tokenizer.base import Base, NewToken


class Steps:
    """Each step joins two parts that the merges so far leave side by side, so no earlier merge can cut across it."""

    def __init__(self, base: Base, tokens: list[NewToken]) -> None:
        self.base, self.model = base, base.codec.backend.model
        self.characters = {token.spelling for token in tokens if not token.parts}
        self.ranks = {token.parts: rank for rank, token in enumerate(tokens) if token.parts}
        self.next_rank = len(tokens)

    def towards(self, text: str) -> Iterator[NewToken]:
        """First the characters, so that what is built on them is made of whole ones."""
        for character in dict.fromkeys(text):
            yield from self._join(self.base.spell(character))
        yield from self._join(self.base.spell(text))

    def reaches(self, text: str) -> bool:
        return len(self.split(self.base.spell(text))) == 1

    def split(self, spelling: str) -> list[str]:
        """The parts that the merges leave. A character that the base lacks stays whole."""
        parts: list[str] = []
        for known, run in groupby(spelling, self.base.vocabulary.__contains__):
            parts += [token.value for token in self.model.tokenize("".join(run))] if known else run
        while joins := [(self.ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in self.ranks]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return parts

    def _join(self, spelling: str) -> Iterator[NewToken]:
        if missing := [c for c in dict.fromkeys(spelling) if c not in self.base.vocabulary]:
            if self.base.byte_level:  # some lack bytes that their own corpus never showed
                return
            yield from (NewToken(character) for character in missing if character not in self.characters)
            self.characters.update(missing)
        while pair := next((pair for pair in pairwise(self.split(spelling)) if self.base.may_join(*pair)), None):
            self.ranks[pair] = self.next_rank
            self.next_rank += 1
            yield NewToken("".join(pair), pair)
