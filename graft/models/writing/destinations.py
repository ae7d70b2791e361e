"""Runs a write plan as a job, into an output folder or one file. Neither looks complete before it is. Both resume."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from pydantic import BaseModel
from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.fingerprint import Change, Fingerprint, combine, compare, digest, require_unchanged
from graft.core.output import Output
from graft.core.progress import note
from graft.core.storage import (
    Json,
    Location,
    is_file,
    is_folder,
    is_local,
    list_names,
    locate,
    remove_tree,
    replace_file,
    require_room,
    translate_storage_errors,
)
from graft.models.adapted import WithAdapter
from graft.models.card import CARD, CARD_RECORD, Card
from graft.models.fingerprint import fingerprint_model
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.output import ModelOutput
from graft.models.shards import joined_name
from graft.models.writing import version_1
from graft.models.writing.cards import card_of_copy
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.copying import blocks, copy_weights
from graft.models.writing.folder import file_digest, finish_folder, shard_sizes
from graft.models.writing.plan import FolderPlan, WritePlan
from graft.models.writing.side_files import is_for_readers, note_left_behind
from graft.weights.dtypes import Overflow
from graft.weights.reader import PICKLED_SUFFIXES
from graft.weights.remote.compose import Piece, compose
from graft.weights.sources import open_source
from graft.weights.writer import Writer

SUFFIX = ".safetensors"
PROGRESS_FILE = "written.json"


@dataclass(frozen=True)
class Input:
    """What a job reads, for comparison with what an earlier attempt read."""

    name: str
    fingerprint: Fingerprint
    digest_in_version_1: Callable[[], str | None]  # what that version of the job record holds in its place


def safetensors_output(out: Location, command: str, config: BaseModel) -> ModelOutput:
    """Returns the output of a command that writes safetensors, and refuses a name that suggests another format."""
    output = ModelOutput(out, command, config)
    if output.path.name.endswith((".gguf", *PICKLED_SUFFIXES)):
        cause = f"{command} writes only safetensors, but {output.path.name} is named like another format."
        raise InputError(cause, f"Name a folder or a {SUFFIX} file. For GGUF, use `graft export --format gguf`.")
    return output


def is_one_file(output: Output) -> bool:
    return output.path.name.endswith((SUFFIX, ".gguf"))


def result_without_inputs(output: ModelOutput) -> Json | None:
    """Returns the result of a finished folder whose input is gone. While the input is there, the job compares it."""
    if is_one_file(output) or not is_complete(output.path):
        return None
    output.check()
    if all(is_file(locate(file)) for file in output.input_files()):
        return None
    output.check_inputs()
    return output.result


def open_input(reference: str, output: Output, problems: Problems) -> Model:
    """Checks the output, and opens the model at the Hub commit that an earlier attempt read, if there was one."""
    pins: Json = {}
    with problems.checking():
        job = workspace_for(output.path, output) if is_one_file(output) else output
        job.check()
        pins = job.remembered.get("pins", {})
    return open_model(pins.get(reference, reference))


def hub_pins(*models: Model | None) -> Json:
    """Returns the commit of each model that is on the Hub, for `open_input` to find."""
    return {model.name: model.pinned for model in models if model and model.on_hub}


def write_model(output: Output, folder: FolderPlan, pins: Json, details: Json | None = None) -> Json:
    """Writes a folder, or only the weights if the output is named like a file. The result includes `details`."""
    if is_one_file(output):
        return write_file(output.path, output, folder.plans[0], pins) | (details or {})
    return write_folder(output, folder, pins, details)


def write_folder(output: Output, folder: FolderPlan, pins: Json, details: Json | None = None) -> Json:
    """Writes a folder, unless it is finished already. Returns the job's result, which includes `details`."""
    writers = [plan.writer(output.path) for plan in folder.plans]
    source = _input_of(folder, writers)
    output.check()
    if output.result and is_complete(output.path):
        check_input(output, source)
        return output.result | (details or {})
    shards = shard_sizes(output.path, writers)
    check_room(output, sum(shards.values()))
    with undone_by_overflow(output, writers), output.claim():
        output.remember("pins", lambda: pins)
        pin_input(output, source)
        output.reopen()
        if folder.source:
            note_left_behind(folder.source, folder.files)
        if folder.cleaned:
            note(f"Local paths are removed from {', '.join(folder.cleaned)}.")
        copy_weights(output.path, folder.plans, writers, output.private / PROGRESS_FILE)
        card, check = _missing_card(folder, output.command), not folder.may_mismatch
        files = finish_folder(output.path, writers, folder.files | folder.cleaned, card=card, check=check)
        return mark_complete(output, _result(output.path, folder.plans, shards, files) | (details or {}))


