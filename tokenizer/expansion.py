"""An expansion in two steps: choose and check the vocabulary, which writes nothing, then write the model."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, write_whole
from graft.models.config import write_config
from graft.models.folder import SIDE_FILES, TOKENIZER_FILES, Model
from graft.models.tokenizer.chat import read_templates
from graft.models.tokenizer.new_rows import write_new_rows
from graft.models.writing.licences import copy_licences
from graft.tokenizer.base import Base, read_base
from graft.tokenizer.change import NEW, Change
from graft.tokenizer.embeddings import Init, write_weights
from graft.tokenizer.learn.budget import RULE
from graft.tokenizer.learn.choice import Choice, choose_tokens
from graft.tokenizer.learn.filters import compile_patterns
from graft.tokenizer.learn.listed import special_tokens
from graft.tokenizer.learn.sampling import file_size
from graft.tokenizer.learn.words import Source, Text, count_uses, passages, read_text
from graft.tokenizer.pruning import needed_ids
from graft.tokenizer.settings import VocabularyKeys
from graft.tokenizer.surgery import GENERATION, Rewritten, tokenizer_files
from graft.tokenizer.tables import vocabulary_tensors
from graft.tokenizer.tradeoff import curve
from graft.tokenizer.transplant import transplanted_files, transplanted_rows
from graft.tokenizer.verify import Verifier, tokens_per_kilobyte
from graft.weights.reader import digest

ID_MAP = "graft_id_map.json"
CHECKED_CHARACTERS = 200_000


@dataclass(frozen=True)
class Inputs:
    """What the settings name, found once, so that every host reads the same files."""

    corpus: list[Source]
    valid: Source | None
    replay: Source | None
    words: list[str]

    def fingerprint(self) -> str:
        """By the files' sizes, since a corpus may be too large to read, and a copy of it has other dates."""
        sources = filter(None, [*self.corpus, self.valid, self.replay])
        return digest(*(str(file_size(file)) for source in sources for file in source.files), *self.words)


@dataclass(frozen=True)
class Expansion:
    change: Change
    rewritten: Rewritten
    report: Json


def check_model(model: Model, keys: VocabularyKeys) -> None:
    with Problems() as problems:
        with problems.checking():
            compile_patterns(keys.keep, keys.script)
        with problems.checking():
            vocabulary_tensors(model)
        with problems.checking():
            read_templates(model)
        base, rows = read_base(model), model.raw_config.get("vocab_size")
        if isinstance(rows, int) and base.first_new_id > rows:
            problems.add(
                f"The tokenizer of {model.name} has ids up to {base.first_new_id - 1}, "
                f"but the model has only {rows} rows.",
                "Use the tokenizer files that belong to these weights.",
            )
        special_tokens(base, keys.special)


def extend(model: Model, keys: VocabularyKeys, inputs: Inputs, untie: bool) -> Expansion:
    """New tokens after the old ones."""
    base = read_base(model)
    corpus = read_text(base, inputs.corpus, keys.sample, keys.seed)
    choice = choose_tokens(base, keys, corpus, inputs.words)
    tokens = choice.tokens
    kept = _after_pruning(model, base, keys, inputs, choice) if keys.prune else None
    rewritten = tokenizer_files(model, base, tokens, kept)

    verifier = Verifier(model.name, base, rewritten.files, kept)
    verifier.check_tokens(tokens)
    verifier.check_text([*_checked_part(corpus), *inputs.words])
    rates = {"corpus": choice.tokens_per_kilobyte} if inputs.corpus else {}
    if inputs.valid:
        rates["valid"] = verifier.check_text(passages(inputs.valid.documents()))

    old_ids = np.array(kept or range(base.first_new_id))
    source = np.concatenate([old_ids, np.full(len(tokens), NEW)])
    counts = np.concatenate([choice.uses[old_ids], choice.uses[base.first_new_id :]])
    sub_tokens = [base.sub_tokens(base.bytes_of(token)) for token in tokens]
    report = {
        "first_new_id": len(old_ids),
        "pruned": base.first_new_id - len(old_ids),
        "tokens_per_kilobyte": rates,
        "curve": curve(model, base, choice, inputs.valid, untie) if keys.add else [],
        "rule": RULE if keys.add == "auto" else None,
    }
    return Expansion(Change(base.codec, verifier.codec, source, sub_tokens, counts, corpus.passages), rewritten, report)


def transplant(model: Model, donor: Model, keys: VocabularyKeys, inputs: Inputs) -> Expansion:
    """The donor's tokens in place of the old ones."""
    base, theirs = read_base(model), read_base(donor)
    corpus = read_text(theirs, inputs.corpus, keys.sample, keys.seed)
    change = transplanted_rows(base, theirs, count_uses(theirs, [], corpus.words), corpus.passages)
    if not len(change.new_ids):
        cause = f"{donor.name} has no token that {model.name} lacks."
        raise InputError(cause, "Name a donor with another vocabulary. To reorder rows, merge with `tokenizer.source`.")
    rewritten = transplanted_files(model, donor, theirs, change)
    verifier = Verifier(donor.name, theirs, rewritten.files)
    verifier.check_tokens([])
    texts = {"corpus": list(_checked_part(corpus))} if inputs.corpus else {}
    if inputs.valid:
        texts["valid"] = list(passages(inputs.valid.documents()))
    rates = {
        name: {"before": tokens_per_kilobyte(base.codec, text), "after": verifier.check_text(text)["after"]}
        for name, text in texts.items()
    }
    pruned = len(set(base.vocabulary.values()).difference(change.source.tolist()))
    first = change.new_range.start if len(change.new_range) == len(change.new_ids) else None
    report: Json = {"first_new_id": first, "pruned": pruned, "tokens_per_kilobyte": rates, "curve": [], "rule": None}
    return Expansion(change, rewritten, report)


def write(model: Model, out: UPath, expansion: Expansion, init: Init, untie: bool) -> int:
    """Writes the whole folder, and returns its vocab_size."""
    change = expansion.change
    model.download()
    fitted = write_weights(model, out, change, init, untie)
    model.copy_files(out, [name for name in SIDE_FILES if name not in (*TOKENIZER_FILES, GENERATION)])
    copy_licences(model, out)
    for name, contents in expansion.rewritten.files.items():
        write_whole(out / name, contents)
    if expansion.report["first_new_id"] is not None:
        write_new_rows(out, change.new_range)
    if not change.keeps_ids:
        old_ids = [None if index == NEW else index for index in change.source.tolist()]
        write_whole(out / ID_MAP, json.dumps({"format": 1, "old_ids": old_ids}).encode())
    if "auto_map" in fitted:
        warn(f"{model.name} brings code of its own, which graft does not copy. Copy its .py files to {out}.")
    write_config(out, fitted | expansion.rewritten.config_changes)
    return fitted["vocab_size"]


def _after_pruning(model: Model, base: Base, keys: VocabularyKeys, inputs: Inputs, choice: Choice) -> list[int]:
    uses = choice.uses
    if inputs.replay:
        uses = uses + count_uses(base, choice.tokens, read_text(base, [inputs.replay], seed=keys.seed).words)
    else:
        warn("Only the corpus decides what is pruned, so other text will take more tokens. Give some as `replay`.")
    return needed_ids(model, base, choice.tokens, uses)


def _checked_part(text: Text) -> Iterator[str]:
    starts = accumulate(map(len, text.passages), initial=0)
    return (passage for passage, start in zip(text.passages, starts, strict=False) if start < CHECKED_CHARACTERS)
