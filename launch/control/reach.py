"""Finds out in seconds which of a job's buckets and Hub repositories cannot be asked from here, for a dry run."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import fsspec
from upath import UPath

from graft.core.config import list_refs
from graft.core.errors import GraftError, InputError, TransientError
from graft.core.retry import http_status, is_transient
from graft.core.storage import is_bucket, list_names, locate
from graft.launch.control.job import Job
from graft.models.shards import has_weights
from graft.weights.hub.snapshot import is_hub_id, is_offline

WAIT_SECONDS = 10  # the clients' own retries take minutes
_HUB = "the Hub"
_NO_ANSWER = "does not answer"


@dataclass(frozen=True)
class Unreachable:
    """The services that cannot be asked, such as `gs://my-bucket`, each with the reason."""

    reasons: dict[str, str]

    @classmethod
    def find(cls, job: Job, with_hub: bool) -> "Unreachable":
        """Asks all at once. One that refuses a user who has signed in is reachable, and the job's checks report it."""
        questions: dict[str, Callable[[], str | None]] = {}
        for reference in (job.out, *references(job)):
            service = _service(reference)
            if service == _HUB and with_hub:
                questions[service] = _hub_question()
            elif service and service != _HUB and service not in questions:
                fsspec.get_filesystem_class(locate(reference).protocol)  # a slow import is no slow network
                questions[service] = partial(_ask_bucket, locate(service) / ".graft")
        return cls({name: reason for name, reason in _answers(questions).items() if reason})

    def blocks(self, reference: str) -> bool:
        return bool(self.reasons) and _service(reference) in self.reasons

    def __str__(self) -> str:
        return ", and ".join(f"{name} {reason}" for name, reason in self.reasons.items())


def references(job: Job, models_only: bool = False) -> list[str]:
    """Lists the models, texts and folders that the job's settings name, and the repositories that it writes."""
    configs = job.command.configs
    models = [part for config in configs for model in list_refs(config, "model") for part in model.split("+")]
    models = [f"hf://{model}" if _is_on_hub_only(model) else model for model in models]
    if models_only:
        return models
    others = [name for config in configs for name in (*list_refs(config, "text"), *list_refs(config, "path"))]
    repositories = [] if not job.command.uploads_to_hub() or is_offline() else ["hf://"]  # offline, it is refused
    return [*models, *others, *repositories]


def _service(reference: str) -> str | None:
    with suppress(InputError):
        if reference.startswith("hf://"):
            return _HUB
        if is_bucket(place := locate(reference)):
            return f"{place.protocol}://{place.drive}"
    return None


def _is_on_hub_only(model: str) -> bool:
    """Whether a name is a Hub id whose weights are not cached, and not a path or a mistyped one."""
    if not is_hub_id(model) or os.path.exists(model.partition("/")[0]):
        return False
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = model.partition("@")
    with suppress(ValueError):  # not a name that the Hub allows
        config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        return not isinstance(config, str) or not has_weights(os.listdir(os.path.dirname(config)))
    return False


def _ask_bucket(folder: UPath) -> str | None:
    try:
        list_names(folder)
    except TransientError:
        return _NO_ANSWER
    except GraftError as error:
        refusal = error.__context__
        if refusal and (http_status(refusal) == 401 or "Credentials" in type(refusal).__name__):
            return "needs credentials, and this machine has none"
    return None


def _hub_question() -> Callable[[], str | None]:
    from huggingface_hub import constants, get_session

    def ask() -> str | None:
        try:
            get_session().head(constants.ENDPOINT, timeout=WAIT_SECONDS)
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            return _NO_ANSWER if is_transient(error) else None
        return None

    return ask


def _answers(questions: dict[str, Callable[[], str | None]]) -> dict[str, str | None]:
    """Asks in threads that nothing waits for, since a client's retries cannot be cut short."""
    answers: dict[str, str | None] = dict.fromkeys(questions, _NO_ANSWER)

    def ask(name: str) -> None:
        answers[name] = questions[name]()

    threads = [threading.Thread(target=ask, args=(name,), daemon=True) for name in questions]
    deadline = time.monotonic() + WAIT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(answers)
