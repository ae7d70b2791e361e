"""Waits for things that may change within a second, or only after a month."""

import time
from collections.abc import Callable
from typing import TypeVar

from graft.core.progress import warn
from graft.core.retry import Backoff, retry

MIN_SECONDS = 0.25
MAX_SECONDS = 10.0
BACKOFF = Backoff(attempts=None, first=MIN_SECONDS, longest=MAX_SECONDS)

T = TypeVar("T")
ErrorTypes = tuple[type[Exception], ...]


class PollInterval:
    """A pause that grows with the time waited so far, which keeps a month of requests to a bucket cheap."""

    def __init__(self, min_seconds: float = MIN_SECONDS) -> None:
        self.min_seconds, self.started = min_seconds, time.monotonic()

    @property
    def seconds(self) -> float:
        return max(self.min_seconds, min((time.monotonic() - self.started) / 50, MAX_SECONDS))

    def wait(self) -> None:
        time.sleep(self.seconds)


def poll_until(step: Callable[[], T | None], min_seconds: float = MIN_SECONDS, retry_on: ErrorTypes = (OSError,)) -> T:
    """Calls `step` until it returns something other than None."""
    interval = PollInterval(min_seconds)
    while (answer := retry_forever(step, retry_on)) is None:
        interval.wait()
    return answer


def retry_forever(action: Callable[[], T], retry_on: ErrorTypes = (OSError,)) -> T:
    """Calls `action` until it succeeds. A network that is down for a night must not end a month's run."""
    warned: set[str] = set()

    def warn_once(error: BaseException, pause: float) -> None:
        if str(error) not in warned:
            warned.add(str(error))
            warn(f"{str(error).rstrip('.')}. Trying again.")

    return retry(action, BACKOFF, when=lambda error: isinstance(error, retry_on), on_retry=warn_once)
