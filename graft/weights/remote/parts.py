"""Files in a bucket, which has no write at an offset: hosts upload parts, and one host composes them at the end.

A part is `.graft/parts/FILE/ATTEMPT-STAMP-OFFSET-RANDOM`. Where parts overlap the later attempt wins, and within an
attempt the later stamp, so nothing that a stale host still uploads can replace newer work.
"""

import heapq
import itertools
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from upath import UPath

from graft.core.errors import JobError
from graft.core.output import PRIVATE
from graft.core.records import RecordFormat
from graft.core.storage import is_file, is_folder, remove_tree, translate_storage_errors
from graft.weights.remote.compose import THREADS, Piece, abort_unfinished, compose

ATTEMPT_RECORD = RecordFormat("record of uploaded parts")
BUFFER_BYTES = 16 << 20  # the client copies it several times on its way out


class BucketFiles:
    def __init__(self, out: UPath, sizes: dict[str, int], attempt: int | None = None) -> None:
        self.out, self.sizes, self.attempt = out, sizes, attempt
        self.folder = out / PRIVATE / "parts"
        self.buffer: list[tuple[str, int, bytes]] = []
        self.buffered = self.stamp = 0
        self.buffering, self.uploading = threading.Lock(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketFiles, (self.out, self.sizes, self.attempt)

    def has_begun(self, name: str) -> bool:
        return is_folder(self.folder / name)

    def create(self) -> None:
        # From the clock, because the record goes with the parts, and a stale host can outlive both.
        self.attempt = max(time.time_ns(), self._latest_attempt() + 1)
        ATTEMPT_RECORD.write(self.folder / "attempt.json", {"attempt": self.attempt})
        for name in self.sizes:
            if is_file(final := self.out / name):  # an earlier attempt got as far as `finish`
                with translate_storage_errors(final):
                    size = final.fs.size(final.path)
                    compose(self._new_part(name, 0), [Piece(final.path, size, 0, size)], self.folder)
                    final.fs.rm_file(final.path)

    def write(self, name: str, offset: int, data: memoryview) -> None:
        for at in range(0, len(data), BUFFER_BYTES):
            copy = bytes(data[at : at + BUFFER_BYTES])
            with self.buffering:
                self.buffer.append((name, offset + at, copy))
                self.buffered += len(copy)
            if self.buffered >= BUFFER_BYTES:
                self._upload(BUFFER_BYTES)

    def sync(self) -> None:
        self._upload(1)

    def _upload(self, least: int) -> None:
        """Uploads the buffer once it holds `least` bytes, while other threads fill it. A failure loses no write."""
        with self.uploading:
            with self.buffering:
                if self.buffered < least:
                    return
                writes, taken, self.buffered = list(self.buffer), self.buffered, 0
            try:
                self.attempt = self.attempt or self._latest_attempt()
                parts = [(self._new_part(name, offset).path, run) for name, offset, run in _runs(writes)]
                with translate_storage_errors(self.out), ThreadPoolExecutor(THREADS) as pool:
                    list(pool.map(lambda part: self.out.fs.pipe_file(part[0], b"".join(part[1])), parts))
            except BaseException:
                with self.buffering:
                    self.buffered += taken
                raise
            with self.buffering:
                del self.buffer[: len(writes)]

    def finish(self) -> None:
        latest = self._latest_attempt()
        if self.attempt not in (None, latest):
            raise JobError(f"Another graft has taken over {self.out}.", "Let that one finish.")
        with translate_storage_errors(self.out):
            for name, pieces in {name: self._pieces(name) for name in self.sizes}.items():
                compose(self.out / name, pieces, self.folder)
        self.discard()

    def discard(self) -> None:
        with translate_storage_errors(self.out):
            abort_unfinished(self.out, [*self.sizes, f"{PRIVATE}/parts"])
        remove_tree(self.folder)

    def _latest_attempt(self) -> int:
        return ATTEMPT_RECORD.read(self.folder / "attempt.json").get("attempt", 0)

    def _new_part(self, name: str, offset: int) -> UPath:
        self.stamp = max(time.time_ns(), self.stamp + 1)
        return self.folder / name / f"{self.attempt:020d}-{self.stamp:020d}-{offset}-{uuid.uuid4().hex[:8]}"

    def _pieces(self, name: str) -> list[Piece]:
        found = self.out.fs.find((self.folder / name).path, detail=True)
        parts = [(path, int(path.rsplit("-", 2)[1]), found[path]["size"]) for path in sorted(found)]
        pieces, position = [], 0
        for layer, start, stop in uppermost([(at, min(at + size, self.sizes[name])) for _, at, size in parts]):
            if start > position:
                break
            path, offset, size = parts[layer]
            pieces.append(Piece(path, size, start - offset, stop - offset))
            position = stop
        if position < self.sizes[name]:
            cause = f"No part in {self.folder} holds byte {position:,} of {name}."
            raise JobError(cause, "If parts were deleted, choose another folder or delete this one, and start again.")
        return pieces


def uppermost(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Resolves overlapping (start, stop) spans, of which later ones win. Returns (index, start, stop) in order."""
    waiting = sorted(range(len(spans)), key=lambda index: -spans[index][0])
    covering: list[int] = []  # a heap of negated indexes
    visible: list[tuple[int, int, int]] = []
    for start, stop in itertools.pairwise(sorted({edge for span in spans for edge in span})):
        while waiting and spans[waiting[-1]][0] <= start:
            heapq.heappush(covering, -waiting.pop())
        while covering and spans[-covering[0]][1] <= start:
            heapq.heappop(covering)
        if covering:
            continued = visible and visible[-1][0] == -covering[0]
            visible.append((-covering[0], visible.pop()[1] if continued else start, stop))
    return visible


def _runs(writes: list[tuple[str, int, bytes]]) -> Iterator[tuple[str, int, list[memoryview]]]:
    """Joins writes that touch, whatever order they came in."""
    by_file: dict[str, list[tuple[int, bytes]]] = defaultdict(list)
    for name, offset, data in writes:
        by_file[name].append((offset, data))
    for name, layers in by_file.items():
        runs: list[tuple[str, int, list[memoryview]]] = []
        position = -1
        for layer, start, stop in uppermost([(offset, offset + len(data)) for offset, data in layers]):
            if start != position:
                runs.append((name, start, []))
            offset, data = layers[layer]
            runs[-1][2].append(memoryview(data)[start - offset : stop - offset])
            position = stop
        yield from runs
