"""Tells transient errors from lasting ones, and retries with exponential backoff."""

import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from graft.core.errors import GraftError, TransientError

T = TypeVar("T")

# gRPC, XLA, TensorStore and the schedulers' programs report the kind of a failure only in its text.
_TRANSIENT_STATUS = re.compile("DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED|CANCELLED|resource busy|Stale file")
_TRANSIENT_OUTPUT = re.compile(
    r"timed out|timeout|unable to (contact|connect)|connection.* (refused|reset)|(temporarily|service) ?unavailable"
    r"|too ?many ?requests|try again|internal ?(server )?error|unexpected EOF",
    re.IGNORECASE,
)
# The network errors of httpx, google.auth and aiohttp. They are matched by name, as those packages are slow to import.
_NETWORK_ERRORS = {"TransportError", "ClientConnectionError", "ClientPayloadError"}


def is_transient(error: BaseException) -> bool:
    """Tells whether the same request may succeed later: the network or a service failed, and not the input."""
    if isinstance(error, GraftError):
        return isinstance(error, TransientError)
    if isinstance(error, subprocess.CalledProcessError):
        return bool(_TRANSIENT_OUTPUT.search(str(error.stderr)))
    if status := http_status(error):
        return status in (408, 429) or status >= 500
    return (
        isinstance(error, ConnectionError | TimeoutError | subprocess.TimeoutExpired)
        or any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
        or bool(_TRANSIENT_STATUS.search(str(error)))
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status that an error of httpx, requests, gcsfs or a Google API carries, if any."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from `first` up to `longest`, in seconds. With `attempts=None` there is no limit."""

    attempts: int | None = 9
    first: float = 0.5
    longest: float = 30


DEFAULT_BACKOFF = Backoff()


def retry(
    action: Callable[[], T],
    backoff: Backoff = DEFAULT_BACKOFF,
    *,
    when: Callable[[BaseException], bool] = is_transient,
    on_retry: Callable[[BaseException, float], None] = lambda error, pause: None,
    min_pause: Callable[[BaseException], float] = lambda error: 0,
) -> T:
    """Calls `action` until it returns. Raises its error if `when` rejects that, or if no attempts are left.

    `on_retry` gets the error and the coming pause. `min_pause` gives the pause that a server asked for.
    """
    import tenacity

    def last_error(state: tenacity.RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    exponential = tenacity.wait_exponential(multiplier=backoff.first, max=backoff.longest)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and when(error)),
        stop=tenacity.stop_never if backoff.attempts is None else tenacity.stop_after_attempt(backoff.attempts),
        wait=lambda state: max(exponential(state), min_pause(last_error(state))),
        before_sleep=lambda state: on_retry(last_error(state), state.upcoming_sleep),
        reraise=True,
    )
    return retrying(action)
