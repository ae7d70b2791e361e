"""A controller's part of the time account: the timeline in which it notes what it waits for."""

import time
from collections.abc import Iterator

NOT_RUNNING = "off"  # between two launches. That time is in no line.

Timeline = list[tuple[float, str]]  # each time at which another line began, and that line


def marked(timeline: Timeline, line: str) -> Timeline:
    """Returns the timeline with `line` in force from now on."""
    return timeline if timeline and timeline[-1][1] == line else [*timeline, (time.time(), line)]


def launch_timeline(earlier: Timeline, earlier_end: float, launched_at: float) -> Timeline:
    """Starts a launch's timeline. It keeps the earlier ones, since a launch may end before any driver counts it."""
    ended = [*earlier, (earlier_end, NOT_RUNNING)] if earlier else []
    return [*ended, (max(earlier_end, launched_at), "setup")]


def periods(timeline: Timeline, start: float, end: float) -> Iterator[tuple[float, float, str]]:
    """Yields the start, the end and the line of each part of the timeline that lies between two times."""
    ends = [at for at, _ in timeline[1:]] + [end]
    for (began, line), ended in zip(timeline, ends, strict=False):
        if line != NOT_RUNNING and max(began, start) < min(ended, end):
            yield max(began, start), min(ended, end), line
