"""Draws events on stderr: live bars on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from graft.core.progress import Event, Message, Position
from graft.core.sizes import format_size

LOG_EVERY_SECONDS = 15


@dataclass
class _Clock:
    """Times a bar from its first advance, so that start-up and compiling do not distort the ETA."""

    opened_at: float
    since: float
    logged: float
    base: float | None = None
    detail: str = ""
    left: int | None = None  # seconds

    def describe(self, position: Position) -> str:
        now = time.monotonic()
        if self.base is None and position.done > self.opened_at:
            self.base, self.since = position.done, now
        self.detail = position.detail or self.detail
        parts, self.left = [amount(position.done, position.total, position.unit)], None
        if self.base is not None and self.base < position.done < position.total:
            self.left = round((now - self.since) * (position.total - position.done) / (position.done - self.base))
            parts.append(f"ETA {timedelta(seconds=self.left)}")
        return ", ".join(filter(None, [*parts, self.detail]))


def amount(done: float, total: float, unit: str) -> str:
    return f"{format_size(done)} of {format_size(total)}" if unit == "bytes" else f"{done:,.0f}/{total:,.0f} {unit}"


@dataclass
class Lines:
    write: Callable[[str], None] = lambda text: print(text, file=sys.stderr, flush=True)

    def message(self, text: str, style: str) -> None:
        self.write(text)

    def position(self, position: Position, text: str, clock: _Clock) -> None:
        due = position.done < position.total and time.monotonic() - clock.logged > LOG_EVERY_SECONDS
        if due or position.closed:
            clock.logged = time.monotonic()
            self.message(f"{position.label}: {text}", "")


class _Live:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[text]}", markup=False)
        self.bars = Progress(
            columns[0], BarColumn(20), columns[1], console=Console(stderr=True, emoji=False), redirect_stdout=False
        )
        self.tasks: dict[str, Any] = {}

    def message(self, text: str, style: str) -> None:
        self.bars.console.print(text, style=style, markup=False, highlight=False, soft_wrap=True)

    def position(self, position: Position, text: str, clock: _Clock) -> None:
        if position.label not in self.tasks:
            self.tasks[position.label] = self.bars.add_task(position.label, text=text)
            self.bars.start()
        self.bars.update(self.tasks[position.label], total=position.total, completed=position.done, text=text)
        if position.closed:
            self.bars.remove_task(self.tasks.pop(position.label))
            if not self.tasks:
                self.bars.stop()
            self.message(f"{position.label}: {text}", "dim")


class Display:
    def __init__(self, screen: Lines | _Live) -> None:
        self._screen, self._clocks, self._lock = screen, dict[str, _Clock](), threading.Lock()

    def show(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Message):
                if event.warning:
                    self._screen.message(f"warning: {event.text}", "yellow")
                else:
                    self._screen.message(event.text, "")
            elif isinstance(event, Position):
                now = time.monotonic()
                clock = self._clocks.setdefault(event.label, _Clock(event.done, now, now))
                self._screen.position(event, clock.describe(event), clock)
                if event.closed:
                    del self._clocks[event.label]

    def seconds_left(self, label: str) -> int | None:
        clock = self._clocks.get(label)
        return clock.left if clock else None


show = Display(_Live() if sys.stderr.isatty() else Lines()).show
