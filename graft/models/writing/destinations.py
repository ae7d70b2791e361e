"""Writes drafts to an output folder or to one file. Neither looks complete before it is, and both resume."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.output import Output
from graft.core.progress import note
from graft.core.storage import (
    Json,
    Location,
    is_file,
    is_folder,
    is_local,
    list_names,
    remove_tree,
    replace_file,
    require_room,
    translate_storage_errors,
    write_whole,
)
from graft.models.folder import SIDE_FILES, Model
from graft.models.lookup import open_model
from graft.models.shards import PIPELINE_INDEX, joined_name
from graft.models.writing.copying import blocks, fill
from graft.models.writing.draft import Draft, FolderDraft
from graft.models.writing.side_files import Files, content
from graft.weights.dtypes import Overflow
from graft.weights.reader import PICKLED_SUFFIXES, digest
from graft.weights.remote.compose import Piece, compose
from graft.weights.sources import open_source
from graft.weights.writer import Writer

SUFFIX = ".safetensors"


def safetensors_output(out: Location, command: str, settings: Json) -> Output:
    output = Output(out, command, settings)
    if output.path.name.endswith((".gguf", *PICKLED_SUFFIXES)):
        mend = f"Name a folder or a {SUFFIX} file. For GGUF, use `graft export --format gguf`."
        raise InputError(f"{command} writes only safetensors, and {output.path.name} would say otherwise.", mend)
    return output


def is_one_file(output: Output) -> bool:
    return output.path.name.endswith((SUFFIX, ".gguf"))


def reopen(reference: str, output: Output, problems: Problems) -> Model:
    """Checks the output, and opens the model at the Hub commit that an earlier attempt read, if there was one."""
    record: Json = {}
    with problems.checking():
        place = workspace_for(output.path, output.command, output.settings) if is_one_file(output) else output
        place.check()
        record = place.record
    return open_model(record.get("remembered", {}).get("pins", {}).get(reference, reference))


def write_model(
    output: Output, model: Model, folder: FolderDraft, facts: Json | None = None, also_read: Model | None = None
) -> Json:
    """Writes a folder, or only the weights if the output's name is a file's."""
    pins = {each.name: each.pinned for each in (model, also_read) if each and each.on_hub}
    if is_one_file(output):
        return write_file(output.path, output.command, output.settings, folder.drafts[0], pins) | (facts or {})
    return write_folder(output, folder, facts, pins=pins)


def write_folder(output: Output, folder: FolderDraft, facts: Json | None = None, pins: Json | None = None) -> Json:
    """Returns the job's result, which holds `facts`."""
    writers = [draft.writer(output.path) for draft in folder.drafts]
    source = _identity(folder.drafts, writers, folder.files)
    output.check()
    if output.result and all(is_file(output.path / name) for name in output.result["files"]):
        pin(output, source)
        return output.result
    check_room(output, _size(writers))
    # Loaders know a folder by its config, and a pipeline by its index.
    names = sorted(folder.files, key=lambda name: (name == PIPELINE_INDEX, name.rpartition("/")[2] == "config.json"))
    with undone_by_overflow(output, writers), output.claim():
        output.remember("pins", lambda: pins or {})
        pin(output, source)
        output.reopen()
        fill(folder.drafts, writers, output.private / "written.json")
        for writer in writers:
            writer.finish()
        for name in names:
            write_whole(output.path / name, content(folder.files[name]))
        return output.finish(_result(output.path, folder.drafts, writers, names) | (facts or {}))


def write_file(out: UPath, command: str, settings: Json, draft: Draft, pins: Json | None = None) -> Json:
    """One safetensors file. No record stays beside it, so a file that is there already is compared instead."""
    draft = replace(draft, stem=out.name[: -len(SUFFIX)], folder="", count=1)
    workspace = workspace_for(out, command, settings)
    writer = draft.writer(workspace.path)
    if is_file(out) and _holds(out, draft, writer):
        note(f"{out} is already written.")
        remove_tree(workspace.path)  # of a run that was killed at its very end
        return _result(out, [draft], [writer])
    if any(name != out.name and joined_name(name) == out.name for name in list_names(out.parent)):
        cause = f"{out} would lie beside shards of the same name, and loaders would differ on which to read."
        raise InputError(cause, "Choose another name or folder.")
    check_file(out, workspace)
    check_room(workspace, _size([writer]))
    with undone_by_overflow(workspace, [writer]), whole_file(out, workspace):
        workspace.remember("pins", lambda: pins or {})
        pin(workspace, _identity([draft], [writer]))
        fill([draft], [writer], workspace.private / "written.json")
        writer.finish()
    return _result(out, [draft], [writer])


