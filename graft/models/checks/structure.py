"""Checks that a stored model's tensors, config and tokenizer agree. Only a tied head needs its values read."""

from collections.abc import Iterable, Iterator

from graft.models.checks import Finding, as_findings
from graft.models.consistency import Mismatch, find_mismatches
from graft.models.folder import Model
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tying import is_falsely_tied
from graft.models.vocabulary import VocabularyLayout
from graft.models.writing.plan import own_config


def structure_findings(model: Model, with_tokenizer: bool) -> list[Finding]:
    """Makes the check that every command makes of its output."""
    tokenizer = TokenizerFiles(model) if with_tokenizer else None
    return findings_of(model, find_mismatches(model.stored.tensors, own_config(model), tokenizer))


def spelling_findings(model: Model, with_tokenizer: bool) -> list[Finding]:
    """Finds the settings that are stated in two ways that disagree, so that loaders would differ."""
    findings: list[Finding] = []
    with as_findings(findings, model.name, "spelling"):
        own_config(model).check_spellings()
    if with_tokenizer:
        with as_findings(findings, model.name, "spelling"):
            require_one_spelling(TokenizerFiles(model))
    return findings


def findings_of(model: Model, mismatches: Iterable[Mismatch]) -> list[Finding]:
    return [Finding(model.name, each.kind, each.cause, each.fix) for each in mismatches]


def tie_findings(model: Model, quick: bool) -> Iterator[Finding]:
    """Checks the stored head against the config. With `quick`, only a head of another shape is seen to differ."""
    tensors = model.stored.tensors
    layout = VocabularyLayout(own_config(model), tensors)
    shapes_differ = len({tensors[name].shape for name in (layout.embedding, layout.head) if name}) > 1
    if (shapes_differ or not quick) and is_falsely_tied(own_config(model), model.stored):
        cause = "config.json ties the head to the embedding, but the stored head differs, so a loader may lose it."
        yield Finding(model.name, "tied", cause, "Set `tie_word_embeddings` to false, as `graft heal` does.")
