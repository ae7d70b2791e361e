"""A job's log, in `OUT/.graft/log/`. A bucket has no append, so each writer rewrites a short segment of its own."""

import json
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from upath import UPath

from graft.core.output import PRIVATE
from graft.core.progress import Message
from graft.core.storage import Json, is_local, list_names, translate_storage_errors, write_whole
from graft.launch.environment import redact_secrets

SEGMENT_BYTES = 64_000
_SUFFIX = ".v1.jsonl"


@dataclass(frozen=True)
class LogLine:
    text: str
    kind: Literal["note", "warning", "error"] = "note"
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, message: Message) -> "LogLine":
        return cls(message.text, "warning" if message.warning else "note")

    @classmethod
    def from_json(cls, stored: Json) -> "LogLine":
        return cls(stored["text"], stored["kind"], stored["time"])

    def to_json(self) -> Json:
        return {"text": self.text, "kind": self.kind, "time": self.time}

    def __str__(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        return f"{when}  {self.text}" if self.kind == "note" else f"{when}  {self.kind}: {self.text}"


class LogWriter:
    def __init__(self, out: UPath) -> None:
        self._folder, self._pending = out / PRIVATE / "log", deque[LogLine]()
        self._name, self._segment, self._stored = uuid.uuid4().hex, b"", 0

    def add(self, line: LogLine) -> None:
        self._pending.append(line)

    def flush(self) -> None:
        if self._stored == len(self._segment) >= SEGMENT_BYTES:
            self._name, self._segment, self._stored = uuid.uuid4().hex, b"", 0
        while self._pending:
            self._segment += f"{json.dumps(redact_secrets(self._pending.popleft().to_json()))}\n".encode()
        if self._stored < len(self._segment):
            write_whole(self._folder / f"{self._name}{_SUFFIX}", self._segment)
            self._stored = len(self._segment)


class LogReader:
    def __init__(self, out: UPath) -> None:
        self._folder, self._read = out / PRIVATE / "log", dict[str, int]()

    def skip_to_end(self) -> "LogReader":
        self._read = self._sizes()
        return self

    def new_lines(self) -> list[LogLine]:
        """Returns the lines that all writers have added since the last call, in order of time."""
        with translate_storage_errors(self._folder):
            grown = [file for file, size in self._sizes().items() if size > self._read.get(file, 0)]
            segments = {file: self._folder.fs.cat_file(file) for file in grown}
        records = [record for file, data in segments.items() for record in data[self._read.get(file, 0) :].splitlines()]
        self._read |= {file: len(data) for file, data in segments.items()}
        return sorted((LogLine.from_json(json.loads(record)) for record in records), key=lambda line: line.time)

    def _sizes(self) -> dict[str, int]:
        if is_local(self._folder):
            files = [self._folder / name for name in list_names(self._folder) if name.endswith(_SUFFIX)]
            return {file.path: file.stat().st_size for file in files}
        with translate_storage_errors(self._folder):
            found = self._folder.fs.find(self._folder.path, detail=True)
        return {file: entry["size"] for file, entry in found.items() if file.endswith(_SUFFIX)}
