"""Cuts a tensor into tiles, parts and blocks.

A *tile* is what a method sees at once, and fits the CPU's cache. A *part* is a run of tiles that one thread takes.
Statistics are added tile by tile within a part and then part by part. Both sizes follow from the plan alone, so
the output does not depend on hosts, threads or memory. A *block* is what is read at once, and changes no result.
"""

import math
from dataclasses import dataclass

from upath import UPath

from graft.core.storage import is_local
from graft.merge.engine.tensor_plan import TensorPlan

TILE_VALUES = 1 << 18  # over all inputs
PART_VALUES = 1 << 25  # over all inputs
MIN_PART_VALUES = 1 << 20  # of each input
MAX_PARTS = 512
BLOCK_VALUES = 1 << 20  # of each input, and at most PART_VALUES over all
MAX_MAPPING_THREADS = 8  # a process maps one block at a time, so more threads would queue
HISTOGRAM_BYTES = 4 << 16
PROGRAM_BYTES = 300 << 20  # Python and its libraries
UPLOAD_BYTES = 200 << 20  # what writing to a bucket holds


@dataclass(frozen=True)
class Tiling:
    """The number of values in a tensor, in each of its tiles, and in each of its parts."""

    size: int
    tile: int
    part: int

    @property
    def parts(self) -> int:
        return math.ceil(self.size / self.part)

    def span(self, part: int) -> tuple[int, int]:
        return part * self.part, min((part + 1) * self.part, self.size)


def tiling(plan: TensorPlan) -> Tiling:
    size, inputs = plan.output.size, len(plan.sources)
    unit = math.lcm(plan.method.unit(plan.output.shape), plan.output.row_size if plan.remaps_tokens else 1)
    if unit <= 1:  # an odd number of cache lines, so that the inputs' rows fall in different cache sets
        tile = (min(TILE_VALUES // inputs, 1 << 16) // 16 | 1) * 16
    else:
        tile = max(1, min(TILE_VALUES // inputs, 1 << 16) // unit) * unit
    parts = min(MAX_PARTS, math.ceil(size / max(PART_VALUES // inputs, MIN_PART_VALUES)))
    return Tiling(size, tile, tile * max(1, math.ceil(size / max(parts, 1) / tile)))


def max_passes(plan: TensorPlan) -> int:
    """Counts the passes that a tensor may need.

    Beyond the method's own, one compares the inputs, one finds the mean embedding, and one shares out
    equal values between parts.
    """
    may_tie = plan.method.histograms() > 0 and plan.method.passes() > 2 and tiling(plan).parts > 1
    return plan.method.passes() + sum([plan.keep_if_equal, plan.needs_mean_embedding, may_tie])


@dataclass(frozen=True)
class Resources:
    """What one host uses to merge a tensor."""

    threads: int
    block: int  # values of each input
    bytes: int  # what the process will need

    @property
    def may_map(self) -> bool:
        return self.threads <= MAX_MAPPING_THREADS


def choose_resources(plan: TensorPlan, memory: int, cores: int, out: UPath) -> Resources:
    """Chooses the most threads, then the largest blocks, that fit in `memory`: at least one thread and one tile."""
    inputs, tile = len(plan.sources), tiling(plan).tile
    tile_bytes = 4 * inputs * tile
    working = 4 * tile_bytes + 4 * inputs * plan.method.histograms() * HISTOGRAM_BYTES
    fixed = PROGRAM_BYTES + (0 if is_local(out) else UPLOAD_BYTES)
    spare = memory - fixed
    threads = max(1, min(cores, spare // (working + 4 * tile_bytes)))
    wanted = math.ceil(min(BLOCK_VALUES, PART_VALUES // inputs) / tile)
    tiles = max(1, min(wanted, (spare // threads - working) // tile_bytes))
    return Resources(threads, tiles * tile, fixed + threads * (working + tiles * tile_bytes))
