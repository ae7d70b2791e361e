"""Continued BPE (arXiv 2512.03989): go on merging where the base's own training stopped.

New merges run after all the old ones, so every new token can be produced and no text takes more tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from graft.tokenizer.learn.base import BpeTokenizer, NewToken
from graft.tokenizer.learn.pairs import PairIndex
from graft.tokenizer.learn.words import WordCounts, encode_words

MIN_COUNT = 2  # what the corpus shows only once is no evidence of a pattern


def continue_bpe(base: BpeTokenizer, words: WordCounts, passes: Callable[[str], bool]) -> Iterator[NewToken]:
    """Yields new tokens, each time the one that saves the most tokens, until the corpus gives no more."""
    characters = [] if base.byte_level else [entry for entry in _missing_characters(base, words) if passes(entry[1])]
    strings = {index: string for string, index in base.vocabulary.items()}
    strings |= enumerate((character for _, character in characters), start=base.first_new_id)
    pairs = PairIndex(*encode_words(base, [NewToken(character) for _, character in characters], words), MIN_COUNT)
    symbol = max(strings)
    while (pair := pairs.most_common()) or characters:
        # A character saves at least as much as any pair that holds it, so it always comes before them.
        if characters and (not pair or characters[-1][0] >= pair[0]):
            yield NewToken(characters.pop()[1])
            continue
        assert pair
        left, right = strings[pair[1]], strings[pair[2]]
        if base.may_learn(left, right) and passes(left + right):
            symbol += 1
            strings[symbol] = left + right
            pairs.merge(symbol)
            yield NewToken(left + right, (left, right))
        else:
            pairs.skip()


def _missing_characters(base: BpeTokenizer, words: WordCounts) -> list[tuple[float, str]]:
    """(tokens saved, character) for those that the base encodes as several bytes; the best comes last."""
    missing = {c for c in set().union(*words) if c not in base.vocabulary and not c.isascii()}
    counts: WordCounts = defaultdict(float)
    for word, count in words.items():
        for character in missing.intersection(word):
            counts[character] += count * word.count(character)
    # The margin covers rounding, by which a pair's weighted count could pass that of its own character.
    return sorted((count * (len(c.encode()) - 1 + 1e-9), c) for c, count in counts.items() if count >= MIN_COUNT)
