"""What a recipe says as it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graft.core.progress import Event, Message, filtered


@dataclass(frozen=True, kw_only=True)
class StageBegins(Message):
    name: str


@contextmanager
def each_warning_once() -> Iterator[set[str]]:
    """A stage is checked twice: before the run, and by its own command. Yields the warnings shown."""
    warned: set[str] = set()

    def is_news(event: Event) -> bool:
        if type(event) is not Message or not event.warning:
            return True
        repeated = event.text in warned
        warned.add(event.text)
        return not repeated

    with filtered(is_news):
        yield warned
