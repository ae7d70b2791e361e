"""`graft expand`: changes a model's vocabulary, and writes the model with embeddings for the new tokens."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from upath import UPath

from graft.core.config import ModelRef
from graft.core.corpus import check_corpus, find_files, format_of
from graft.core.corpus_files import Split
from graft.core.corpus_formats import read_plain_text
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Change, digest, require_unchanged
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import Output
from graft.core.progress import warn
from graft.core.storage import Json, Location
from graft.tokenizer.config import InitKeys, VocabularyKeys

# The functions import what they need, so that reading a config stays fast.
if TYPE_CHECKING:
    from graft.models.card import Card
    from graft.models.decoder import StoredDecoder
    from graft.models.folder import Model
    from graft.models.output import ModelOutput
    from graft.tokenizer.expand import Expansion, ExpansionTexts
    from graft.tokenizer.init.embeddings import EmbeddingMatrices, Init, NewEmbeddings
    from graft.tokenizer.mapping import VocabMapping

_INITS_THAT_RUN_THE_MODEL = ("calibrated", "distill")
_INITS_THAT_READ_THE_CORPUS = (*_INITS_THAT_RUN_THE_MODEL, "focus")


class ExpandConfig(VocabularyKeys, InitKeys):
    """The settings of `graft expand`: the base model, how its vocabulary changes, and how new embeddings start."""

    model: ModelRef


def expand(config: ExpandConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    """Changes a model's vocabulary, and writes the whole new model.

    Args:
        config: The base model and the settings.
        out: A new or empty folder, on a disk or in a bucket. If this expansion is finished there, nothing is redone.
        hosts: Where the work runs.

    Returns:
        `model` and `base` (the two models), `added` and `pruned` (numbers of tokens), `first_new_id`, `vocab_size`,
        `init`, `tokens_per_kilobyte` (before and after, for each text), `curve` (what other values of `add` would
        give) and `rule` (how `add: auto` chose).

    Raises:
        InputError: The settings or the inputs are wrong, or `out` was made from others.
        JobError: The disk is too full, or storage failed.
    """
    from graft.models.lookup import open_model
    from graft.models.writing.completion import is_complete, mark_complete
    from graft.models.writing.destinations import check_room

    folder = output(config, out)
    with Problems() as problems:
        with problems.checking():
            folder.check()
        if folder.result and not problems.errors:
            folder.check_inputs()
            _check_inputs_of_version_1(folder, config)
            if is_complete(folder.path):
                return folder.result
        check(config)
    texts = _find_texts(config)
    models = {role: open_model(name) for role, name in (("base", config.model), ("donor", config.donor)) if name}
    check_room(folder, sum(tensor.nbytes for tensor in models["base"].copyable.tensors.values()))
    donor = models["donor"].pinned if "donor" in models else None
    pinned = config.model_copy(update={"model": models["base"].pinned, "donor": donor})
    # The folder is claimed only after learning, so that a value of `add` which proves too large can be lowered.
    [(_, expansion)] = hosts.spread(partial(_choose_vocabulary, texts), [pinned])
    with folder.claim():
        folder.reopen()
        folder.forget()  # an unfinished run is written again from the start
        [(_, written)] = hosts.spread(partial(_write, folder.path, expansion), [pinned])
        named = {"model": str(folder.path), "base": pinned.model, "added": len(expansion.mapping.new_ids)}
        return mark_complete(folder, named | written | expansion.report)


def check(config: ExpandConfig) -> None:
    """Checks the settings, texts and models without writing anything. Raises one InputError with every problem."""
    from graft.models.lookup import open_model
    from graft.tokenizer.expand import check_model
    from graft.tokenizer.learn.base import read_bpe_tokenizer
    from graft.tokenizer.learn.listed import read_word_list

    with Problems() as problems:
        for source in config.corpus:
            with problems.checking():
                _check_text(source.path, source.text_field or config.text_field, sampled=config.sample < 1)
        for pattern in config.replay:
            with problems.checking():
                check_corpus(pattern, config.text_field, "train")
        if config.valid is not None:
            with problems.checking():
                check_corpus(config.valid, config.text_field, "held_out")
        if config.words is not None:
            with problems.checking():
                read_word_list(config.words)
        if config.transplant and not config.donor:
            problems.add("`transplant` has no `donor`.", "Name the model whose tokenizer is to be taken.")
        elif config.transplant and config.donor:
            with problems.checking():
                read_bpe_tokenizer(open_model(config.donor))
        model = open_model(config.model)
        check_model(model, config, config.untie)
        _check_init(config, model)


def output(config: ExpandConfig, out: Location) -> "ModelOutput":
    """Returns the output folder of this expansion. Nothing is read or written yet."""
    from graft.models.output import ModelOutput

    return ModelOutput(out, "expand", config)


def planned_vocab_size(config: ExpandConfig, vocab_size: int | None = None) -> int:
    """Returns an upper bound of the expanded model's vocab_size, without reading the corpus or any weights.

    `vocab_size` replaces that of `config.model`, for a stage whose input an earlier stage has yet to write.
    """
    from graft.models.lookup import open_model
    from graft.tokenizer.expand import max_size_after_extending, max_size_after_transplant
    from graft.tokenizer.learn.listed import read_word_list

    model = open_model(config.model)
    if config.transplant and config.donor:
        return max_size_after_transplant(model, open_model(config.donor), vocab_size)
    return max_size_after_extending(model, config, read_word_list(config.words) if config.words else [], vocab_size)


def _check_text(pattern: str, text_field: str, sampled: bool) -> None:
    """Checks a corpus. A sample reads a text file by lines, so that file may be longer than a document."""
    if not sampled or not all(format_of(file)[0] is read_plain_text for file in find_files(pattern, "train")):
        check_corpus(pattern, text_field, "train")


def _find_texts(config: ExpandConfig) -> "ExpansionTexts":
    from graft.tokenizer.expand import ExpansionTexts
    from graft.tokenizer.learn.listed import read_word_list
    from graft.tokenizer.learn.words import CorpusFiles

    def source(
        patterns: list[str], text_field: str = config.text_field, weight: float | None = None, split: Split = "train"
    ) -> CorpusFiles:
        files = dict.fromkeys(file for pattern in patterns for file in find_files(pattern, split))
        return CorpusFiles(list(files), text_field, weight)

    entries = [(entry.path, entry.text_field or config.text_field, entry.weight) for entry in config.corpus]
    if any(weight for _, _, weight in entries):
        corpus = [source([path], field, weight or 1) for path, field, weight in entries]
    else:  # files that read alike are one source, so that a sample can skip some of them whole
        fields = dict.fromkeys(field for _, field, _ in entries)
        corpus = [source([path for path, own, _ in entries if own == field], field) for field in fields]
    return ExpansionTexts(
        corpus,
        valid=source([config.valid], split="held_out") if config.valid else None,
        replay=source(config.replay) if config.replay else None,
        words=read_word_list(config.words) if config.words else [],
    )


def _check_inputs_of_version_1(folder: Output, config: ExpandConfig) -> None:
    """Refuses texts or models that differ from those in a version 1 job record. One that is gone has not changed."""
    from graft.models.fingerprint import compare_model, fingerprint_model
    from graft.models.lookup import open_model
    from graft.tokenizer.learn.sampling import file_size

    changes = {}
    if earlier := folder.remembered.get("input"):
        with suppress(InputError):
            texts = _find_texts(config)
            now = digest(*(str(file_size(file)) for file in texts.files), *texts.words)
            changes["The input text"] = Change.SAME if now == earlier else Change.CHANGED
    for role, name in (("base", config.model), ("donor", config.donor)):
        if name and (earlier := folder.remembered.get(role)):
            with suppress(InputError):
                model = open_model(name)
                if not model.on_hub:  # the first run's commit stands, wherever the Hub's branch has moved
                    changes[model.name] = compare_model(earlier, fingerprint_model(model), model)
    require_unchanged(changes, folder.path)


def _choose_vocabulary(texts: "ExpansionTexts", config: ExpandConfig) -> "Expansion":
    from graft.models.lookup import open_model
    from graft.tokenizer.expand import extend, transplant
    from graft.tokenizer.init.embeddings import require_finite

    model = open_model(config.model)
    model.download()
    require_finite(model)
    if config.transplant and config.donor:
        return transplant(model, open_model(config.donor), config, texts)
    return extend(model, config, texts, config.untie)


def _write(out: UPath, expansion: "Expansion", config: ExpandConfig) -> Json:
    from graft.models.lookup import open_model
    from graft.tokenizer.expand import write

    model = open_model(config.model)
    name, init = _choose_init(config, model)
    card = _card(config, model, expansion, name)
    return {"vocab_size": write(model, out, expansion, init, config.untie, card).vocab_size, "init": name}


def _card(config: ExpandConfig, model: "Model", expansion: "Expansion", init: str) -> "Card":
    from graft.models.card import new_card, public_settings
    from graft.models.lookup import open_model

    models = [model, open_model(config.donor)] if config.donor else [model]
    added, pruned = len(expansion.mapping.new_ids), expansion.report["pruned"]
    note = f"It added {added:,} tokens, with embeddings from the init `{init}`."
    if pruned:
        note += f" It removed {pruned:,} tokens."
    rates = expansion.report["tokens_per_kilobyte"]
    if rate := rates.get("valid") or rates.get("corpus"):
        text = "held-out text" if "valid" in rates else "the corpus"
        note += f" A kilobyte of {text} takes {rate['after']:.0f} tokens, and took {rate['before']:.0f}."
    corpus = [source.path for source in config.corpus]
    card = new_card("expand", public_settings(config, models), models, [note], data=corpus, new_tokens=added)
    return card.updated(new_tokens=added) if config.transplant else card


def _wanted_init(config: ExpandConfig) -> str:
    """The init that the settings name, or else the best one for them."""
    if config.init:
        return config.init
    if config.donor:
        return "omp"
    return "calibrated" if config.corpus and (config.add or config.words) else "mean"


def _check_init(config: ExpandConfig, model: "Model") -> None:
    name = _wanted_init(config)
    with Problems() as problems:
        if name in _INITS_THAT_READ_THE_CORPUS and not config.corpus:
            problems.add(f"The init `{name}` has no `corpus` to read.", "Give one, or set `init` to mean.")
        if config.init_tokens and name not in _INITS_THAT_RUN_THE_MODEL:
            cause = f"`init_tokens` has no effect on the init `{name}`, which runs no model."
            problems.add(cause, "Leave it out, or set `init` to calibrated or distill.")
        if name == "omp" and not config.donor:
            problems.add("The init `omp` has no `donor`.", "Name a model whose tokenizer has the new language.")
        elif name == "omp" and config.donor:
            with problems.checking():
                _check_donor(config.donor, model)
        elif config.donor and not config.transplant:
            problems.add(f"The init `{name}` has no use for a `donor`.", "Leave it out, or set `init` to omp.")
        if config.init in _INITS_THAT_RUN_THE_MODEL:
            _open_to_run(model, name)


def _check_donor(reference: str, model: "Model") -> None:
    from graft.models.lookup import open_model
    from graft.models.tokenizer.reader import load_backend
    from graft.tokenizer.init.embeddings import resizable_layout
    from graft.tokenizer.init.omp import anchors

    donor = open_model(reference)
    resizable_layout(donor)
    anchors(load_backend(model), donor)


def _choose_init(config: ExpandConfig, model: "Model") -> tuple[str, "Init"]:
    """Returns the init that will run, with its name. The default falls back to `mean` if the model cannot be run."""
    from graft.models.lookup import open_model
    from graft.tokenizer.init.focus import focus
    from graft.tokenizer.init.mean import mean
    from graft.tokenizer.init.omp import omp

    name = _wanted_init(config)
    if name == "mean":
        return name, mean
    if name == "focus":
        return name, partial(focus, seed=config.seed)
    if name == "omp":
        return name, partial(omp, donor=open_model(str(config.donor)))
    try:
        decoder = _open_to_run(model, name)
    except InputError as error:  # only the default gets here: `_check_init` has refused an init that was named
        warn(f"{error.cause} The new embeddings start at `mean` instead, which needs more training.")
        return "mean", mean
    return name, partial(_init_by_running, name, decoder, config)


def _init_by_running(
    name: str, decoder: "StoredDecoder", config: ExpandConfig, matrices: "EmbeddingMatrices", mapping: "VocabMapping"
) -> "NewEmbeddings":
    from graft.trainer.hardware import temporary_env

    with temporary_env():  # importing JAX sets environment variables
        from graft.trainer.embedding_init.calibrated import calibrated
        from graft.trainer.embedding_init.distill import distill

        run = distill if name == "distill" else calibrated
        return run(matrices, mapping, decoder, config.init_tokens, config.seed)


def _open_to_run(model: "Model", name: str) -> "StoredDecoder":
    from graft.models.decoder import open_decoder

    try:
        return open_decoder(model)
    except InputError as error:
        cause = f"The init `{name}` runs the model, and graft cannot run this one. {error.joined().cause}"
        raise InputError(cause, "Set `init` to mean, focus or omp.") from None
