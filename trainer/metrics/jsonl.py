"""OUT/metrics.jsonl. A bucket cannot append, so there new lines wait in segments until the file is written again."""

import json
import os
from collections.abc import Iterator

from upath import UPath

from graft.core.errors import InputError
from graft.core.output import PRIVATE
from graft.core.storage import Json, list_names, translate_storage_errors, write_whole

NAME = "metrics.jsonl"
SEGMENTS = f"{PRIVATE}/metrics"
SMALL_BYTES = 2_000_000  # a larger file is written again only when it has grown by GROWTH
GROWTH = 1.02


def read_metrics(out: UPath) -> list[Json]:
    """Every step logged so far, also while the run goes on or after it was killed."""
    return list(_lines(out))


class DiskLines:
    def __init__(self, out: UPath, step: int) -> None:
        _rewind(out, step)
        self.file = open((out / NAME).path, "ab")  # noqa: SIM115

    def write(self, line: Json) -> None:
        self.file.write(_encode(line))
        self.file.flush()

    def flush(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        with self.file:
            self.flush()


class BucketLines:
    def __init__(self, out: UPath, step: int) -> None:
        self.out = out
        self.text = _rewind(out, step)
        self.in_file = self.stored = len(self.text)
        self.segments: list[UPath] = []

    def write(self, line: Json) -> None:
        self.text += _encode(line)

    def flush(self) -> None:
        if len(self.text) < max(SMALL_BYTES, self.in_file + 1) or len(self.text) > self.in_file * GROWTH:
            self.close()
        elif len(self.text) > self.stored:
            segment = self.out / SEGMENTS / f"{self.stored:015}.jsonl"
            write_whole(segment, bytes(self.text[self.stored :]))
            self.segments.append(segment)
            self.stored = len(self.text)

    def close(self) -> None:
        if len(self.text) > self.in_file:
            _replace(self.out, self.text, self.segments)
            self.in_file = self.stored = len(self.text)
            self.segments = []


def _rewind(out: UPath, step: int) -> bytearray:
    """Leaves metrics.jsonl with the lines up to `step`, and returns them. What follows them is not even parsed."""
    text = bytearray()
    for line in _lines(out) if step else ():
        if line["step"] <= step:
            text += _encode(line)
        if line["step"] >= step:
            break
    _replace(out, text, _segments(out))
    return text


def _replace(out: UPath, text: bytearray, segments: list[UPath]) -> None:
    write_whole(out / NAME, bytes(text))
    for segment in reversed(segments):  # so that a reader meanwhile meets no gap
        with translate_storage_errors(segment):
            segment.fs.rm_file(segment.path)


def _segments(out: UPath) -> list[UPath]:
    return [out / SEGMENTS / name for name in sorted(list_names(out / SEGMENTS))]


def _lines(out: UPath) -> Iterator[Json]:
    last = -1
    for path in [out / NAME, *_segments(out)]:
        try:
            with translate_storage_errors(path):
                *whole, _torn = path.read_bytes().split(b"\n")
        except FileNotFoundError:
            continue
        for number, text in enumerate(whole, start=1):
            try:
                line = json.loads(text)
                new = line["step"] > last
            except (ValueError, TypeError, KeyError):
                raise InputError(f"{path}, line {number} is not a step's metrics.", "Remove that line.") from None
            if new:
                last = line["step"]
                yield line


def _encode(line: Json) -> bytes:
    return json.dumps(line).encode() + b"\n"
