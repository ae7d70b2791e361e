"""Notes, warnings and progress. They go to stderr, or from a worker to its supervisor."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

from graft.core.redaction import redact
from graft.core.sizes import format_size

LOG_EVERY_SECONDS = 15


@dataclass(frozen=True)
class Message:
    text: str
    warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Restart(Message):
    """A warning that work starts again."""

    warning: bool = True
    kind: str  # interrupted, lost, frozen, stalled, died or crashed
    host: int


@dataclass(frozen=True)
class Position:
    """The state of a progress bar. `detail` is only for display: a program reads `metrics`."""

    label: str
    done: float
    total: float
    unit: str
    detail: str = ""
    closed: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)  # such as a training step's "loss"


@dataclass(frozen=True)
class Activity:
    """What a worker is doing, for the supervisor's watchdog. A `brief` one is expected to end within a step's time."""

    name: str
    brief: bool = False


@dataclass(frozen=True)
class Phase:
    """A change of the line of the time account that this process's time goes to, such as "compile" or "save"."""

    line: str
    ended: str  # the line until now
    seconds: float  # spent in that line since the last such event
    data_wait: float = 0  # the part of those seconds in which the devices waited for data


Event = Message | Position | Phase
_listener: Callable[[Event], None] | None = None
_watcher: Callable[[Activity], None] | None = None
_quiet = False
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())
_phase: ContextVar[tuple[str, float]] = ContextVar("phase", default=("setup", time.monotonic()))


def watch(watcher: Callable[[Activity], None] | None) -> None:
    """Sends this process's activities to `watcher`."""
    global _watcher
    _watcher = watcher


def begin(activity: str, brief: bool = False) -> None:
    """Reports the start of an activity. That ends the previous one, which counts as progress."""
    for check in _checks.get():
        check()
    if _watcher:
        _watcher(Activity(activity, brief))


def enter_phase(line: str, data_wait: float = 0) -> None:
    """Reports the time since the last call, and counts the time from now on under `line`."""
    (ended, since), now = _phase.get(), time.monotonic()
    _phase.set((line, now))
    emit(Phase(line, ended, now - since, data_wait))


@contextmanager
def spending(line: str) -> Iterator[None]:
    """Counts the time of a block under a line of the time account. Time in no such block is set-up."""
    outer, _ = _phase.get()
    enter_phase(line)
    try:
        yield
    finally:
        enter_phase(outer)


def listen(listener: Callable[[Event], None] | None) -> None:
    """Sends this process's events to `listener`, or with None to the terminal."""
    global _listener
    _listener = listener


@contextmanager
def filtered(accepts: Callable[[Event], bool]) -> Iterator[None]:
    """Gives each event to `accepts` first. Those that it accepts go on as before."""
    before = _listener
    listen(lambda event: (before or _show)(event) if accepts(event) else None)
    try:
        yield
    finally:
        listen(before)


@contextmanager
def quiet(enabled: bool = True) -> Iterator[None]:
    """Hides notes and progress bars from the terminal. Warnings stay, and listeners still get every event."""
    global _quiet
    before, _quiet = _quiet, _quiet or enabled
    try:
        yield
    finally:
        _quiet = before


def is_quiet() -> bool:
    return _quiet


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Calls `check` whenever the work in this block makes progress, so that it can stop that work by raising."""
    before = _checks.get()
    _checks.set((*before, check))
    try:
        yield
    finally:
        _checks.set(before)


def emit(event: Event) -> None:
    (_listener or _show)(event)


def _show(event: Event) -> None:
    if _quiet and not (isinstance(event, Message) and event.warning):
        return
    with suppress(OSError):  # a closed terminal or a full log disk must not stop the work
        _stderr_display().show(event)


def note(text: str) -> None:
    emit(Message(redact(text)))


def warn(text: str) -> None:
    emit(Message(redact(text), warning=True))


@dataclass
class Bar:
    label: str
    total: float
    unit: str
    done: float
    checks: tuple[Callable[[], None], ...] = field(default_factory=_checks.get)  # kept, for threads that advance it

    def advance(self, amount: float = 1, detail: str = "", metrics: Mapping[str, float] | None = None) -> None:
        for check in self.checks:
            check()
        self.done += amount
        emit(Position(self.label, self.done, self.total, self.unit, detail, metrics=metrics or {}))


@contextmanager
def progress(label: str, total: float, unit: str, done: float = 0) -> Iterator[Bar]:
    """Shows a progress bar with an ETA. The unit "bytes" is shown as a size."""
    bar = Bar(redact(label), total, unit, done)
    bar.advance(0)
    try:
        yield bar
    finally:
        emit(Position(bar.label, bar.done, total, unit, closed=True))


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
    """Formats progress, as in `3/10 steps`."""
    return f"{format_size(done)} of {format_size(total)}" if unit == "bytes" else f"{done:,.0f}/{total:,.0f} {unit}"


@dataclass
class Lines:
    """A screen for logs: it writes a line now and then."""

    write: Callable[[str], None] = lambda text: print(text, file=sys.stderr, flush=True)

    def message(self, text: str, style: str) -> None:
        self.write(text)

    def position(self, position: Position, text: str, clock: _Clock) -> None:
        due = position.done < position.total and time.monotonic() - clock.logged > LOG_EVERY_SECONDS
        if due or position.closed:
            clock.logged = time.monotonic()
            self.message(f"{position.label}: {text}", "")


class _Live:
    """A screen for terminals, with live bars."""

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
    """Draws events on a screen."""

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


@cache
def _stderr_display() -> Display:
    return Display(_Live() if sys.stderr.isatty() else Lines())
