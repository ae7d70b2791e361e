"""A source's files as they were when a run began, with the checksums of the blocks that the run has read."""

import gzip
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from upath import UPath

from graft.core.corpus import check_kinds
from graft.core.corpus_files import CorpusFile, kind_of, list_corpus, look_at, one_of_each_access
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.records import RecordFormat
from graft.core.redaction import redact
from graft.core.storage import translate_storage_errors, write_whole
from graft.trainer.data.blocks import Blocks
from graft.trainer.data.reading import BlockReader
from graft.trainer.data.sources import DataSource

PIN = RecordFormat("list of a source's files")
PUT_BACK = "Put the original back to resume, or start again in another folder."
HUB = "hf://"
_NAMED_FILES = 10  # of those that are gone or changed


@dataclass
class Pin:
    source: DataSource
    files: list[CorpusFile]
    checksums: dict[int, int] = field(default_factory=dict)  # by block. Each holds for its file's present stamp

    @staticmethod
    def of(source: DataSource) -> "Pin":
        """Lists a source's files, and reads none of them."""
        files = list_corpus(source.path, "train")
        check_kinds(file.path for file in files)
        return Pin(source, files)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.files, self.source)

    @cached_property
    def sizes(self) -> str:
        """A digest of the files' sizes and kinds, which decide the order of the blocks."""
        return digest(*(f"{file.size} {kind_of(file.path)}" for file in self.files))

    @cached_property
    def private_files(self) -> list[str]:
        """A few files that are together as private as all."""
        return one_of_each_access(self.files)

    @property
    def content(self) -> str:
        """A digest by which the source is recognized anywhere: of its sizes, and of the text of its first round."""
        first = self.blocks.order[: self.blocks.rounds[0]].tolist()
        self.learn(first)
        return digest(self.sizes, *(str(self.checksums[number]) for number in first))

    def learn(self, numbers: Iterable[int]) -> None:
        """Reads the checksums of those of the blocks that have none yet."""
        self.checksums |= self._read(number for number in numbers if number not in self.checksums)

    def confirm(self, checksums: dict[int, int]) -> None:
        """Notes the checksums of blocks that were just read. They must be those of any earlier reading."""
        changed = (number for number, value in checksums.items() if self.checksums.setdefault(number, value) != value)
        _refuse([f"{self.files[index].path} has changed" for index in sorted({*self.blocks.file_of[list(changed)]})])

    def found_again(self, source: DataSource, allow_gone: bool = False) -> "Pin":
        """Finds the files where the source now points. Files that were added are ignored.

        What the run has read of a file is read again if the file has another stamp, as after a copy.
        """
        present: list[CorpusFile] = []
        if not (source.path.startswith(HUB) and self.files[0].path.startswith(HUB)):  # it stays at the pinned commit
            with suppress(InputError):  # the files that are gone are named below
                present = list_corpus(source.path, "train")
        by_path, files, faults = {file.path: file for file in present}, [], []
        paths = present_paths([file.path for file in self.files], list(by_path))
        for old, path in zip(self.files, paths, strict=True):
            try:
                files.append(by_path.get(path) or (old if path.startswith(HUB) else look_at(path)))
            except FileNotFoundError:
                files.append(old)
                faults += [] if allow_gone else [f"{path} is gone"]
            if (files[-1].size, kind_of(path)) != (old.size, kind_of(old.path)):
                faults.append(f"{path} has changed")
                files[-1] = old
        pin = Pin(source, files, dict(self.checksums))
        touched = {index for index, old in enumerate(self.files) if files[index].stamp != old.stamp}
        with Problems() as problems:
            with problems.checking():
                pin.confirm(pin._read(number for number in self.checksums if pin.blocks.file_of[number] in touched))
            _refuse(faults)
        return pin

    def save(self, path: UPath) -> None:
        root = os.path.commonprefix([file.path for file in self.files]).partition("?")[0]  # noqa: RUF071
        root = root[: root.rfind("/") + 1]
        names = (file.path.removeprefix(root) for file in self.files)
        stored = {
            "root": redact(root),
            "names": [redact(root + name).removeprefix(redact(root)) if "://" in root else name for name in names],
            "sizes": [file.size for file in self.files],
            "stamps": [file.stamp for file in self.files],
            "checksums": list(self.checksums.items()),
        }
        write_whole(path, gzip.compress(json.dumps(PIN.versioned(stored)).encode(), 1, mtime=0))

    @staticmethod
    def load(path: UPath, source: DataSource) -> "Pin | None":
        """Returns None if the file is gone or damaged."""
        try:
            with translate_storage_errors(path):
                data = path.read_bytes()
            stored = PIN.migrate(json.loads(gzip.decompress(data)), path)
        except (OSError, EOFError, ValueError):
            return None
        paths = (stored["root"] + name for name in stored["names"])
        return Pin(source, list(map(CorpusFile, paths, stored["sizes"], stored["stamps"])), dict(stored["checksums"]))

    def _read(self, numbers: Iterable[int]) -> dict[int, int]:
        lenient = self.source.model_copy(update={"on_bad_record": "skip"})  # it is for tokenizing to refuse them
        return BlockReader(lenient, list(self.blocks.by_file(numbers))).checksums()


def present_paths(pinned: Sequence[str], found: Sequence[str]) -> list[str]:
    """Pairs pinned files with those that a source names now: by path, or else by position, or else by name."""
    by_path = {redact(path) if "://" in path else path: path for path in found}
    stored = [redact(path) if "://" in path else path for path in pinned]
    if any(path in by_path for path in stored):
        return [by_path.get(key, path) for key, path in zip(stored, pinned, strict=True)]
    if len(found) == len(pinned):
        return list(found)
    by_name = defaultdict(list)
    for path in reversed(found):
        by_name[os.path.basename(path)].append(path)
    return [(by_name[os.path.basename(path)] or [path]).pop() for path in pinned]


def _refuse(faults: list[str]) -> None:
    with Problems() as problems:
        for fault in faults[:_NAMED_FILES]:
            problems.add(f"{fault} since this run started.", PUT_BACK)
        if len(faults) > _NAMED_FILES:
            problems.add(f"{len(faults) - _NAMED_FILES:,} more files are gone or have changed.", PUT_BACK)
