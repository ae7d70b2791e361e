"""Reads the documents of some blocks. It checksums and counts them on the way, so that nothing is read twice."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from graft.core.errors import InputError
from graft.trainer.data.blocks import Entry, FileBlocks, read_blocks
from graft.trainer.data.held_out import HeldOut
from graft.trainer.data.sources import DataSource, Document, content_of

THREADS = 16
_READ_AHEAD_BYTES = 4 << 20
_SKIP = " To leave out such records, set `on_bad_record: skip`, which keeps what is tokenized."

Prepare = Callable[[Document, str], Any]  # it is given the record's place, and may refuse the record


@dataclass
class BlockFacts:
    """What was found in a block. `counts` has its `records`, and how many of them were left out for each reason."""

    hasher: Any = field(default_factory=xxhash.xxh3_64)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def checksum(self) -> int:
        return self.hasher.intdigest()


class BlockReader:
    """Yields each document to train on, with its block's number. A block's `facts` are whole once it is left."""

    def __init__(
        self,
        source: DataSource,
        files: Sequence[FileBlocks],
        held_out: HeldOut | None = None,
        prepare: Prepare = lambda document, where: document,
    ) -> None:
        self.source, self.files, self.held_out, self.prepare = source, files, held_out or HeldOut(), prepare
        self.facts = {number: BlockFacts() for blocks in files for number in blocks.numbers}
        self.first_error: InputError | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for blocks, entries in self._entries():
            for number, where, entry in entries:
                facts = self.facts[number]
                facts.counts["records"] += 1
                try:
                    if (document := self._kept(entry, where, facts)) is not None:
                        yield number, document
                except InputError as error:
                    facts.counts["malformed"] += 1
                    if self.source.on_bad_record != "skip":
                        error = self._first_error_in(blocks, number) or error
                        raise InputError(error.cause, error.mend + _SKIP) from None
                    self.first_error = self.first_error or self._first_error_in(blocks, number) or error

    def checksums(self) -> dict[int, int]:
        """Reads all the blocks, and returns their checksums."""
        deque(self, maxlen=0)
        return {number: facts.checksum for number, facts in self.facts.items()}

    @property
    def counts(self) -> Counter[str]:
        return sum((facts.counts for facts in self.facts.values()), Counter())

    def _kept(self, entry: Entry, where: str, facts: BlockFacts) -> Any:
        if isinstance(entry, InputError):
            raise entry
        if entry is None:
            facts.counts["empty"] += 1
            return None
        facts.hasher.update(content_of(entry) + b"\xff")
        if reason := self.held_out.reason(entry):
            facts.counts[reason] += 1
            return None
        return self.prepare(entry, where)

    def _first_error_in(self, blocks: FileBlocks, number: int) -> InputError | None:
        """Reads a block again, this time counting the lines before it."""
        for _, where, entry in read_blocks(replace(blocks, numbers=[number]), self.source, count_lines=True):
            try:
                self._kept(entry, where, BlockFacts())
            except InputError as error:
                return error
        return None

    def _entries(self) -> Iterator[tuple[FileBlocks, Iterable[tuple[int, str, Entry]]]]:
        """Small parts of remote files are fetched side by side, since each costs several round trips."""
        ahead: deque[tuple[FileBlocks, Future[list[tuple[int, str, Entry]]]]] = deque()
        with ThreadPoolExecutor(THREADS) as pool:
            for blocks in self.files:
                size = min(blocks.file.size or math.inf, len(blocks.numbers) * blocks.block_bytes)
                is_fetched = "://" in blocks.file.path and size <= _READ_AHEAD_BYTES
                while len(ahead) >= (THREADS if is_fetched else 1):
                    earlier, entries = ahead.popleft()
                    yield earlier, entries.result()
                if is_fetched:
                    ahead.append((blocks, pool.submit(list, read_blocks(blocks, self.source))))
                else:
                    yield blocks, read_blocks(blocks, self.source)
            yield from ((blocks, entries.result()) for blocks, entries in ahead)


def check_bad_share(source: DataSource, counts: Counter[str], example: str | None) -> None:
    """Refuses a source with more malformed records than `max_bad_share`."""
    if counts["malformed"] > math.ceil(source.max_bad_share * counts["records"]):
        cause = f"{counts['malformed']:,} of the {counts['records']:,} records read from {source.path} are malformed."
        fix = f"Check `format` and `text_field`, or raise `max_bad_share` from {source.max_bad_share:g}."
        raise InputError(f"{cause} The first: {example}" if example else cause, fix)