def write_file(out: UPath, job: Output, plan: WritePlan, pins: Json) -> Json:
    """Writes one safetensors file. No record stays beside it, so a file that is there already is compared instead."""
    plan = replace(plan, stem=out.name.removesuffix(SUFFIX), folder="", count=1)
    workspace = workspace_for(out, job)
    writer = plan.writer(workspace.path)
    shards = shard_sizes(workspace.path, [writer])
    result = _result(out, [plan], shards, list(shards))
    if is_file(out) and _holds(out, plan, writer):
        note(f"{out} is already written.")
        remove_tree(workspace.path)  # of a run that was killed at its very end
        return result
    if any(name != out.name and joined_name(name) == out.name for name in list_names(out.parent)):
        cause = f"{out} would lie beside shards of the same name, and loaders would differ on which to read."
        raise InputError(cause, "Choose another name or folder.")
    with undone_by_overflow(workspace, [writer]), whole_file(out, workspace, result["bytes"], pins):
        pin_input(workspace, _input_of(FolderPlan([plan]), [writer]))
        copy_weights(workspace.path, [plan], [writer], workspace.private / PROGRESS_FILE)
        finish_folder(workspace.path, [writer], {})
    return result


def workspace_for(out: UPath, job: Output) -> ModelOutput:
    """Returns the hidden folder beside the file `out`, in which `job` writes it."""
    return ModelOutput(out.parent / f".{out.name}.graft", job.command, job.config)


@contextmanager
def whole_file(out: UPath, workspace: ModelOutput, size: int, pins: Json) -> Iterator[None]:
    """Claims the workspace. The block writes a file with the name of `out` in it, which then moves into place."""
    _check_absent(out)
    workspace.check()
    check_room(workspace, size)
    with workspace.claim():
        workspace.remember("pins", lambda: pins)
        yield
        _check_absent(out)
        written = workspace.path / out.name
        workspace.keep_private(written)
        if is_local(out):
            replace_file(written.path, out.path)
        else:
            with translate_storage_errors(out):
                compose(out, [Piece(written.path, size, 0, size)], workspace.private)
    remove_tree(workspace.path)


def check_input(output: Output, now: Input) -> None:
    """Refuses an input that has changed since an earlier attempt read it."""
    stored = output.remembered.get("input")
    change = Change.SAME if stored is None else compare(stored, now.fingerprint, now.digest_in_version_1)
    require_unchanged({now.name: change}, output.path)


def pin_input(output: Output, now: Input) -> None:
    """Remembers the input of a claimed output, so that the output never mixes two versions of it."""
    check_input(output, now)
    output.replace("input", now.fingerprint.to_json())


def check_room(output: Output, needed: int) -> None:
    """Checks the free space before a new job. One that resumes has taken some of it already."""
    if not output.record:
        require_room(output.path, needed)


@contextmanager
def undone_by_overflow(output: Output, writers: Sequence[Writer] = ()) -> Iterator[None]:
    """Removes a job that meets a value that it cannot write. It can never finish, and the next one needs its place."""
    try:
        yield
    except Overflow:
        for writer in writers:
            writer.discard()
        remove_tree(output.private)
        if is_local(output.path):
            for folder in [*(writer.out for writer in writers), output.path]:
                with suppress(OSError):
                    os.rmdir(folder.path)
        raise


def _missing_card(folder: FolderPlan, command: str) -> Card | None:
    """Returns a card for a model that brings no README.md along. `reshard` adds none to a model that had none."""
    if folder.source is None or "" not in folder.configs or CARD in folder.files:
        return None
    is_mere_copy = command == "reshard" and not isinstance(folder.source, WithAdapter)
    return None if is_mere_copy and CARD_RECORD not in folder.files else card_of_copy(folder.source, command)


def _check_absent(out: UPath) -> None:
    if is_file(out) or is_folder(out):
        raise InputError(f"{out} exists, and graft overwrites nothing.", "Choose another name, or delete it.")


def _holds(out: UPath, plan: WritePlan, writer: Writer) -> bool:
    """Tells whether the file has exactly the bytes that the plan would write."""
    file, [(start, header)] = open_source(out), writer.shards.values()
    if file.size != header.file_size or file.read_bytes(0, len(start)) != start:
        return False
    places = ((block, writer.place(block.tensor.name, block.start)[1]) for block in blocks(plan, writer))
    return all(file.read_bytes(at, at + block.nbytes) == block.read().tobytes() for block, at in places)


def _input_of(folder: FolderPlan, writers: Sequence[Writer]) -> Input:
    """Fingerprints the weights, the layout of the new shards, and the side files that a loader reads."""
    models = [model for plan in folder.plans for model in plan.inputs]
    headers = [start.hex() for writer in writers for start, _ in writer.shards.values()]
    files = [name + file_digest(file) for name, file in folder.files.items() if not is_for_readers(name)]

    def digest_in_version_1() -> str:
        weights = (plan.weights.fingerprint for plan in folder.plans)
        return digest(*weights, *headers, *map(file_digest, version_1.pinned_files(folder).values()))

    fingerprint = combine(*map(fingerprint_model, models), digest(*headers, *files))
    return Input((folder.source or models[0]).name, fingerprint, digest_in_version_1)


def _result(out: UPath, plans: Sequence[WritePlan], shards: dict[str, int], files: list[str]) -> Json:
    tensors = sum(len(plan.copies) for plan in plans)
    return {"model": str(out), "tensors": tensors, "bytes": sum(shards.values()), "shards": shards, "files": files}
