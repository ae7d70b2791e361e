"""Groups a decoder's layers into stacks, which the trainer stores as one array for each parameter and runs as loops.

Qwen3.5's 32 layers are a pattern of 3 delta nets and 1 attention layer, 8 times over: two stacks, of 24 and 8 layers.
A stack holds exactly the layers of one loop, so it is never cut or padded. Checkpoints are stored by stack, which makes
this grouping a part of their format.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from graft.models.architecture import Architecture, Layer

LAYER_PREFIX = "layers."


@dataclass(frozen=True)
class Stack:
    """Layers that are alike, except perhaps in their RoPE and their sliding window."""

    layers: tuple[int, ...]

    @property
    def prefix(self) -> str:
        """The start of its parameters' names."""
        return f"layers_from_{self.layers[0]}." if self.layers[0] else LAYER_PREFIX


@dataclass(frozen=True)
class Pattern:
    """Consecutive layers. Each repeat runs the next equal share of every stack in turn."""

    stacks: tuple[Stack, ...]
    repeats: int


@lru_cache(16)
def layer_patterns(architecture: Architecture) -> tuple[Pattern, ...]:
    """Returns the patterns that make up the layers, in order."""
    kinds = [_kind(layer) for layer in architecture.layers]
    runs = [tuple(run) for _, run in groupby(range(len(kinds)), kinds.__getitem__)]
    patterns = []
    while runs:
        period, repeats = _longest_repetition([(kinds[run[0]], len(run)) for run in runs])
        covered, runs = runs[: period * repeats], runs[period * repeats :]
        stacks = (Stack(sum(covered[place::period], ())) for place in range(period))
        patterns.append(Pattern(tuple(stacks), repeats))
    return tuple(patterns)


def layer_stacks(architecture: Architecture) -> list[Stack]:
    return [stack for pattern in layer_patterns(architecture) for stack in pattern.stacks]


def _kind(layer: Layer) -> Layer:
    if not layer.attention:
        return layer
    return replace(layer, attention=replace(layer.attention, rope=None, sliding_window=None))


def _longest_repetition(runs: list[tuple[Layer, int]]) -> tuple[int, int]:
    """Returns the period and the count of the repetition that covers most of the start, or (1, 1) if there is none."""
    best_period, best_repeats = 1, 1
    for period in range(2, len(runs) // 2 + 1):
        repeats = 1
        while runs[repeats * period : (repeats + 1) * period] == runs[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best_period * best_repeats:
            best_period, best_repeats = period, repeats
    return best_period, best_repeats
