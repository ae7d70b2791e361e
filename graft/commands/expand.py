"""`graft expand`: changes a model's vocabulary, and writes the model with rows for the new tokens."""

from functools import partial
from typing import TYPE_CHECKING

from upath import UPath

from graft.commands.inits import InitKeys, check_init, choose_init
from graft.core.corpus import check_corpus, find_files, format_of, read_plain_text
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import Output
from graft.core.storage import Json, Location, is_file
from graft.tokenizer.settings import VocabularyKeys

if TYPE_CHECKING:
    from graft.tokenizer.expansion import Expansion, Inputs


class ExpandConfig(VocabularyKeys, InitKeys):
    model: str


def check(config: ExpandConfig) -> None:
    from graft.models.lookup import open_model
    from graft.tokenizer.base import read_base
    from graft.tokenizer.expansion import check_model
    from graft.tokenizer.learn.listed import read_word_list

    with Problems() as problems:
        for source in config.corpus:
            with problems.checking():
                _check_text(source.path, source.text_field or config.text_field, sampled=config.sample < 1)
        for pattern in config.replay if config.valid is None else [*config.replay, config.valid]:
            with problems.checking():
                check_corpus(pattern, config.text_field)
        if config.words is not None:
            with problems.checking():
                read_word_list(config.words)
        if config.transplant and not config.donor:
            problems.add("`transplant` has no `donor`.", "Name the model whose tokenizer is to be taken.")
        elif config.transplant and config.donor:
            with problems.checking():
                read_base(open_model(config.donor))
        model = open_model(config.model)
        check_model(model, config)
        check_init(config, model)


def output(config: ExpandConfig, out: Location) -> Output:
    return Output(out, "expand", config.model_dump(mode="json"))


def expand(config: ExpandConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    from graft.models.lookup import open_model
    from graft.models.writing.destinations import check_room, pin
    from graft.tokenizer.identity import identify, is_unchanged

    folder = output(config, out)
    with Problems() as problems:
        with problems.checking():
            folder.check()
        check(config)
    inputs, model = _find_inputs(config), open_model(config.model)
    fingerprint = inputs.fingerprint()
    sources = {"base": config.model} | ({"donor": config.donor} if config.donor else {})
    if folder.result and is_file(folder.path / "config.json"):
        pin(folder, fingerprint)
        for role, name in sources.items():
            if (first := folder.record["remembered"].get(role)) and not is_unchanged(open_model(name), first):
                cause = f"{name} has changed since {folder.path} was made from it."
                raise InputError(cause, "Choose another output, or delete this one.")
        return folder.result
    check_room(folder, sum(tensor.nbytes for tensor in model.weights.tensors.values()))
    donor = config.donor and open_model(config.donor).pinned
    pinned = config.model_copy(update={"model": model.pinned, "donor": donor})
    identities = {role: identify(open_model(name)) for role, name in sources.items()}
    # The folder is claimed only after learning, so that a budget which proves too large can be lowered.
    [(_, expansion)] = hosts.spread(partial(_choose, inputs), [pinned])
    with folder.claim():
        folder.reopen()
        folder.forget()  # an unfinished run is written anew
        pin(folder, fingerprint)
        for role in identities:
            folder.remember(role, partial(identities.get, role))
        [(_, written)] = hosts.spread(partial(_write, folder.path, expansion), [pinned])
        named = {"model": str(folder.path), "base": pinned.model, "added": len(expansion.change.new_ids)}
        return folder.finish(named | written | expansion.report)


def _check_text(pattern: str, text_field: str, sampled: bool) -> None:
    """A sample reads a text file by lines, so it may be longer than a document."""
    if not sampled or not all(format_of(file)[0] is read_plain_text for file in find_files(pattern)):
        check_corpus(pattern, text_field)


def _find_inputs(config: ExpandConfig) -> "Inputs":
    from graft.tokenizer.expansion import Inputs
    from graft.tokenizer.learn.listed import read_word_list
    from graft.tokenizer.learn.words import Source

    def source(patterns: list[str], text_field: str = config.text_field, weight: float | None = None) -> Source:
        files = dict.fromkeys(file for pattern in patterns for file in find_files(pattern))
        return Source(list(files), text_field, weight)

    entries = [(entry.path, entry.text_field or config.text_field, entry.weight) for entry in config.corpus]
    if any(weight for _, _, weight in entries):
        corpus = [source([path], field, weight or 1) for path, field, weight in entries]
    else:  # files that read alike are one source, so that a sample can skip some of them whole
        fields = dict.fromkeys(field for _, field, _ in entries)
        corpus = [source([path for path, own, _ in entries if own == field], field) for field in fields]
    return Inputs(
        corpus,
        valid=source([config.valid]) if config.valid else None,
        replay=source(config.replay) if config.replay else None,
        words=read_word_list(config.words) if config.words else [],
    )


def _choose(inputs: "Inputs", config: ExpandConfig) -> "Expansion":
    from graft.models.lookup import open_model
    from graft.tokenizer.expansion import extend, transplant

    if config.transplant and config.donor:
        return transplant(open_model(config.model), open_model(config.donor), config, inputs)
    return extend(open_model(config.model), config, inputs, config.untie)


def _write(out: UPath, expansion: "Expansion", config: ExpandConfig) -> Json:
    from graft.models.lookup import open_model
    from graft.tokenizer.expansion import write

    model = open_model(config.model)
    name, init = choose_init(config, model)
    return {"vocab_size": write(model, out, expansion, init, config.untie), "init": name}
