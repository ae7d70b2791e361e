"""Packs requests for log-probabilities into sequences, in which a context that several share stands only once.

Requests that begin alike form a tree of tokens, laid out as `trainer/attention/tree.py` describes.
R sequences, B those of a batch, S their length, N the scored tokens of a sequence, E its targets.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graft.models.architecture import Architecture

LENGTH_MULTIPLE = 128
USUAL_LENGTH = 1024
MIN_SHARED = 16  # tokens that are worth joining two contexts for. Small trees fill sequences better


class Request(NamedTuple):
    """Asks for the log-probability of `continuation` after `context`. Neither is empty."""

    context: list[int]
    continuation: list[int]

    @property
    def inputs(self) -> list[int]:
        return self.context + self.continuation[:-1]

    @property
    def length(self) -> int:
        return len(self.context) + len(self.continuation) - 1


class Sequences(NamedTuple):
    tokens_BS: np.ndarray
    segments_BS: np.ndarray
    positions_BS: np.ndarray
    scored_BN: np.ndarray  # the places of the tokens that a target follows
    sources_BE: np.ndarray  # for each target, which of those it follows
    targets_BE: np.ndarray  # -1 for none


class LogProbs(NamedTuple):
    """For each request: the log-probability of its continuation, and whether greedy decoding would give it."""

    sums: np.ndarray
    is_greedy: np.ndarray


@dataclass(frozen=True)
class Packed:
    sequences: Sequences
    owners_RE: np.ndarray  # the request that each target belongs to
    requests: int
    bytes: int  # of the text, by which progress is shown

    def __len__(self) -> int:
        return len(self.owners_RE)

    @property
    def length(self) -> int:
        return self.sequences.tokens_BS.shape[1]

    def batches(self, shards: int, tokens_per_shard: int) -> Iterator[Sequences]:
        """Cuts the sequences into batches of one size, a multiple of `shards`. Copies of the last fill the last."""
        size = shards * max(1, min(tokens_per_shard // self.length, math.ceil(len(self) / shards)))
        for first in range(0, len(self), size):
            batch = Sequences(*(part.take(range(first, first + size), axis=0, mode="clip") for part in self.sequences))
            yield batch._replace(scored_BN=batch.scored_BN[:, : padded_size(int(batch.sources_BE.max()) + 1)])

    def log_probs(self, by_batch: Iterator[tuple[np.ndarray, np.ndarray]]) -> LogProbs:
        """Takes the results of its own batches from an iterator, and sums them by request."""
        sums, misses, done = np.zeros(self.requests), np.zeros(self.requests), 0
        while done < len(self):
            log_probs_BE, is_greedy_BE = next(by_batch)
            owners_BE = self.owners_RE[done : done + len(log_probs_BE)]
            used = np.nonzero(owners_BE >= 0)
            np.add.at(sums, owners_BE[used], log_probs_BE[used])
            np.add.at(misses, owners_BE[used], ~is_greedy_BE[used])
            done += len(owners_BE)
        return LogProbs(sums, misses == 0)


def padded_size(size: int, least: int = 64) -> int:
    """Rounds up to a multiple of `least` that is 2^n or 1.5 x 2^n, so that few shapes have to be compiled."""
    step = max(least, 1 << max(0, size.bit_length() - 2))
    return math.ceil(size / step) * step


def longrope_lengths(arch: Architecture) -> set[int]:
    """Returns the lengths past which longrope reads all of a text with other frequencies."""
    ropes = (attention.rope for attention in arch.attentions if attention.rope)
    return {rope.original_max_position_embeddings or 0 for rope in ropes if rope.rope_type == "longrope"}


def pack_shared(arch: Architecture, requests: Sequence[Request], size: int) -> Packed:
    """Packs requests that stand for `size` bytes, and shares as much among them as the model allows."""
    longest = max((request.length for request in requests), default=0)
    # A delta net's state cannot branch. With longrope, how a context is read depends on the length of what follows.
    branches = not arch.delta_nets and all(longest <= length for length in longrope_lengths(arch))
    return pack_requests(requests, size, branches)


def pack_requests(requests: Sequence[Request], size: int, branches: bool) -> Packed:
    """Packs requests into sequences of a length that suits them. Without `branches`, only equal inputs are shared."""
    longest = max((request.length for request in requests), default=1)
    room = 2 * longest if branches else longest  # for other items after a long shared context
    length = padded_size(max(USUAL_LENGTH, room), LENGTH_MULTIPLE)
    trees = _trees(requests, length, branches)
    sizes = [len(tree.tokens) for tree in trees]
    length = min(length, padded_size(max(1, sum(sizes)), LENGTH_MULTIPLE))

    laid_out = [_lay_out([trees[number] for number in row]) for row in first_fit(sizes, length)]
    scored, targets = (padded_size(max((len(row[part]) for row in laid_out), default=1)) for part in (3, 4))
    widths, fills = (length, length, length, scored, targets, targets, targets), (0, length, 0, 0, 0, -1, -1)
    arrays = [np.full((len(laid_out), width), fill, np.int32) for width, fill in zip(widths, fills, strict=True)]
    for number, parts in enumerate(laid_out):
        for array, part in zip(arrays, parts, strict=True):
            array[number, : len(part)] = part
    return Packed(Sequences(*arrays[:-1]), arrays[-1], len(requests), size)


def first_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Shares items out among sequences, largest first. Returns the numbers of each sequence's items."""
    free = np.full(2 * sum(sizes) // length + 1, length)  # at most one sequence ends up half empty
    rows: dict[int, list[int]] = {}
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        row = int(np.argmax(free >= sizes[number]))
        rows.setdefault(row, []).append(number)
        free[row] -= sizes[number]
    return list(rows.values())


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns the length of the longest common prefix."""
    low, high = 0, min(len(one), len(other))
    while low < high:  # comparing slices is far faster than a loop over the items
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)  # of the subtrees that end before the tree does
    path: list[int] = field(default_factory=list)  # the places of the latest request's inputs
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)

    def add(self, number: int, request: Request, shared: int) -> None:
        """Adds a request whose first `shared` inputs are those of the one before."""
        size, new = len(self.tokens), request.inputs[shared:]
        self.ends |= dict.fromkeys(self.path[shared:], size)
        self.path[shared:] = range(size, size + len(new))
        self.tokens += new
        self.positions += range(shared, len(self.path))
        self.sources += self.path[len(request.context) - 1 :]
        self.targets += request.continuation
        self.owners += [number] * len(request.continuation)


def _trees(requests: Sequence[Request], length: int, branches: bool) -> list[_Tree]:
    """Takes the requests in sorted order, in which those that begin alike are neighbours."""
    trees, before = list[_Tree](), list[int]()
    for number in sorted(range(len(requests)), key=lambda i: (requests[i].context, requests[i].continuation[:-1])):
        request, inputs = requests[number], requests[number].inputs
        shared = shared_length(before, inputs)
        joins = shared >= min(len(request.context), MIN_SHARED) if branches else inputs == before
        if not joins or len(trees[-1].tokens) + len(inputs) - shared > length:
            trees.append(_Tree())
            shared = 0
        trees[-1].add(number, request, shared)
        before = inputs
    return trees


def _lay_out(trees: list[_Tree]) -> list[np.ndarray]:
    """Returns one sequence's part of each array of `Sequences`, and the owners of its targets."""
    tokens, segments, positions, sources, targets, owners = (list[int]() for _ in range(6))
    for tree in trees:
        start, size = len(tokens), len(tree.tokens)
        tokens += tree.tokens
        segments += [start + tree.ends.get(place, size) for place in range(size)]
        positions += tree.positions
        sources += [start + place for place in tree.sources]
        targets += tree.targets
        owners += tree.owners
    parts = tokens, segments, positions, *np.unique(sources, return_inverse=True), targets, owners
    return [np.array(part, np.int32) for part in parts]
