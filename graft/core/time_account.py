"""The account of a job's time: its lines, and how code that runs inside a job can read it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

# Each line's key in JSON, and its title.
LINES = {
    "queue": "queue",
    "setup": "set-up",
    "compile": "compile",
    "step": "step",
    "data_wait": "data wait",
    "save": "save",
    "eval": "scoring",
    "lost": "lost work",
}


@dataclass(frozen=True)
class TimeAccount:
    seconds: Mapping[str, float]  # by line
    lost_steps: int

    def rows(self) -> list[tuple[str, str, str]]:
        """Returns each line's title, time and share, as text."""
        total = sum(self.seconds.values()) or 1
        return [
            (title, format_duration(self.seconds[line]), f"{self.seconds[line] / total:.0%}")
            for line, title in LINES.items()
        ]


_source: ContextVar[Callable[[], TimeAccount] | None] = ContextVar("time_account", default=None)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def current_account() -> TimeAccount | None:
    """Returns the account of the running job, over all its attempts. A call from Python keeps none."""
    source = _source.get()
    return source() if source else None


@contextmanager
def accounted_by(source: Callable[[], TimeAccount]) -> Iterator[None]:
    """Makes `current_account` ask `source` in this block."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)
