"""How many tokens to add: what each further token saves, and the rule of `add: auto`."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from graft.core.progress import progress
from graft.tokenizer.base import Base, NewToken
from graft.tokenizer.learn.words import Counts, count_uses
from graft.tokenizer.settings import MOST_AUTO_TOKENS

STEP = 1000
LEAST_GAIN = 0.01
FEWEST_USES = 10  # a row that training meets less often learns little
ROUND = 16 * STEP
RULE = (
    f"Tokens are added {STEP:,} at a time, as long as they shorten the corpus by {LEAST_GAIN:.0%} "
    f"and occur {FEWEST_USES} times each on average."
)


def take(candidates: Iterator[NewToken], count: int) -> list[NewToken]:
    tokens: list[NewToken] = []
    with progress("Learning tokens", count, "tokens") as bar:
        while batch := list(islice(candidates, min(100, count - len(tokens)))):
            tokens += batch
            bar.advance(len(batch))
    return tokens


def lengths(base: Base, tokens: list[NewToken], uses: np.ndarray) -> np.ndarray:
    """A text's length in tokens with none of `tokens`, with the first, with the first two, and so on.

    `uses` counts its ids with all of them. Merges run in order, so undoing them from the last gives each length.
    """
    made = dict(zip((token.spelling for token in tokens), uses[base.first_new_id :].tolist(), strict=True))
    saved = []
    for token in reversed(tokens):
        count = made[token.spelling]
        for part in filter(made.__contains__, token.parts or ()):
            made[part] += count
        saved.append(count if token.parts else count * (len(token.spelling.encode()) - 1))
    return uses.sum() + np.cumsum([0, *saved])[::-1]


def take_auto(base: Base, words: Counts, candidates: Iterator[NewToken]) -> tuple[list[NewToken], int]:
    """All the tokens that were considered, and how many of them RULE keeps."""
    tokens: list[NewToken] = []
    while True:
        more = take(candidates, ROUND)
        tokens += more
        chosen = worthwhile(lengths(base, tokens, count_uses(base, tokens, words)))
        if chosen < len(tokens) or len(more) < ROUND or len(tokens) >= MOST_AUTO_TOKENS:
            return tokens, chosen


def worthwhile(lengths: np.ndarray) -> int:
    """The first step is always taken."""
    most = len(lengths) - 1
    for count in range(STEP, most, STEP):
        saved = lengths[count] - lengths[min(most, count + STEP)]
        if saved < max(LEAST_GAIN * lengths[count], FEWEST_USES * STEP):
            return count
    return most
