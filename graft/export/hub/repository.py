"""Checks whether graft may write to a repository on the Hub, and which of the files there are its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, errors, get_session, get_token, is_offline_mode, whoami
from huggingface_hub.utils import validate_repo_id

from graft.core.errors import GraftError, InputError, JobError
from graft.core.records import RecordFormat
from graft.core.storage import Json, locate, read_json
from graft.weights.hub import file as hub_file

EXPORTS_RECORD = RecordFormat("record of exports", version=1)
RECORD = "graft_export.json"
TITLE = "graft export"  # starts the title of each commit, which tells whose a file is
STARTING_FILES = {".gitattributes", "README.md"}  # of a repository made on the web site
SILENCE_SECONDS = 300  # the Hub may take a minute over a commit

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."

T = TypeVar("T")


@dataclass(frozen=True)
class Contents:
    """What a repository holds at one commit."""

    commit: str
    private: bool
    by_graft: dict[str, bool]  # for each file, whether graft was the last to change it
    sha256: dict[str, str]  # of the large files
    exports: Json  # from the record


def repository_name(location: str) -> str:
    name = location.removeprefix("hf://").rstrip("/")
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        name = ""
    if "/" not in name:
        raise InputError(f"{location} does not name a repository.", "Write it as hf://org/name.")
    return name


def check_repository(name: str) -> Contents | None:
    """Refuses what can be known without writing. Returns None if the repository is yet to be made."""
    if is_offline_mode():
        raise InputError(f"hf://{name} cannot be written while HF_HUB_OFFLINE is set.", "Unset it.")
    if not get_token():
        raise InputError(f"Writing to hf://{name} needs a token.", _LOG_IN)
    with translate_hub_errors(name):
        try:
            contents = read_contents(name)
        except errors.RepositoryNotFoundError:
            _check_may_create(name)
            return None
        with_retries(lambda: HfApi().auth_check(name, write=True))
    if not contents.exports and (others := sorted(contents.by_graft.keys() - STARTING_FILES)):
        raise InputError(
            f"hf://{name} holds files that graft did not write, such as {others[0]}.", "Choose a new repository."
        )
    if not contents.exports and not contents.private:
        raise public_refusal(name)
    return contents


def _check_may_create(name: str) -> None:
    user = with_retries(lambda: whoami(cache=True))  # the Hub allows few of these
    owners = [user["name"], *(org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read")]
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise InputError(f"The Hub token of {user['name']} may only read, so it cannot create hf://{name}.", _LOG_IN)
    if role == "write" and name.partition("/")[0].lower() not in map(str.lower, owners):
        raise InputError(f"{user['name']} may not create hf://{name}.", f"Use one of: {', '.join(owners)}.")


def read_contents(name: str) -> Contents:
    api = HfApi()
    info = with_retries(lambda: api.model_info(name, timeout=hub_file.TIMEOUT_SECONDS))
    tree = with_retries(lambda: list(api.list_repo_tree(name, recursive=True, expand=True, revision=info.sha)))
    files = [entry for entry in tree if isinstance(entry, RepoFile)]
    sha256 = {file.path: file.lfs.sha256 for file in files if file.lfs}
    by_graft = {file.path: bool(file.last_commit and file.last_commit.title.startswith(TITLE)) for file in files}
    record: Json = {"exports": {}}
    if by_graft.get(RECORD):
        stored = read_json(locate(str(api.hf_hub_download(name, RECORD, revision=info.sha))))
        record = EXPORTS_RECORD.migrate(stored, f"{RECORD} in hf://{name}")
    return Contents(str(info.sha), bool(info.private), by_graft, sha256, record["exports"])


def with_retries(request: Callable[[], T]) -> T:
    """Sends a request, and again if it fails or gets no answer.

    Most of HfApi's calls take no time limit. While this one lasts, a hook gives one to each request that has none. The
    shared client's own settings stay as they are.
    """

    def limit_silence(sent: Any) -> None:
        limits = sent.extensions.get("timeout", {})
        sent.extensions["timeout"] = {step: limit or SILENCE_SECONDS for step, limit in limits.items()}

    def limited() -> T:
        hooks = get_session().event_hooks["request"]
        hooks.append(limit_silence)
        try:
            return request()
        finally:
            hooks.remove(limit_silence)

    return hub_file.retry_request(limited)


def public_refusal(name: str) -> InputError:
    cause = f"hf://{name} is public, and graft uploads only to private repositories."
    return InputError(cause, "Make it private while you upload, or choose a new repository.")


@contextmanager
def translate_hub_errors(name: str) -> Iterator[None]:
    """Turns the errors of the Hub's library into graft's."""
    try:
        yield
    except GraftError:
        raise
    except Exception as raised:  # Xet's and LFS's errors have nothing narrower in common
        error = raised.__cause__ if isinstance(raised, RuntimeError) and raised.__cause__ else raised
        reason = hub_file.describe_error(error)
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 402, 403):
            fix = f"{_LOG_IN} If it has that right, check the account's storage limit."
            raise InputError(f"The Hub refuses to write to hf://{name}: {reason}.", fix) from None
        fix = "Check the connection, then run the same command to resume."
        raise JobError(f"hf://{name} could not be written: {reason}.", fix) from None
