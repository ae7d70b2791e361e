"""Writes a GGUF file, alone or in an output folder. It has its name only once it is whole."""

from upath import UPath

from graft.core.output import Output
from graft.core.progress import note
from graft.core.storage import Json, is_file, is_local, remove_tree
from graft.export.gguf.file import GgufFile
from graft.models.writing.destinations import check_file, check_room, pin, undone_by_overflow, whole_file, workspace_for
from graft.weights.dtypes import Overflow
from graft.weights.remote.parts import BucketFiles
from graft.weights.sources import open_source
from graft.weights.writer import DiskFiles


def write_gguf(output: Output, path: UPath, file: GgufFile, source: str, facts: Json, pins: Json) -> Json:
    """`path` is the output itself, or lies in it. `source` is a digest of the input."""
    result = {"model": str(path), "files": [path.name], "bytes": file.size, **facts}
    if path == output.path:
        _write_alone(path, workspace_for(path, output.command, output.settings), file, pins)
        return result
    output.check()
    if output.result and is_file(path):
        pin(output, source)
        return output.result
    check_room(output, file.size)
    with undone_by_overflow(output), output.claim():
        output.remember("pins", lambda: pins)
        output.reopen()
        _fill(path, file)
        output.record["remembered"]["input"] = source  # each attempt writes all of it, so none mixes two inputs
        return output.finish(result)


def _write_alone(path: UPath, workspace: Output, file: GgufFile, pins: Json) -> None:
    """No record stays beside it, so a file that is there already is compared instead."""
    if is_file(path) and _holds(path, file):
        note(f"{path} is already written.")
        remove_tree(workspace.path)
        return
    check_file(path, workspace)
    check_room(workspace, file.size)
    with undone_by_overflow(workspace), whole_file(path, workspace):
        workspace.remember("pins", lambda: pins)
        _fill(workspace.path / path.name, file)


def _fill(path: UPath, file: GgufFile) -> None:
    files = (DiskFiles if is_local(path) else BucketFiles)(path.parent, {path.name: file.size})
    files.create()
    try:
        for offset, data in file.contents():
            files.write(path.name, offset, data)
    except Overflow:
        files.discard()
        raise
    files.sync()
    files.finish()


def _holds(path: UPath, file: GgufFile) -> bool:
    stored = open_source(path)
    return stored.size == file.size and all(
        stored.read_bytes(offset, offset + len(data)) == bytes(data) for offset, data in file.contents()
    )
