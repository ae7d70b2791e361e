"""Fetches remote bytes in large blocks, ahead of the reader, and keeps them in bounded space on the local disk."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from functools import cache
from typing import TYPE_CHECKING, Protocol

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.sizes import format_size, parse_size

if TYPE_CHECKING:
    from multiprocessing.pool import AsyncResult

BLOCK_BYTES = 8 << 20
BLOCKS_AHEAD = 2
CONNECTIONS = 8
PREFETCH_SLOTS = 512
DEFAULT_BYTES = 32_000_000_000
LIMIT_VARIABLE = "GRAFT_MAX_SCRATCH"  # in bytes. A back end sets it for a host that may not fill the disk that it sees

Key = tuple[str, str, int, int]  # a file's location and version, and a block's start and stop


class Fetchable(Protocol):
    """A remote file in one version."""

    @property
    def location(self) -> str: ...

    @property
    def version(self) -> str: ...

    def fetch(self, start: int, stop: int) -> bytes: ...


def scratch_bytes() -> int:
    """Returns the space that this process may use for remote weights, in the temporary folder."""
    wanted = _wanted_bytes()
    return min(wanted, int(os.environ.get(LIMIT_VARIABLE) or wanted))


def _wanted_bytes() -> int:
    if not (setting := os.environ.get("GRAFT_SCRATCH")):
        return min(DEFAULT_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
    try:
        return parse_size(setting)
    except ValueError as error:
        raise InputError(f"GRAFT_SCRATCH: {error}.", "Correct it, or unset it.") from None


class Scratch:
    """An LRU cache of blocks, in the slots of one temporary file that ends with the process."""

    def __init__(self, size: int) -> None:
        from multiprocessing.pool import ThreadPool  # unlike an executor's, its queue does not delay an exit

        self.capacity = max(1, size // BLOCK_BYTES)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.pool = ThreadPool(CONNECTIONS)
        weakref.finalize(self, self.pool.terminate)
        self.lock = threading.Lock()
        self.slots: OrderedDict[Key, int] = OrderedDict()
        self.pending: dict[Key, AsyncResult[bytes]] = {}
        self.shares: dict[tuple[str, str, range], list[range]] = {}  # the parts of a span that this process will read
        self.unused = list(reversed(range(self.capacity)))
        self.fetched = self.served = 0
        self.warned = False

    def read_exactly(self, source: Fetchable, offset: int, out: memoryview) -> None:
        """Fetches these bytes and no others, and keeps none."""

        def fill(at: int) -> None:
            piece = out[at : at + BLOCK_BYTES]
            piece[:] = source.fetch(offset + at, offset + at + len(piece))

        self.pool.map(fill, range(0, len(out), BLOCK_BYTES), chunksize=1)

    def prefetch(self, source: Fetchable, within: range, share: range) -> None:
        """Starts to fetch `share`, a part of `within`. Later reads in that part fetch nothing outside it.

        In a small scratch space nothing is fetched early, since it would push out what is still being read.
        """
        with self.lock:
            if share != within and share not in (shares := self.shares.setdefault(_span_key(source, within), [])):
                shares.append(share)
            if share and self.capacity >= PREFETCH_SLOTS:
                stop = min(share.start + BLOCK_BYTES, share.stop)
                self._request(source, (source.location, source.version, share.start, stop))

    def read(self, source: Fetchable, within: range, offset: int, out: memoryview) -> None:
        """Reads through the cache, and prefetches. Blocks stay inside `within`: another host may read the rest."""
        shares = self.shares.get(_span_key(source, within), [])
        within = next((each for each in shares if each.start <= offset <= each.stop - len(out)), within)
        while out:
            skip = (offset - within.start) % BLOCK_BYTES
            starts = range(offset - skip, within.stop, BLOCK_BYTES)[: 1 if skip else 1 + BLOCKS_AHEAD]
            keys = [(source.location, source.version, at, min(at + BLOCK_BYTES, within.stop)) for at in starts]
            piece = out[: BLOCK_BYTES - skip]
            with self.lock:
                arriving, *_ = [self._request(source, key) for key in keys]
                self.served += len(piece)
                if not arriving:
                    self.slots.move_to_end(keys[0])
                    self.file.seek(self.slots[keys[0]] * BLOCK_BYTES + skip)
                    self.file.readinto(piece)
            if arriving:
                piece[:] = memoryview(arriving.get())[skip : skip + len(piece)]
            offset, out = offset + len(piece), out[len(piece) :]

    def _request(self, source: Fetchable, key: Key) -> "AsyncResult[bytes] | None":
        if key not in self.slots and key not in self.pending:
            self.pending[key] = self.pool.apply_async(self._fetch, (source, key))
        return self.pending.get(key)

    def _fetch(self, source: Fetchable, key: Key) -> bytes:
        try:
            data = source.fetch(*key[2:])
            with self.lock:
                self._keep(key, data)
            return data
        finally:
            with self.lock:
                del self.pending[key]

    def _keep(self, key: Key, data: bytes) -> None:
        if not self.unused:
            self.unused.append(self.slots.popitem(last=False)[1])
        self.file.seek(self.unused[-1] * BLOCK_BYTES)
        self.file.write(data)
        self.file.flush()
        self.slots[key] = self.unused.pop()
        self.fetched += len(data)
        if self.fetched > 4 * (self.served + self.capacity * BLOCK_BYTES) and not self.warned:
            self.warned = True
            warn(
                f"{format_size(self.capacity * BLOCK_BYTES)} of scratch space is too little for this many remote "
                "models, so bytes are fetched many times. Raise GRAFT_SCRATCH, or set TMPDIR to a larger disk."
            )


def _span_key(source: Fetchable, span: range) -> tuple[str, str, range]:
    return source.location, source.version, span


@cache
def _shared() -> Scratch:
    return Scratch(scratch_bytes())


_starting = threading.Lock()


def scratch() -> Scratch:
    with _starting:
        return _shared()