def workspace_for(out: UPath, command: str, settings: Json) -> Output:
    """The hidden folder beside the file `out`, in which it is written."""
    return Output(out.parent / f".{out.name}.graft", command, settings)


def check_file(out: UPath, workspace: Output) -> None:
    if is_file(out) or is_folder(out):
        raise InputError(f"{out} exists, and graft overwrites nothing.", "Choose another name, or delete it.")
    workspace.check()


@contextmanager
def whole_file(out: UPath, workspace: Output) -> Iterator[None]:
    """Claims the workspace. The block leaves a file named as `out` in it, which then moves into place."""
    with workspace.claim():
        yield
        check_file(out, workspace)
        written = workspace.path / out.name
        if is_local(out):
            replace_file(written.path, out.path)
        else:
            with translate_storage_errors(out):
                size = written.fs.size(written.path)
                compose(out, [Piece(written.path, size, 0, size)], workspace.private)
    remove_tree(workspace.path)


def _holds(out: UPath, draft: Draft, writer: Writer) -> bool:
    file, [(start, header)] = open_source(out), writer.shards.values()
    if file.size != header.file_size or file.read_bytes(0, len(start)) != start:
        return False
    places = ((block, writer.place(block.tensor.name, block.start)[1]) for block in blocks(draft, writer))
    return all(file.read_bytes(at, at + block.nbytes) == block.read().tobytes() for block, at in places)


def _identity(drafts: Sequence[Draft], writers: Sequence[Writer], files: Files | None = None) -> str:
    headers = (start.hex() for writer in writers for start, _ in writer.shards.values())
    needed = (file for name, file in (files or {}).items() if name.rpartition("/")[2] in ("config.json", *SIDE_FILES))
    hashes = (hashlib.sha256(content(file)).hexdigest() for file in needed)
    return digest(*(draft.weights.fingerprint for draft in drafts), *headers, *hashes)


def _size(writers: Sequence[Writer]) -> int:
    return sum(header.file_size for writer in writers for _, header in writer.shards.values())


def pin(output: Output, source: str) -> None:
    """So that no output mixes two versions of its input, of which `source` is a digest."""
    if output.remember("input", lambda: source) != source:
        cause = f"The input has changed since {output.path} was started."
        raise InputError(cause, "Choose another output, or delete this one.")


def check_room(output: Output, needed: int) -> None:
    if not output.record:
        require_room(output.path, needed)


@contextmanager
def undone_by_overflow(output: Output, writers: Sequence[Writer] = ()) -> Iterator[None]:
    """Such a job can never finish, so it leaves the place free for one with another type."""
    try:
        yield
    except Overflow:
        for writer in writers:
            writer.discard()
        remove_tree(output.private)
        for folder in [*(writer.out for writer in writers), output.path] if is_local(output.path) else ():
            with suppress(OSError):
                os.rmdir(folder.path)
        raise


def _result(out: UPath, drafts: Sequence[Draft], writers: Sequence[Writer], others: Sequence[str] = ()) -> Json:
    pairs = list(zip(drafts, writers, strict=True))
    shards = {f"{d.folder}/{n}".lstrip("/"): h.file_size for d, w in pairs for n, (_, h) in w.shards.items()}
    indexes = [f"{draft.folder}/{writer.index}".lstrip("/") for draft, writer in pairs if len(writer.shards) > 1]
    tensors, files = sum(len(draft.copies) for draft in drafts), [*shards, *indexes, *others]
    return {"model": str(out), "tensors": tensors, "bytes": sum(shards.values()), "shards": shards, "files": files}
