"""The SentencePiece recipe: train the library on the corpus, and add its best pieces that pass the filter.

Pieces that are only appended are never produced. So each one comes with the merges that make it, and characters,
which SentencePiece ranks last, take their place among the pieces by how common they are.
"""

import heapq
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from graft.models.tokenizer.token_strings import SPACE, to_bytes
from graft.tokenizer.learn.base import BpeTokenizer, NewToken, PieceRules
from graft.tokenizer.learn.bpe import MIN_COUNT
from graft.tokenizer.learn.listed import MergeSteps
from graft.tokenizer.learn.words import WordCounts

_RUN = re.compile(rf" ?[^\s\0{SPACE}]{{1,500}}")  # the trainer skips long sentences, and tabs mark their counts
_ANY_PIECE = PieceRules(split_digits=False, split_scripts=False)  # a byte-level base has cut its words already


def trained_pieces(
    base: BpeTokenizer, words: WordCounts, passes: Callable[[str], bool], expected: int
) -> Iterator[NewToken]:
    """Yields new tokens, best first. If too few pieces pass the filter, it trains again for twice as many."""
    runs: WordCounts = defaultdict(float)
    for word, count in words.items():
        for run in _RUN.findall(to_bytes(word, base.byte_level).decode()):
            runs[run] += count
    steps, size = MergeSteps(base, []), len(set().union(*runs)) + 2 * min(expected, sum(map(len, runs)))
    while runs:
        processor = _train(runs, size, base.rules or _ANY_PIECE)
        counts = _substring_counts(processor, runs)
        pieces = [processor.id_to_piece(index).replace(SPACE, " ") for index in range(1, len(processor))]
        characters = sorted((piece for piece in pieces if len(piece) == 1), key=lambda piece: -counts[piece])
        longer = [piece for piece in pieces if len(piece) > 1]
        for piece in heapq.merge(characters, longer, key=lambda piece: -counts[piece]):
            string = base.token_string(piece)
            if counts[piece] >= MIN_COUNT and (not base.rules or base.rules.allow(string)) and passes(string):
                yield from steps.towards(piece)
        if len(processor) < size or counts[longer[-1]] < MIN_COUNT:
            return
        size *= 2


def _train(runs: WordCounts, size: int, rules: PieceRules) -> SentencePieceProcessor:
    SentencePieceTrainer.train(
        sentence_iterator=(f"{run}\t{max(1, round(100 * count))}" for run, count in runs.items()),
        input_format="tsv",
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        bos_id=-1,
        eos_id=-1,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        max_sentencepiece_length=rules.longest,
        split_digits=rules.split_digits,
        split_by_number=rules.split_scripts,
        split_by_unicode_script=rules.split_scripts,
        minloglevel=2,
    )
    return SentencePieceProcessor(model_proto=trained.getvalue())


def _substring_counts(processor: SentencePieceProcessor, runs: WordCounts) -> WordCounts:
    """How often each piece occurs, by itself or inside a longer one."""
    uses: dict[int, float] = defaultdict(float)
    for run, count in runs.items():
        for index in processor.encode(run):
            uses[index] += count
    uses.pop(processor.unk_id(), None)
    counts: WordCounts = defaultdict(float)
    for index, count in uses.items():
        piece = processor.id_to_piece(index).replace(SPACE, " ")
        for start in range(len(piece)):
            for stop in range(start + 1, len(piece) + 1):
                counts[piece[start:stop]] += count
    return counts
