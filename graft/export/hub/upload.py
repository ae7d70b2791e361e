"""Uploads an export to a private repository on the Hub, as one commit, and never over what others put there."""

import io
import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import BadRequestError
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.core.storage import Json, is_local, list_tree
from graft.export.hub.repository import (
    FORMAT,
    RECORD,
    STARTING_FILES,
    TITLE,
    Contents,
    check_repository,
    explaining,
    public_refusal,
    read_contents,
    retrying,
)

MAX_FILE_BYTES = 500_000_000_000

_FACTS = ("format", "dtype", "bytes", "advice")  # of a result, which the record keeps. It holds no local path.


@dataclass(frozen=True)
class Upload:
    """A repository holds one export under each `label`. `job` is a digest of its settings."""

    repository: str
    label: str
    job: str

    def reserve(self) -> None:
        """Creates the repository, which is the only sure test of the right to."""
        if (contents := check_repository(self.repository)) is None:
            with explaining(self.repository):
                retrying(lambda: HfApi().create_repo(self.repository, private=True, exist_ok=True))
            contents = check_repository(self.repository)
        if contents and contents.exports.get(self.label, {}).get("job", self.job) != self.job:
            cause = f"hf://{self.repository} holds an export ({self.label}) of another model, or with other settings."
            raise InputError(cause, "Undo the change, or choose a new repository.")

    def finished(self, source: str) -> Json | None:
        """The result, if this version of the source is there already. Else checks that its files may be replaced."""
        with explaining(self.repository):
            contents = read_contents(self.repository)
        earlier = contents.exports.get(self.label, {"source": None, "files": []})
        if earlier["source"] == source and contents.by_graft.keys() >= set(earlier["files"]):
            return {key: earlier[key] for key in (*_FACTS, "files")}
        self._writable(contents, earlier["files"])
        return None

    def send(self, folder: UPath, source: str, result: Json) -> Json:
        """The library tries each transfer again by itself, but not the commit."""
        note(f"Uploading to hf://{self.repository}.")
        facts = {key: result[key] for key in _FACTS}
        entry = {"job": self.job, "source": source, **facts}
        names = list_tree(folder).keys() - {RECORD}
        with explaining(self.repository):
            try:
                sent = retrying(lambda: self._commit(folder, names, entry))
            except ValueError as error:
                if not isinstance(error.__cause__, BadRequestError):  # as the library reports a bad model card
                    raise
                warn(f"README.md is left out, since the Hub refuses it. {' '.join(str(error).split())}")
                sent = retrying(lambda: self._commit(folder, names - {"README.md"}, entry))
        return facts | {"files": sent}

    def _commit(self, folder: UPath, wanted: set[str], entry: Json) -> list[str]:
        contents = read_contents(self.repository)
        names = self._writable(contents, sorted(wanted))
        stale = [name for name in self._own(contents) if name not in names]
        exports = contents.exports | {self.label: entry | {"files": names}}
        record = json.dumps({"format": FORMAT, "exports": exports}, indent=2).encode()
        with ExitStack() as files:
            HfApi().create_commit(
                self.repository,
                [
                    *(CommitOperationAdd(name, _readable(folder / name, files)) for name in names),
                    *map(CommitOperationDelete, stale),
                    CommitOperationAdd(RECORD, record),
                ],
                commit_message=f"{TITLE}: {self.label}",
                parent_commit=contents.commit,  # so that it fails if anyone came between
            )
        return names

    def _own(self, contents: Contents) -> list[str]:
        return [name for name in contents.exports.get(self.label, {}).get("files", []) if contents.by_graft.get(name)]

    def _writable(self, contents: Contents, names: list[str]) -> list[str]:
        if not contents.private:
            raise public_refusal(self.repository)
        taken = contents.by_graft.keys() & set(names) - set(self._own(contents))
        if clashes := sorted(taken - STARTING_FILES):
            cause = f"{clashes[0]} in hf://{self.repository} is not as this export left it."
            raise InputError(cause, "Delete it there, or choose a new repository.")
        if "README.md" in taken:
            warn(f"hf://{self.repository} keeps its own README.md.")
        return [name for name in names if name not in taken]


def _readable(path: UPath, files: ExitStack) -> Path | BinaryIO:
    return Path(path.path) if is_local(path) else files.enter_context(io.BufferedReader(path.fs.open(path.path, "rb")))
