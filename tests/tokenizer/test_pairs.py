from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from graft.tokenizer.learn.pairs import EMPTY, PairIndex


def replaced(word, pair, symbol):
    out = []
    for item in word:
        out[-1:] = [symbol] if (*out[-1:], item) == pair else [*out[-1:], item]
    return out


def textbook_bpe(words, floor):
    """Counts everything again after each merge. A pair's count is the number of tokens that it saves."""
    for symbol in range(100, 1000):
        saved = Counter()
        for word, count in words:
            for pair in set(zip(word, word[1:], strict=False)):  # noqa: RUF007
                saved[pair] += count * (len(word) - len(replaced(word, pair, symbol)))
        best = min(saved, key=lambda pair: (-saved[pair], pair), default=None)
        if best is None or saved[best] < floor:
            return
        yield saved[best], *best
        words = [(replaced(word, best, symbol), count) for word, count in words]


word_and_count = st.tuples(st.lists(st.integers(0, 2), max_size=14), st.integers(1, 4))


@settings(max_examples=150)
@given(st.lists(word_and_count, min_size=1, max_size=6), st.integers(1, 3))
def test_merges_as_textbook_bpe_does(words, floor):
    symbols = np.array([symbol for word, _ in words for symbol in [*word, EMPTY]], np.int32)
    pairs = PairIndex(symbols, np.array([count for word, count in words for _ in range(len(word) + 1)]), floor)
    merges = []
    while pair := pairs.most_common():
        pairs.merge(100 + len(merges))
        merges.append(pair)
    assert merges == list(textbook_bpe(words, floor))
