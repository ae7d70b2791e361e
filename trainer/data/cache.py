"""The token cache. A block is tokenized once, when a run first needs it. docs/formats.md gives the format."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash
from upath import UPath

from graft.core.corpus_files import CorpusFile, look_at
from graft.core.errors import InputError
from graft.core.hosts import Hosts
from graft.core.privacy import allowed_mode, restrict
from graft.core.progress import progress
from graft.core.storage import (
    Json,
    is_local,
    read_json,
    refuse_linked_folders,
    require_room,
    translate_storage_errors,
    write_json,
)
from graft.trainer.data.blocks import FileBlocks
from graft.trainer.data.encoders import Encoder
from graft.trainer.data.held_out import HeldOut
from graft.trainer.data.pins import HUB, PUT_BACK, Pin
from graft.trainer.data.reading import THREADS, BlockReader, check_bad_share
from graft.trainer.data.tokens import (
    INDEX,
    PART_TOKENS,
    TOKEN,
    TokenizedSource,
    TokenPart,
    cache_key,
    part_name,
    stored_words,
    tokenizer_key,
    write_part,
)

FORMAT = 3
TASK_BYTES = 64 << 20
ROOM_FIX = "Make room, lower the budget, or set `token_cache` to a folder on another disk."


class _Cached(NamedTuple):
    """A block's tokens in a pack, which is the folder that one task wrote."""

    pack: str
    start: int
    tokens: int
    checksum: int
    stamp: int  # of the file that it was read from
    counts: dict[str, int]


@dataclass(frozen=True)
class _Task:
    cache: UPath
    pack: str
    files: list[FileBlocks]
    encoder: Encoder
    held_out: HeldOut


