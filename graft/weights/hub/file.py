"""A file on the Hugging Face Hub, read from the Hub cache if it is there, and else by range."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EgressLimitError, GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from graft.core.errors import GraftError, InputError, JobError, TransientError
from graft.core.progress import warn
from graft.core.retry import Backoff, http_status, is_transient, retry
from graft.core.storage import locate
from graft.weights.sources import LocalFile, RemoteFile, Source, open_source

TIMEOUT_SECONDS = 30
LONGEST_PAUSE_SECONDS = 600
BACKOFF = Backoff(attempts=9, first=0.25, longest=30)

T = TypeVar("T")


def retry_request(request: Callable[[], T], attempts: int | None = None) -> T:
    """Calls the Hub, and retries transient errors. It pauses for at least as long as the Hub asks."""
    backoff = replace(BACKOFF, attempts=attempts) if attempts else BACKOFF
    return retry(request, backoff, when=_is_worth_retrying, min_pause=_requested_pause, on_retry=_warn_of_rate_limit)


def _is_worth_retrying(error: BaseException) -> bool:
    return is_transient(error) and not is_offline_mode()  # offline, the library raises a ConnectionError


def _requested_pause(error: BaseException) -> int:
    if not isinstance(error, HfHubHTTPError) or error.response.status_code not in (429, 503):
        return 0
    retry_after = error.response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return min(int(retry_after), LONGEST_PAUSE_SECONDS)
    limit = parse_ratelimit_headers(error.response.headers)
    return min(limit.reset_in_seconds, LONGEST_PAUSE_SECONDS) if limit and not limit.remaining else 0


def _warn_of_rate_limit(error: BaseException, pause: float) -> None:
    if _requested_pause(error) > 5:
        warn(f"The Hub asks for a pause of {pause:.0f} s. A token (`hf auth login`) raises its limits.")


def describe_error(error: BaseException) -> str:
    """Describes a failed request in one line."""
    if isinstance(error, HfHubHTTPError):  # its own text may show a signed link
        return f"status {error.response.status_code}, {(error.server_message or '')[:300]}".rstrip(",. ")
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def read_failure(what: str, error: Exception) -> GraftError:
    """Turns a Hub error into graft's. A supervisor retries only a `TransientError`."""
    if isinstance(error, GatedRepoError):
        return InputError(f"{what} is gated.", "Accept its terms on the Hub, then run `hf auth login`.")
    cause = f"{what} could not be read from the Hub: {describe_error(error)}."
    if isinstance(error, EgressLimitError):
        return JobError(cause, "Raise the account's download allowance, then run the same command to resume.")
    if http_status(error) and not is_transient(error):
        return JobError(cause, "Check its name and `hf auth login`, then run the same command to resume.")
    return TransientError(cause, "Check the connection and `hf auth login`, then run the same command to resume.")


def open_hub_file(repository: str, commit: str, name: str, size: int) -> Source:
    address = repository, commit, name, size
    if isinstance(cached := try_to_load_from_cache(repository, name, revision=commit), str):
        return _CachedFile(**vars(open_source(locate(cached))), address=address)
    url = hf_hub_url(repository, name, revision=commit)
    return _RangedFile(f"{repository}/{name}", size, commit, address, url)


@dataclass(frozen=True, eq=False)
class _CachedFile(LocalFile):
    address: tuple[str, str, str, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return open_hub_file, self.address  # each host has a cache of its own


@dataclass(frozen=True, eq=False)
class _RangedFile(RemoteFile):
    """A file that is read through a signed link. The link is kept, because the Hub counts requests."""

    address: tuple[str, str, str, int]
    url: str
    _links: dict[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_hub_file, self.address

    def fetch(self, start: int, stop: int) -> bytes:
        if is_offline_mode():
            cause = f"{self} is not in the Hub cache, and HF_HUB_OFFLINE is set."
            raise InputError(cause, "Unset it, or download the model first.")
        try:
            return retry_request(lambda: self._get(start, stop))
        except httpx.HTTPError as error:
            raise read_failure(str(self), error) from None

    def _get(self, start: int, stop: int) -> bytes:
        kept = self._links.get(self.url)
        # With the library's own Accept header, the Hub describes a Xet file and gives no link.
        link = kept or get_hf_file_metadata(self.url, timeout=TIMEOUT_SECONDS, headers={"Accept": "*/*"}).location
        self._links[self.url] = link
        headers = build_hf_headers(token=None if urlsplit(link)[:2] == urlsplit(self.url)[:2] else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", link, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            if not (kept and response.status_code in (400, 401, 403, 404, 410)):
                hf_raise_for_status(response)
                if response.status_code != 206 and stop - start < self.size:
                    fix = "Fetch the model with `hf download`, and graft will read that copy."
                    raise JobError(f"The server of {self} does not send ranges.", fix)
                if len(data := response.read()) != stop - start:
                    raise httpx.ReadError("the reply was cut short")
                return data
        self._links.clear()  # it has expired
        return self._get(start, stop)
