"""All the tokens that the settings ask for, in the order of their ids: learned ones, listed words, special ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.tokenizer.base import Base, NewToken
from graft.tokenizer.learn.bpe import continue_bpe
from graft.tokenizer.learn.budget import ROUND, lengths, take, take_auto
from graft.tokenizer.learn.filters import Filter, compile_patterns
from graft.tokenizer.learn.listed import special_tokens, word_tokens
from graft.tokenizer.learn.trained_pieces import trained_pieces
from graft.tokenizer.learn.words import Text, count_uses
from graft.tokenizer.settings import VocabularyKeys


@dataclass(frozen=True)
class Choice:
    tokens: list[NewToken]
    uses: np.ndarray  # how often the corpus uses each id, once they are added
    learned: int  # how many of them came from the corpus
    considered: list[NewToken]  # those, and any further ones that `add: auto` turned down
    rates: np.ndarray  # the corpus's tokens per kilobyte with none of `considered`, with the first, and so on
    tokens_per_kilobyte: Json


def choose_tokens(base: Base, keys: VocabularyKeys, corpus: Text, words: Sequence[str]) -> Choice:
    considered, count = _learn(base, keys, corpus) if keys.add else ([], 0)
    tokens = considered[:count] + word_tokens(base, considered[:count], words)
    tokens += special_tokens(base, keys.special, tokens)
    if not tokens:
        raise InputError(f"Every word in {keys.words} is one token already.", "There is nothing to add.")
    tokens = base.rowless + tokens
    uses = count_uses(base, tokens, corpus.words)
    all_uses = uses if tokens == considered else count_uses(base, considered, corpus.words)
    kilobytes = corpus.size / 1000 or 1
    rates = lengths(base, considered, all_uses) / kilobytes
    measured = {"before": float(rates[0]), "after": float(uses.sum() / kilobytes)}
    return Choice(tokens, uses, count, considered, rates, measured)


def _learn(base: Base, keys: VocabularyKeys, corpus: Text) -> tuple[list[NewToken], int]:
    wanted = Filter(compile_patterns(keys.keep, keys.script), corpus.words, base.byte_level)
    fixed = keys.add if isinstance(keys.add, int) else None
    if keys.method == "bpe":
        candidates = continue_bpe(base, corpus.words, wanted.passes)
    else:
        candidates = trained_pieces(base, corpus.words, wanted.passes, fixed or ROUND)
    if fixed:
        count = len(tokens := take(candidates, fixed))
    else:
        tokens, count = take_auto(base, corpus.words, candidates)
    if count < (fixed or 1):
        raise _too_few(keys, count, wanted)
    return tokens, count


def _too_few(keys: VocabularyKeys, count: int, wanted: Filter) -> InputError:
    named = keys.corpus[0].path + (f" and {len(keys.corpus) - 1} more" if keys.corpus[1:] else "")
    corpus = f"the corpus {named}" if keys.sample == 1 else f"a sample of {keys.sample:g} of the corpus {named}"
    filters = [f"`keep` ({keys.keep})"] * (keys.keep is not None)
    filters += [f"`script` ({', '.join(keys.script)})"] * bool(keys.script)
    if filters and not count and not wanted.matches_anything:
        return InputError(
            f"{' with '.join(filters)} matches nothing in {corpus}.",
            "Check that the corpus is in that script. A pattern is searched for in one token's plain text.",
        )
    asked = "any" if keys.add == "auto" else keys.add
    passing = f" and pass {' and '.join(filters)}" if filters else ""
    more = "Give more text" + (" or a larger sample" if keys.sample < 1 else "") + ", widen the filter" * bool(filters)
    return InputError(
        f"{corpus[0].upper()}{corpus[1:]} is too small for {asked} new tokens: "
        f"it gives {count} that occur at least twice{passing}.",
        f"{more}, or add at most {count}." if count else f"{more}, or check that it is in the new language.",
    )
