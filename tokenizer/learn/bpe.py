"""Continued BPE (arXiv 2512.03989): go on merging where the base's own training stopped.

New merges run after all the old ones, so every new token can be produced and no text takes more tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from graft.tokenizer.base import Base, NewToken
from graft.tokenizer.learn.pairs import Pairs
from graft.tokenizer.learn.words import Counts, encode_words

FLOOR = 2  # what the corpus shows only once is no evidence of a pattern


def continue_bpe(base: Base, words: Counts, passes: Callable[[str], bool]) -> Iterator[NewToken]:
    """Yields new tokens, each time the one that saves the most tokens, until the corpus gives no more."""
    characters = [] if base.byte_level else [entry for entry in _missing_characters(base, words) if passes(entry[1])]
    spellings = {index: spelling for spelling, index in base.vocabulary.items()}
    spellings |= enumerate((character for _, character in characters), start=base.first_new_id)
    pairs = Pairs(*encode_words(base, [NewToken(character) for _, character in characters], words), FLOOR)
    symbol = max(spellings)
    while (pair := pairs.commonest()) or characters:
        # A character saves at least as much as any pair that holds it, so it always comes before them.
        if characters and (not pair or characters[-1][0] >= pair[0]):
            yield NewToken(characters.pop()[1])
        elif pair and base.may_learn(left := spellings[pair[1]], right := spellings[pair[2]]) and passes(left + right):
            symbol += 1
            spellings[symbol] = left + right
            pairs.merge(symbol)
            yield NewToken(left + right, (left, right))
        else:
            pairs.skip()


def _missing_characters(base: Base, words: Counts) -> list[tuple[float, str]]:
    """(tokens saved, character) for those that the base spells as several bytes; the best comes last."""
    missing = {c for c in set().union(*words) if c not in base.vocabulary and not c.isascii()}
    counts: Counts = defaultdict(float)
    for word, count in words.items():
        for character in missing.intersection(word):
            counts[character] += count * word.count(character)
    # The margin covers rounding, by which a pair's weighted count could pass that of its own character.
    return sorted((count * (len(c.encode()) - 1 + 1e-9), c) for c, count in counts.items() if count >= FLOOR)