class SourceCache:
    """What the cache holds of one source, for one encoder and one choice of held-out documents."""

    def __init__(self, cache: UPath, pin: Pin, encoder: Encoder, held_out: HeldOut) -> None:
        self.cache, self.pin, self.encoder, self.held_out = cache, pin, encoder, held_out
        selection = (sorted(held_out.hashes), held_out.fraction)
        key = cache_key(pin.content, pin.source.reading, encoder.key, selection)
        self.name = f"v{FORMAT}/{tokenizer_key(encoder.tokenizer)}/{key}"
        self._parts: dict[str, list[int]] = {}  # the tokens in each part of each pack
        self._blocks: dict[int, list[_Cached]] = {}
        self._first_error: str | None = None
        for pack, index in self._read_indexes():
            self._add(pack, index)

    def tokenized(self, tokens: float, hosts: Hosts) -> TokenizedSource:
        """Returns the fewest rounds that hold this many tokens, or all. It tokenizes what the cache lacks."""
        blocks, count = self.pin.blocks, self.pin.blocks.rounds[0]
        found: list[_Cached] = []
        tokens_per_byte = 0.0
        while True:
            found += self._find_or_tokenize(blocks.order[len(found) : count].tolist(), tokens_per_byte, hosts)
            self._check_records(found)
            ends = [0, *accumulate(each.tokens for each in found)]
            if ends[-1] >= tokens or count == len(blocks.order):
                enough = next((end for end in blocks.rounds if end <= count and ends[end] >= tokens), count)
                return self._assemble(found[:enough])
            tokens_per_byte = ends[-1] / blocks.bytes_of_first(count)
            # A poor estimate must not cost much, so it aims low, and is made again from what it has given.
            size = 0.9 * tokens / tokens_per_byte if tokens_per_byte else 2 * blocks.bytes_of_first(count)
            wanted = max(count + 1, min(blocks.covering(size), math.inf if tokens == math.inf else 64 * count))
            count = next(end for end in blocks.rounds if end >= wanted)

    def _find_or_tokenize(self, numbers: list[int], tokens_per_byte: float, hosts: Hosts) -> list[_Cached]:
        pin = self.pin
        for number in numbers:
            stamp = _stamp(pin.files[pin.blocks.file_of[number]])
            for each in self._blocks.get(number, ()):
                if each.stamp == stamp:
                    pin.checksums.setdefault(number, each.checksum)
        pin.learn(number for number in numbers if number in self._blocks)  # as for a copy of the corpus
        if missing := [number for number in numbers if not self._usable(number)]:
            size = int(pin.blocks.bytes[missing].sum())
            require_room(self.cache, int(size * tokens_per_byte * TOKEN.itemsize), ROOM_FIX)
            self._keep_private(create=True)
            tasks = list(self._tasks(missing, size / hosts.count))
            with progress("tokenizing", size, "bytes") as bar:
                for done, index in hosts.spread(_tokenize, tasks):
                    self._add(tasks[done].pack, index)
                    pin.confirm({number: checksum for number, _, checksum, *_ in index["blocks"]})
                    bar.advance(int(pin.blocks.bytes[[block[0] for block in index["blocks"]]].sum()))
        self._keep_private()  # the corpus may have become private since it was tokenized
        return list(filter(None, map(self._usable, numbers)))

    def _usable(self, number: int) -> _Cached | None:
        return next(
            (each for each in self._blocks.get(number, ()) if each.checksum == self.pin.checksums.get(number)), None
        )

    def _tasks(self, numbers: list[int], share: float) -> Iterator[_Task]:
        """Cuts the work. A file that cannot seek is cut only to give each host its `share`, as each part rereads it."""
        blocks, task, size = self.pin.blocks, list[int](), 0
        for number in sorted(numbers):
            file = blocks.file_of[number]
            is_cheap = not task or blocks.can_seek[file] or file != blocks.file_of[task[-1]]
            if size >= (min(TASK_BYTES, share) if is_cheap else share):
                yield self._task(task)
                task, size = [], 0
            task.append(number)
            size += blocks.bytes[number]
        yield self._task(task)

    def _task(self, numbers: list[int]) -> _Task:
        files = list(self.pin.blocks.by_file(numbers))
        pack = f"{self.name}/{cache_key(numbers, [each.file.stamp for each in files])}"
        return _Task(self.cache, pack, files, self.encoder, self.held_out)

    def _add(self, pack: str, index: Json) -> None:
        self._parts[pack], start = index["parts"], 0
        self._first_error = self._first_error or index.get("first_error")
        for number, tokens, checksum, stamp, counts in index.get("blocks", ()):
            self._blocks.setdefault(number, []).append(_Cached(pack, start, tokens, checksum, stamp, counts))
            start += tokens

    def _read_indexes(self) -> Iterator[tuple[str, Json]]:
        """Yields the packs that are intact. One whose index or part is lost or cut short holds nothing."""
        folder = self.cache / self.name
        with translate_storage_errors(folder):
            listing = folder.fs.find(folder.path, detail=True)
        sizes = {"/".join(path.split("/")[-2:]): details["size"] for path, details in listing.items()}
        packs = sorted(name.partition("/")[0] for name in sizes if name.endswith(f"/{INDEX}"))

        def read(pack: str) -> Json | None:
            with suppress(InputError, KeyError):
                index = read_json(folder / pack / INDEX)
                expected = (stored_words(tokens) * TOKEN.itemsize for tokens in index["parts"])
                if all(sizes[f"{pack}/{part_name(number)}"] == size for number, size in enumerate(expected)):
                    return index
            return None

        with ThreadPoolExecutor(THREADS) as pool:
            indexes = zip(packs, pool.map(read, packs), strict=True)
            yield from ((f"{self.name}/{pack}", index) for pack, index in indexes if index)

    def _check_records(self, found: Sequence[_Cached]) -> None:
        source, counts = self.pin.source, _total(found)
        if counts["malformed"] and source.on_bad_record != "skip":  # another run has skipped them
            raise InputError(self._first_error or source.path, "Correct it, or set `on_bad_record: skip`.")
        check_bad_share(source, counts, self._first_error)

    def _assemble(self, found: Sequence[_Cached]) -> TokenizedSource:
        spans = [each for each in found if each.tokens]
        if not spans:
            raise nothing_to_train_on(self.encoder, _total(found))
        parts, offsets, pack_starts = [], [0], {}
        for pack in sorted({each.pack for each in spans}):
            pack_starts[pack] = offsets[-1]
            for number, tokens in enumerate(self._parts[pack]):
                parts.append(TokenPart(f"{pack}/{part_name(number)}", pack))
                offsets.append(offsets[-1] + tokens)
        ends, rounds = [0, *accumulate(each.tokens for each in found)], self.pin.blocks.rounds
        return TokenizedSource(
            self.pin.source.path,
            self.cache,
            tuple(parts),
            tuple(offsets),
            span_starts=tuple(pack_starts[each.pack] + each.start for each in spans),
            span_offsets=(0, *accumulate(each.tokens for each in spans)),
            round_ends=tuple(ends[end] for end in rounds[:-1] if end <= len(found)),
            is_whole=len(found) == rounds[-1],
            counts=_total(found),
        )

    def _keep_private(self, create: bool = False) -> None:
        """Makes the tokens no more readable than their text, which they decode to."""
        folder = self.cache / self.name
        if create and is_local(folder):
            refuse_linked_folders(folder / INDEX)
            folder.mkdir(parents=True, exist_ok=True)
        restrict(folder, allowed_mode(self.pin.private_files, self.cache))


