"""Notes, warnings and progress. They go to stderr, or from a worker to its supervisor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Message:
    text: str
    warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Restart(Message):
    """A warning that work starts again."""

    warning: bool = True
    kind: str  # died, raised, frozen, stalled, preempted or lost
    host: int

    @property
    def preempted(self) -> bool:
        return self.kind in ("preempted", "lost")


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


Event = Message | Position
_listener: Callable[[Event], None] | None = None
_watcher: Callable[[Activity], None] | None = None
_quiet = False
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())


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
    from graft.core.terminal import show

    show(event)


def note(text: str) -> None:
    emit(Message(text))


def warn(text: str) -> None:
    emit(Message(text, warning=True))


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
    bar = Bar(label, total, unit, done)
    bar.advance(0)
    try:
        yield bar
    finally:
        emit(Position(label, bar.done, total, unit, closed=True))
