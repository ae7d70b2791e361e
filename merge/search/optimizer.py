"""Chooses the values to try, in rounds whose trials can run at once.

The rounds depend only on the settings and on the earlier losses. So a search resumes by replaying them, and tries the
same values on any number of hosts.
"""

from collections.abc import Generator, Mapping

import numpy as np

from graft.merge.search.ranges import Range, Values

Rounds = Generator[list[Values], list[float], None]  # it is sent the losses of the round that it has yielded

FIRST_GRID = (
    3 / 6,
    1 / 6,
    5 / 6,
    0,
    1,
    2 / 6,
    4 / 6,
)  # in an order that covers the range, however few trials there are
ZOOM_TRIALS = 4
SIGMA = 0.25  # CMA-ES's first step, as a share of each range


def rounds(numbers: Mapping[str, Range], seed: int, population: int | None) -> Rounds:
    """The first trial has each range's first value."""
    if len(numbers) == 1:
        [(name, only)] = numbers.items()
        return _zooming_grid(name, only)
    return _cma_es(numbers, seed, population)


def _zooming_grid(name: str, only: Range) -> Rounds:
    """Tries a grid, and then finer ones between the best value's neighbours. It ends when no value is left there."""
    losses: dict[float, float] = {}
    values = [only.first, *map(only.at, FIRST_GRID)]
    while values := [value for value in dict.fromkeys(values) if value not in losses]:
        losses |= zip(values, (yield [{name: value} for value in values]), strict=True)
        tried = sorted(losses)
        best = tried.index(min(losses, key=losses.__getitem__))
        neighbours = [tried[i] for i in (best - 1, best + 1) if 0 <= i < len(tried)]
        steps = ZOOM_TRIALS // len(neighbours) + 1
        between = (tried[best] + (end - tried[best]) * step / steps for step in range(1, steps) for end in neighbours)
        values = [only.at(only.share_of(value)) for value in between]


def _cma_es(numbers: Mapping[str, Range], seed: int, population: int | None) -> Rounds:
    """Hansen 2016, "The CMA evolution strategy: a tutorial", arXiv:1604.00772."""
    from cmaes import CMA

    mean = np.array([each.share_of(each.first) for each in numbers.values()])
    bounds = np.tile([0.0, 1.0], (len(numbers), 1))
    strategy = CMA(mean, SIGMA, bounds, seed=seed % 2**32, population_size=population)
    first = [{name: each.first for name, each in numbers.items()}]
    while True:
        points = [strategy.ask() for _ in range(strategy.population_size)]
        trials = [{name: each.at(x) for (name, each), x in zip(numbers.items(), p, strict=True)} for p in points]
        losses = yield [*first, *trials]
        strategy.tell(list(zip(points, losses[len(first) :], strict=True)))
        first = []
