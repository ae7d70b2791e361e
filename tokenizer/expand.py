"""An expansion in two steps: choose and check the vocabulary, which writes nothing, then write the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.card import Card
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.tokenizer.files import NEW_TOKENS_RECORD, TokenizerFiles
from graft.models.tokenizer.new_tokens import ID_MAP_RECORD, id_map_record, new_tokens_record
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tokenizer.token_ids import renumber_config
from graft.models.vocabulary import VocabularyLayout, missing_embeddings
from graft.models.writing.folder import finish_folder
from graft.models.writing.self_check import check_output
from graft.models.writing.side_files import note_left_behind, side_files
from graft.tokenizer.config import VocabularyKeys
from graft.tokenizer.edit import edit_tokenizer
from graft.tokenizer.init.embeddings import Init, read_matrices, resizable_layout, vocab_size_of
from graft.tokenizer.learn.base import BpeTokenizer, read_bpe_tokenizer
from graft.tokenizer.learn.choice import ChosenTokens, choose_tokens, rule
from graft.tokenizer.learn.filters import compile_patterns
from graft.tokenizer.learn.listed import special_tokens, word_tokens
from graft.tokenizer.learn.words import CorpusCounts, CorpusFiles, count_corpus, count_uses, passages
from graft.tokenizer.mapping import NEW, VocabMapping
from graft.tokenizer.prune import needed_ids
from graft.tokenizer.statistics import curve, tokens_per_kilobyte
from graft.tokenizer.transplant import Transplant
from graft.tokenizer.verify import Verifier
from graft.tokenizer.weights import padded_vocab_size, write_weights

CHECKED_CHARACTERS = 200_000


@dataclass(frozen=True)
class ExpansionTexts:
    """The texts that the settings name. They are found once, so that every host reads the same files."""

    corpus: list[CorpusFiles]
    valid: CorpusFiles | None
    replay: CorpusFiles | None
    words: list[str]

    @property
    def files(self) -> list[UPath]:
        return [file for source in (*self.corpus, self.valid, self.replay) if source for file in source.files]


@dataclass(frozen=True)
class Expansion:
    """A new vocabulary that has been checked, and is ready to be written."""

    mapping: VocabMapping
    files: dict[str, bytes]  # the tokenizer files and generation_config.json
    config: ModelConfig  # with its token ids in the new vocabulary
    report: Json


def check_model(model: Model, keys: VocabularyKeys, untie: bool) -> None:
    """Reports everything about the base that would stop the expansion."""
    with Problems() as problems:
        with problems.checking():
            compile_patterns(keys.keep, keys.script)
        with problems.checking():
            resizable_layout(model)
            if untie:
                read_matrices(model, untie)
        with problems.checking():
            model.config.check_spellings()
        with problems.checking():
            files = TokenizerFiles(model)
            _ = files.chat_templates
            require_one_spelling(files)
        base = read_bpe_tokenizer(model)
        with problems.checking():
            _require_all_tokens_covered(model, base)
        special_tokens(base, keys.special)
    check_output(model.copyable.tensors.values(), side_files(model), model.config)


def _require_all_tokens_covered(model: Model, base: BpeTokenizer) -> None:
    """Refuses a base in which a tensor that is indexed by token ends before the last token."""
    if (vocab_size := model.config.vocab_size) is None:
        return
    if error := missing_embeddings(model.name, base.vocabulary, vocab_size):
        raise error
    layout = VocabularyLayout(model.config, model.copyable.tensors)
    for name, each in layout.tensors.items():
        if (length := each.tensor.shape[0]) < base.first_new_id and length in layout.sizes:
            raise InputError(
                f"graft cannot change the vocabulary of {model.name}: {name} covers only the first {length:,} of "
                f"its {base.first_new_id:,} tokens, so it has no place for more.",
                "Keep the model's vocabulary as it is, or choose another model.",
            )


def extend(model: Model, keys: VocabularyKeys, texts: ExpansionTexts, untie: bool) -> Expansion:
    """Adds new tokens after the old ones, and prunes old ones if the settings say so."""
    base = read_bpe_tokenizer(model)
    corpus = count_corpus(base, texts.corpus, keys.sample, keys.seed)
    choice = choose_tokens(base, keys, corpus, texts.words)
    tokens = choice.tokens
    kept = _after_pruning(model, base, keys, texts, choice) if keys.prune else None
    files = edit_tokenizer(model, base, tokens, kept).files

    verifier = Verifier(model.name, base, files, kept)
    verifier.check_tokens(tokens)
    verifier.check_text([*_checked_part(corpus), *texts.words])
    rates = {"corpus": choice.tokens_per_kilobyte} if texts.corpus else {}
    if texts.valid:
        rates["valid"] = verifier.check_text(passages(texts.valid.documents()))

    old_ids = np.array(kept or range(base.first_new_id))
    mapping = VocabMapping(
        old=base.tokenizer,
        new=verifier.tokenizer,
        source=np.concatenate([old_ids, np.full(len(tokens), NEW)]),
        sub_tokens=[base.sub_tokens(base.bytes_of(token)) for token in tokens],
        counts=np.concatenate([choice.uses[old_ids], choice.uses[base.first_new_id :]]),
        texts=corpus.passages,
    )
    report = {
        "first_new_id": len(old_ids),
        "pruned": base.first_new_id - len(old_ids),
        "tokens_per_kilobyte": rates,
        "curve": curve(model, base, choice, texts.valid, untie) if keys.add else [],
        "rule": rule(keys.training_tokens) if keys.add == "auto" else None,
    }
    config = renumber_config(model.config, verifier.new_ids.get) if keys.prune else model.config
    return Expansion(mapping, files, config, report)


def transplant(model: Model, donor: Model, keys: VocabularyKeys, texts: ExpansionTexts) -> Expansion:
    """Replaces the old tokens with the donor's."""
    base, theirs = read_bpe_tokenizer(model), read_bpe_tokenizer(donor)
    corpus = count_corpus(theirs, texts.corpus, keys.sample, keys.seed)
    match = Transplant(model, base, donor, theirs)
    if NEW not in match.source:
        raise InputError(
            f"{donor.name} has no token that {model.name} lacks.",
            "Name a donor with another vocabulary. To reorder embeddings, merge with `tokenizer.source`.",
        )
    files, config = match.edit()

    verifier = Verifier(donor.name, theirs, files)
    verifier.check_tokens(match.extra_tokens)
    measured = {"corpus": list(_checked_part(corpus))} if texts.corpus else {}
    if texts.valid:
        measured["valid"] = list(passages(texts.valid.documents()))
    rates = {
        name: {"before": tokens_per_kilobyte(base.tokenizer, text), "after": verifier.check_text(text)["after"]}
        for name, text in measured.items()
    }

    counts = count_uses(theirs, match.extra_tokens, corpus.words)
    mapping = VocabMapping(
        base.tokenizer, verifier.tokenizer, match.source, match.sub_tokens(), counts, corpus.passages
    )
    report: Json = {
        "first_new_id": mapping.new_range.start if len(mapping.new_range) == len(mapping.new_ids) else None,
        "pruned": len(set(base.vocabulary.values()).difference(match.source.tolist())),
        "tokens_per_kilobyte": rates,
        "curve": [],
        "rule": None,
    }
    return Expansion(mapping, files, config, report)


