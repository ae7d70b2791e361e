"""Patterns such as `data/*.jsonl`, on a disk or far away."""

import glob
import os

from upath import UPath

from graft.core.storage import Location, is_file, is_folder, is_local, locate, translate_storage_errors


def is_pattern(location: Location) -> bool:
    """A name that exists is itself, whatever signs it holds."""
    return glob.has_magic(str(location)) and not is_file(path := locate(location)) and not is_folder(path)


def matches(pattern: Location) -> dict[str, bool]:
    """Whether each match is a folder, in a fixed order. As in a shell, * skips hidden names, like macOS's ._x."""
    if not is_local(path := locate(pattern)):
        return _remote_matches(path)
    # Not by `path`, which starts with the working directory, whose name may hold brackets.
    names = glob.glob(os.path.expanduser(str(pattern).removeprefix("file://")), recursive=True)
    return {name: os.path.isdir(name) for name in sorted(names)}


def _remote_matches(path: UPath) -> dict[str, bool]:
    with translate_storage_errors(path):
        found = path.fs.glob(path.path, detail=True)
    files = {path.with_segments(name): found[name]["type"] == "directory" for name in sorted(found)}
    return {str(file): kind for file, kind in files.items() if path.name.startswith(".") or file.name[:1] != "."}