def nothing_to_train_on(encoder: Encoder, counts: Counter[str]) -> InputError:
    """Explains why none of a source's documents is left."""
    source = encoder.source
    if counts["without_answer"]:
        return InputError(f"No answer of {source.path} begins within a sequence.", "Raise `sequence_length`.")
    if counts["short"]:
        cause = f"{source.path} has no document of {source.min_document_tokens:,} tokens or more."
        return InputError(cause, "Lower `min_document_tokens`, or give a corpus with longer documents.")
    if counts["in_valid"] or counts["held_out"]:
        fix = "Give `valid` other text than `data`, or hold out a part with a small `valid_fraction`."
        return InputError(f"Every document of {source.path} is held out, so none is left to train on.", fix)
    if source.format == "chat":
        return InputError(f"{source.path} holds no answers.", "Give conversations in which the assistant speaks.")
    return InputError(f"{source.path} holds no text.", "Give a corpus with at least one document.")


def _total(found: Sequence[_Cached]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in found:
        counts.update(each.counts)
    return counts


def _stamp(file: CorpusFile) -> int:
    return xxhash.xxh3_64_intdigest(file.stamp.encode())


def _tokenize(task: _Task) -> Json:
    """Writes a pack. Its index is written after each part, so an interrupted task keeps its finished blocks."""
    reader = BlockReader(task.encoder.source, task.files, task.held_out, task.encoder.prepare)
    stamps = {number: _stamp(blocks.file) for blocks in task.files for number in blocks.numbers}
    tokens_in, counts = Counter[int](), {number: Counter[str]() for number in stamps}
    parts: list[int] = []
    held: list[np.ndarray] = []

    def commit(before: float) -> Json:
        if any(map(len, held)):
            write_part(task.cache, f"{task.pack}/{part_name(len(parts))}", np.concatenate(held))
            parts.append(sum(map(len, held)))
        held.clear()
        ended = ((number, facts) for number, facts in reader.facts.items() if number < before)
        blocks = [[n, tokens_in[n], facts.checksum, stamps[n], facts.counts + counts[n]] for n, facts in ended]
        index = {"parts": parts, "blocks": blocks, "first_error": reader.first_error and reader.first_error.cause}
        write_json(task.cache / task.pack / INDEX, index, indent=None)
        return index

    _require_same_sizes(task.files)
    size = 0
    with progress("text", len(stamps), "blocks") as bar:  # the main bar may stand still for minutes
        places = {number: place for place, number in enumerate(stamps)}
        for number, tokens, happened in task.encoder.encode(reader):
            if size >= PART_TOKENS:
                commit(before=number)
                size = 0
            held.append(tokens)
            size, tokens_in[number] = size + len(tokens), tokens_in[number] + len(tokens)
            counts[number].update(happened)
            if places[number] > bar.done:
                bar.advance(places[number] - bar.done)
        bar.advance(bar.total - bar.done)
    return commit(before=math.inf)


def _require_same_sizes(files: Sequence[FileBlocks]) -> None:
    def check(file: CorpusFile) -> None:
        with suppress(FileNotFoundError):
            if file.path.startswith(HUB) or look_at(file.path).size == file.size:  # a commit cannot change
                return
        raise InputError(f"{file.path} has changed since this run started, or a host cannot see it.", PUT_BACK)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(check, (blocks.file for blocks in files)))
