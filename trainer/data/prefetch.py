"""Runs an iterator ahead of its reader."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Keeps `depth` items ready from now on, in a thread. An error is raised in its item's place; closing ends it."""
    ready = _read_ahead(iter(items), depth)
    next(ready)
    return ready


def _read_ahead(iterator: Iterator[T], depth: int) -> Generator[T, None, None]:
    thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
    try:
        ahead = deque(thread.submit(next, iterator, _END) for _ in range(depth))
        yield _END  # for `prefetch`, which starts the reading this way
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(thread.submit(next, iterator, _END))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
