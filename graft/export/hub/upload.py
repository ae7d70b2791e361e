"""Uploads an export to a private repository on the Hub, as one commit, and never over what others put there."""

import io
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants
from huggingface_hub.errors import BadRequestError
from upath import UPath

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.output import Output
from graft.core.progress import note, warn
from graft.core.sizes import format_size
from graft.core.storage import Json, is_local, list_tree, locate, remove_tree
from graft.export.hub.repository import (
    EXPORTS_RECORD,
    RECORD,
    STARTING_FILES,
    TITLE,
    Contents,
    check_repository,
    public_refusal,
    read_contents,
    translate_hub_errors,
    with_retries,
)
from graft.export.local_paths import cleaned_files
from graft.export.plan import ExportPlan, Uploaded
from graft.models.card import CARD, CARD_RECORD

MAX_FILE_BYTES = 500_000_000_000

_RECORDED_KEYS = ("format", "dtype", "bytes", "advice")  # of a result. The record holds no local path
_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".gguf")


def check_file_size(plan: ExportPlan) -> None:
    if plan.largest_file > MAX_FILE_BYTES:
        cause = f"A file would have {format_size(plan.largest_file)}, and the Hub takes {format_size(MAX_FILE_BYTES)}."
        raise InputError(cause, "Choose a smaller --dtype, or --format hf, which is sharded.")


@dataclass(frozen=True)
class Upload:
    """One export in a repository, which holds one under each `label`. `job` is a digest of the export's settings."""

    repository: str
    label: str
    job: str

    def reserve(self, make_plan: Callable[[], ExportPlan]) -> None:
        """Creates the repository, which is the only sure test of the right to.

        `job` covers the model's path. If it differs, the plan tells whether the same model has only been moved.
        """
        if (contents := check_repository(self.repository)) is None:
            with translate_hub_errors(self.repository):
                with_retries(lambda: HfApi().create_repo(self.repository, private=True, exist_ok=True))
            contents = check_repository(self.repository)
        if contents and contents.exports.get(self.label, {}).get("job", self.job) != self.job:
            with suppress(InputError):  # a model that does not exist yet is not the one that was exported
                if self._holds(contents, make_plan()):
                    return
            cause = f"hf://{self.repository} holds an export ({self.label}) of another model, or with other settings."
            raise InputError(cause, "Undo the change, or choose a new repository.")

    def export_through(self, output: Output, plan: ExportPlan) -> Json:
        """Writes the export to `output`, and uploads it from there."""
        uploaded = self._finished(plan)
        result = plan.write(output)
        if not uploaded:
            self._send(output.path, plan, result)
        return result | {"hub": f"hf://{self.repository}"}

    def export_directly(self, plan: ExportPlan) -> Json:
        """Uploads the export. Its files wait in the Hub's cache folder until then, so that a failed upload resumes."""
        address = f"hf://{self.repository}"
        waiting = locate(constants.HF_ASSETS_CACHE) / "graft" / digest(self.repository, self.label)
        if result := self._finished(plan):
            note(f"{address} is already written.")
        else:
            name = self.repository.partition("/")[2].removesuffix(".gguf").removesuffix(".safetensors")
            output = Output(waiting / digest(self.job, plan.source) / name, "export")
            waiting.mkdir(mode=0o700, parents=True, exist_ok=True)  # the model may be private
            note(f"Writing to {output.path} first.")
            result = self._send(output.path, plan, plan.write(output))
        remove_tree(waiting)
        return result | {"model": address, "hub": address}

    def _finished(self, plan: ExportPlan) -> Json | None:
        """Returns the result if this version of the source is there already, or checks that it may be replaced."""
        with translate_hub_errors(self.repository):
            contents = read_contents(self.repository)
        earlier = contents.exports.get(self.label)
        names = earlier["files"] if earlier else []
        if earlier and contents.by_graft.keys() >= set(names) and self._holds(contents, plan):
            return {key: earlier[key] for key in (*_RECORDED_KEYS, "files")}
        self._writable(contents, names)
        return None

    def _holds(self, contents: Contents, plan: ExportPlan) -> bool:
        """Whether the export that is recorded under this label is the planned one."""
        earlier = contents.exports[self.label]
        if earlier["job"] != self.job and earlier["dtype"] != plan.dtype:
            return False
        uploaded = Uploaded(earlier["source"], {name: contents.sha256.get(name) for name in earlier["files"]})
        return uploaded.source == plan.source or plan.is_same_as(uploaded)

    def _send(self, folder: UPath, plan: ExportPlan, result: Json) -> Json:
        """Uploads the export's own files, and a model card. The library retries each transfer, but not the commit."""
        note(f"Uploading to hf://{self.repository}.")
        recorded = {key: result[key] for key in _RECORDED_KEYS}
        entry = {"job": self.job, "source": plan.source, **recorded}
        weights = {name for name in result["files"] if name.endswith(_WEIGHT_SUFFIXES)}
        names = list_tree(folder).keys() & {*weights, *plan.side_files, CARD, CARD_RECORD}
        with translate_hub_errors(self.repository):
            try:
                sent = with_retries(lambda: self._commit(folder, names, entry))
            except ValueError as error:
                if not isinstance(error.__cause__, BadRequestError):  # as the library reports a bad model card
                    raise
                cause = f"The Hub refuses the model card. {' '.join(str(error).split())}"
                raise InputError(cause, f"Correct the metadata at the top of {CARD}, or remove that file.") from None
        return recorded | {"files": sent}

    def _commit(self, folder: UPath, wanted: set[str], entry: Json) -> list[str]:
        contents = read_contents(self.repository)
        names = self._writable(contents, sorted(wanted))
        stale = [name for name in self._own(contents) if name not in names]
        exports = contents.exports | {self.label: entry | {"files": names}}
        record = json.dumps(EXPORTS_RECORD.versioned({"exports": exports}), indent=2).encode()
        cleaned = cleaned_files({name: folder / name for name in names})  # someone may have edited the folder
        with ExitStack() as files:
            HfApi().create_commit(
                self.repository,
                [
                    *(CommitOperationAdd(name, _readable(cleaned.get(name, folder / name), files)) for name in names),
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
        if clashes := sorted(taken - STARTING_FILES - {CARD_RECORD}):  # formats of one model share its card
            cause = f"{clashes[0]} in hf://{self.repository} is not as this export left it."
            raise InputError(cause, "Delete it there, or choose a new repository.")
        if CARD in taken and not contents.by_graft[CARD]:
            warn(f"hf://{self.repository} keeps its own README.md.")
        return [name for name in names if name not in taken]


def _readable(path: UPath | bytes, files: ExitStack) -> Path | bytes | BinaryIO:
    if isinstance(path, bytes):
        return path
    return Path(path.path) if is_local(path) else files.enter_context(io.BufferedReader(path.fs.open(path.path, "rb")))