def write(model: Model, out: UPath, expansion: Expansion, init: Init, untie: bool, card: Card) -> ModelConfig:
    """Writes the whole folder, and returns its config."""
    mapping = expansion.mapping
    files = side_files(model, tokenizer=False) | expansion.files
    if expansion.report["first_new_id"] is not None:
        files[NEW_TOKENS_RECORD] = new_tokens_record(mapping.new_range)
    if not mapping.keeps_ids:
        files[ID_MAP_RECORD] = id_map_record([None if index == NEW else index for index in mapping.source.tolist()])
    note_left_behind(model, files)
    model.download()
    writer, config = write_weights(model, out, mapping, init, untie, expansion.config.without_paths())
    finish_folder(out, [writer], files, config, card=card)
    return config


def max_size_after_extending(model: Model, keys: VocabularyKeys, words: list[str], vocab_size: int | None) -> int:
    """An upper bound of vocab_size after `extend`. It is lower if old padding is used first, or tokens are pruned."""
    files = TokenizerFiles(model)
    added = keys.max_learned + len(keys.special)
    if words or files.media_tokens:
        base = read_bpe_tokenizer(model)
        added += len(word_tokens(base, [], words)) + len(base.unembedded)
    return padded_vocab_size((vocab_size or vocab_size_of(model)) + added)


def max_size_after_transplant(model: Model, donor: Model, vocab_size: int | None) -> int:
    """An upper bound of vocab_size after `transplant`."""
    base = read_bpe_tokenizer(model)
    source = Transplant(model, base, donor, read_bpe_tokenizer(donor)).source
    keeps_ids = np.array_equal(source[: base.first_new_id], np.arange(base.first_new_id))
    return padded_vocab_size(len(source), (vocab_size or vocab_size_of(model)) if keeps_ids else 0)


def _after_pruning(
    model: Model, base: BpeTokenizer, keys: VocabularyKeys, texts: ExpansionTexts, choice: ChosenTokens
) -> list[int]:
    uses = choice.uses
    if texts.replay:
        uses = uses + count_uses(base, choice.tokens, count_corpus(base, [texts.replay], seed=keys.seed).words)
    else:
        warn("Only the corpus decides what is pruned, so other text will take more tokens. Give some as `replay`.")
    return needed_ids(model, base, choice.tokens, uses)


def _checked_part(corpus: CorpusCounts) -> Iterator[str]:
    starts = accumulate(map(len, corpus.passages), initial=0)
    return (passage for passage, start in zip(corpus.passages, starts, strict=False) if start < CHECKED_CHARACTERS)
