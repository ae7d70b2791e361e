"""Chooses all the tokens that the settings ask for, and how many `add: auto` takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from graft.core.errors import InputError
from graft.core.progress import progress
from graft.core.storage import Json
from graft.tokenizer.config import MAX_AUTO_TOKENS, VocabularyKeys
from graft.tokenizer.learn.base import BpeTokenizer, NewToken
from graft.tokenizer.learn.bpe import continue_bpe
from graft.tokenizer.learn.filters import TokenFilter, compile_patterns
from graft.tokenizer.learn.listed import special_tokens, word_tokens
from graft.tokenizer.learn.trained_pieces import trained_pieces
from graft.tokenizer.learn.words import CorpusCounts, WordCounts, count_uses

STEP = 1000
MIN_GAIN = 0.01
MIN_USES = 10  # an embedding that training sees less often learns little
ROUND = 16 * STEP


@dataclass(frozen=True)
class ChosenTokens:
    tokens: list[NewToken]
    uses: np.ndarray  # how often the corpus uses each id, once they are added
    learned: int  # how many of them came from the corpus
    considered: list[NewToken]  # those, and any further ones that `add: auto` turned down
    rates: np.ndarray  # the corpus's tokens per kilobyte with none of `considered`, with the first, and so on
    tokens_per_kilobyte: Json


def choose_tokens(base: BpeTokenizer, keys: VocabularyKeys, corpus: CorpusCounts, words: Sequence[str]) -> ChosenTokens:
    """Returns the new tokens in the order of their ids: learned ones, listed words, then special ones."""
    considered, count = _learn(base, keys, corpus) if keys.add else ([], 0)
    tokens = considered[:count] + word_tokens(base, considered[:count], words)
    tokens += special_tokens(base, keys.special, tokens)
    if not tokens:
        raise InputError(f"Every word in {keys.words} is one token already.", "There is nothing to add.")
    tokens = base.unembedded + tokens
    uses = count_uses(base, tokens, corpus.words)
    all_uses = uses if tokens == considered else count_uses(base, considered, corpus.words)
    kilobytes = corpus.size / 1000 or 1
    rates = lengths(base, considered, all_uses) / kilobytes
    measured = {"before": float(rates[0]), "after": float(uses.sum() / kilobytes)}
    return ChosenTokens(tokens, uses, count, considered, rates, measured)


def _learn(base: BpeTokenizer, keys: VocabularyKeys, corpus: CorpusCounts) -> tuple[list[NewToken], int]:
    wanted = TokenFilter(compile_patterns(keys.keep, keys.script), corpus.words, base.byte_level)
    fixed = keys.add if isinstance(keys.add, int) else None
    if keys.method == "bpe":
        candidates = continue_bpe(base, corpus.words, wanted.passes)
    else:
        candidates = trained_pieces(base, corpus.words, wanted.passes, fixed or ROUND)
    if fixed:
        tokens = take(candidates, fixed)
        count = len(tokens)
    else:
        tokens, count = take_auto(base, corpus.words, candidates, keys.training_tokens)
    if count < (fixed or 1):
        raise _too_few(keys, count, wanted)
    return tokens, count


def _too_few(keys: VocabularyKeys, count: int, wanted: TokenFilter) -> InputError:
    named = keys.corpus[0].path + (f" and {len(keys.corpus) - 1} more" if keys.corpus[1:] else "")
    corpus = f"the corpus {named}" if keys.sample == 1 else f"a sample of {keys.sample:g} of the corpus {named}"
    filters = [] if keys.keep is None else [f"`keep` ({keys.keep})"]
    if keys.script:
        filters.append(f"`script` ({', '.join(keys.script)})")
    if filters and not count and not wanted.matches_anything:
        return InputError(
            f"{' with '.join(filters)} matches nothing in {corpus}.",
            "Check that the corpus is in that script. A pattern is searched for in one token's plain text.",
        )
    asked = "any" if keys.add == "auto" else keys.add
    passing = f" and pass {' and '.join(filters)}" if filters else ""
    more = "Give more text or a larger sample" if keys.sample < 1 else "Give more text"
    if filters:
        more += ", widen the filter"
    return InputError(
        f"{corpus[0].upper()}{corpus[1:]} is too small for {asked} new tokens: "
        f"it gives {count} that occur at least twice{passing}.",
        f"{more}, or add at most {count}." if count else f"{more}, or check that it is in the new language.",
    )


def take(candidates: Iterator[NewToken], count: int) -> list[NewToken]:
    """Takes up to `count` tokens, and shows progress."""
    tokens: list[NewToken] = []
    with progress("Learning tokens", count, "tokens") as bar:
        while batch := list(islice(candidates, min(100, count - len(tokens)))):
            tokens += batch
            bar.advance(len(batch))
    return tokens


def lengths(base: BpeTokenizer, tokens: list[NewToken], uses: np.ndarray) -> np.ndarray:
    """A text's length in tokens with none of `tokens`, with the first, with the first two, and so on.

    `uses` counts its ids with all of them. Merges run in order, so undoing them from the last gives each length.
    """
    made = dict(zip((token.string for token in tokens), uses[base.first_new_id :].tolist(), strict=True))
    saved = []
    for token in reversed(tokens):
        count = made[token.string]
        for part in filter(made.__contains__, token.parts or ()):
            made[part] += count
        saved.append(count if token.parts else count * (len(token.string.encode()) - 1))
    return uses.sum() + np.cumsum([0, *saved])[::-1]


def rule(training_tokens: int | None) -> str:
    """Says how `add: auto` chooses."""
    budget = f", both there and in {training_tokens:,} tokens of training" if training_tokens else ""
    return (
        f"Tokens are added {STEP:,} at a time, as long as they shorten the corpus by {MIN_GAIN:.0%} "
        f"and occur {MIN_USES} times each on average{budget}."
    )


def take_auto(
    base: BpeTokenizer, words: WordCounts, candidates: Iterator[NewToken], training_tokens: int | None
) -> tuple[list[NewToken], int]:
    """All the tokens that were considered, and how many of them the `rule` keeps."""
    tokens: list[NewToken] = []
    while True:
        more = take(candidates, ROUND)
        tokens += more
        chosen = worthwhile(lengths(base, tokens, count_uses(base, tokens, words)), training_tokens)
        if chosen < len(tokens) or len(more) < ROUND or len(tokens) >= MAX_AUTO_TOKENS:
            return tokens, chosen


def worthwhile(lengths: np.ndarray, training_tokens: int | None = None) -> int:
    """How many tokens the `rule` keeps, given the output of `lengths`. The first STEP of them are always kept."""
    most = len(lengths) - 1
    for count in range(STEP, most, STEP):
        length = lengths[min(most, count + STEP)]
        saved, share_read = lengths[count] - length, min(1, (training_tokens or length) / length)
        if saved < MIN_GAIN * lengths[count] or saved * share_read < MIN_USES * STEP:
            return count
    return most
