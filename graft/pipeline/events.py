"""The progress events of a recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graft.core.progress import Event, Message, filtered


@dataclass(frozen=True, kw_only=True)
class StageBegins(Message):
    """A note that the stage `name` is starting."""

    name: str


@contextmanager
def each_warning_once() -> Iterator[set[str]]:
    """Drops repeated warnings, and yields the set of those shown.

    Warnings repeat because a stage is checked twice: before the run, and by its own command.
    """
    warned: set[str] = set()

    def is_new(event: Event) -> bool:
        if type(event) is not Message or not event.warning:
            return True
        repeated = event.text in warned
        warned.add(event.text)
        return not repeated

    with filtered(is_new):
        yield warned
