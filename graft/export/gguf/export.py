"""Exports one GGUF file for llama.cpp, alone or in an output folder. The file gets its name once it is complete."""

from dataclasses import replace

from upath import UPath

from graft.core.errors import Problems
from graft.core.fingerprint import combine, digest
from graft.core.output import Output
from graft.core.progress import note
from graft.core.storage import Json, is_file, remove_tree
from graft.export.gguf.card import card_keys
from graft.export.gguf.decoder import decoder_advice, decoder_keys, read_exportable
from graft.export.gguf.file import Encoding, GgufFile, parse_encoding
from graft.export.gguf.rope import GgufRope
from graft.export.gguf.targets import find_target
from graft.export.gguf.tensors import decoder_tensors, open_for_gguf, xielu_keys
from graft.export.gguf.vocabulary import name_for_tokenizer, vocabulary_keys
from graft.export.local_paths import cleaned_files
from graft.export.plan import ExportPlan, Uploaded, export_details, main_dtype
from graft.models.adapted import WithAdapter
from graft.models.card import CARD, Card
from graft.models.fingerprint import fingerprint_model
from graft.models.folder import Model
from graft.models.writing.cards import card_files, card_of_copy, write_side_file
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.destinations import (
    Input,
    check_input,
    check_room,
    hub_pins,
    is_one_file,
    undone_by_overflow,
    whole_file,
    workspace_for,
)
from graft.models.writing.folder import open_partial
from graft.models.writing.side_files import Files, content
from graft.weights.dtypes import Overflow
from graft.weights.sources import open_source


def plan_gguf(model: Model, dtype: str | None) -> ExportPlan:
    """Plans the export. Of a multimodal model it takes the text decoder."""
    with Problems() as problems:
        with problems.checking():
            encoding = parse_encoding(dtype) if dtype else None
        architecture = read_exportable(model)
        with problems.checking():
            keys = decoder_keys(architecture) | vocabulary_keys(model, architecture.vocab_size)
        decoder = open_for_gguf(model, architecture)
    keys |= xielu_keys(decoder)
    target, tensors = find_target(architecture), decoder_tensors(decoder)
    if not encoding:
        stored = (decoder.weights.tensors.get(tensor.source) for tensor in tensors)
        encoding = Encoding(main_dtype(filter(None, stored)).replace("F64", "F32"))
    card = card_of_copy(model, "export")
    file = GgufFile(target.name, keys, tensors, encoding, card_keys(card))
    divisors = [value for tensor in GgufRope(architecture, target).tensors().values() for value in tensor.tolist()]
    settings = digest(encoding.name, repr(keys), repr(divisors))
    details = export_details("gguf", encoding.name, decoder_advice(model, architecture))

    ending = f"-{encoding.name}.gguf"

    def is_same_as(uploaded: Uploaded) -> bool:
        return any(
            sha256 == each.sha256()
            for name, sha256 in uploaded.sha256.items()
            if name.endswith(ending)
            for each in _named(file, name.removesuffix(ending)).variants()
        )

    def write(output: Output) -> Json:
        stem = output.path.name.removesuffix(".gguf")
        named = _named(file, stem)
        path = output.path if is_one_file(output) else output.path / (stem + ending)
        result = {"model": str(path), "files": [path.name], "bytes": named.size, **details}
        if is_one_file(output):
            _write_alone(output, named, model)
            return result
        return _write_in_folder(output, path, named, model, settings, _card_files(model, card), result)

    source = digest(model.weights.fingerprint, settings)
    return ExportPlan(source, encoding.name, file.tensor_bytes, write, is_same_as=is_same_as)


def _named(file: GgufFile, name: str) -> GgufFile:
    name = name_for_tokenizer(name.encode(errors="replace").decode(), file.architecture, file.keys)
    return replace(file, keys={"general.name": name, **file.keys})


def _card_files(model: Model, card: Card) -> Files:
    """Returns the card that lies beside the file: the model's own README.md if it has one."""
    files: Files = {**card_files(card.updated(library=None))}
    if model.owns_folder and not isinstance(model, WithAdapter) and is_file(model.file(CARD)):
        files[CARD] = model.file(CARD)
    return files | cleaned_files(files)


def _write_in_folder(
    output: Output, path: UPath, file: GgufFile, model: Model, settings: str, card: Files, result: Json
) -> Json:
    def digest_in_version_1() -> str | None:
        """That digest cannot be computed from an Architecture, but an input that gives the same bytes is the same."""
        return output.remembered["input"] if _holds(path, file) else None

    source = Input(model.name, combine(fingerprint_model(model), settings), digest_in_version_1)
    output.check()
    if output.result and is_complete(output.path):
        check_input(output, source)
        return output.result
    check_room(output, file.size)
    with undone_by_overflow(output), output.claim():
        output.remember("pins", lambda: hub_pins(model))
        output.reopen()
        _fill(path, file)
        for name, text in card.items():
            write_side_file(output.path / name, content(text))
        output.replace("input", source.fingerprint.to_json())  # each attempt writes all, so none mixes two inputs
        return mark_complete(output, result)


def _write_alone(output: Output, file: GgufFile, model: Model) -> None:
    """Writes a file with no record beside it. A file that is there already is compared instead."""
    path, workspace = output.path, workspace_for(output.path, output)
    if is_file(path) and _holds(path, file):
        note(f"{path} is already written.")
        remove_tree(workspace.path)
        return
    with undone_by_overflow(workspace), whole_file(path, workspace, file.size, hub_pins(model)):
        _fill(workspace.path / path.name, file)


def _fill(path: UPath, file: GgufFile) -> None:
    partial = open_partial(path, file.size)
    try:
        for offset, data in file.contents():
            partial.write(path.name, offset, data)
    except Overflow:
        partial.discard()
        raise
    partial.sync()
    partial.finish()


def _holds(path: UPath, file: GgufFile) -> bool:
    """Tells whether `path` has exactly the file's bytes."""
    stored = open_source(path)
    return any(
        all(stored.read_bytes(offset, offset + len(data)) == bytes(data) for offset, data in each.contents())
        for each in file.variants()
        if each.size == stored.size
    )
