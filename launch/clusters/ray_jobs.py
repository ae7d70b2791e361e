"""`backend: ray`: a Ray cluster that is already running, reached through its Jobs API."""

import json
import os
import re
import shlex
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from urllib.parse import urlsplit

from pydantic import PositiveInt, field_validator
from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.extras import install_command
from graft.core.progress import note
from graft.core.storage import Json
from graft.launch.clusters.backend import SECRETS_FILE, Backend, Driver, Report, State
from graft.launch.environment import is_credential

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

TIMEOUT_SECONDS = 60
_STATES = {"PENDING": State.WAITING, "RUNNING": State.RUNNING}
_ADDRESS_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")  # Ray's client prefers these to the address it is given
_TOKEN_FIX = "Put the cluster's token in RAY_AUTH_TOKEN, or in the file RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."

T = TypeVar("T")


class RequestFailed(ConnectionError):
    """The Jobs API has answered with an error."""

    def __init__(self, error: RuntimeError) -> None:
        last_line = str(error).strip().rstrip(".").strip().rpartition("\n")[2]
        super().__init__(f"Ray's Jobs API answered: {last_line[:300]}")
        found = re.match(r"Request failed with status code (\d+)", str(error))  # Ray's client has no field for it
        self.status = int(found[1]) if found else None


class TokenRefused(InputError):
    """The Jobs API asks for a token, or for another one."""


class RayJobs(Backend):
    address: str
    python: str = "python"  # on the head, with graft installed
    nodes: PositiveInt | None = None
    controller_extra: ClassVar[str] = "ray"

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.port == 0:
            raise ValueError("Give the address of the Jobs API, such as http://127.0.0.1:8265")
        return address.rstrip("/")

    @property
    def has_own_graft(self) -> bool:
        return True

    def host_count(self) -> int | None:
        return self.nodes

    def check(self, places: list[UPath]) -> None:
        report = self.state("")
        if report.state != State.RUNNING:
            fix = "Check the address and any SSH tunnel. The head needs ray[default], with its dashboard on."
            raise InputError(report.detail, fix)

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        upload = f"A zip of secrets.json, with {sorted(driver.secrets)}"
        return {
            f"PUT {self.address}/api/packages/gcs/PACKAGE.zip": upload,
            f"POST {self.address}/api/jobs/": json.dumps(self._submission(driver, "gcs://PACKAGE.zip"), indent=2),
        }

    def state(self, name: str) -> Report:
        try:
            self._call(lambda client: client)  # a new client asks for the cluster's version
        except RequestFailed:
            return Report(State.WAITING, f"{self.address} has no Jobs API.")
        except OSError as error:
            return Report(
                State.WAITING, f"The Ray cluster at {self.address} does not answer: {str(error).rstrip('.')}."
            )
        return Report(State.RUNNING, f"Ray runs at {self.address}")

    def submit(self, name: str, driver: Driver) -> None:
        """Submits the driver. Its secrets go as a file, since Ray shows a job's variables in its API and logs."""
        secrets = self._secrets_to_send(driver)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "secrets.json").write_text(json.dumps(secrets), encoding="utf-8")
            # Ray reuses a folder that has the same content, and the driver deletes secrets.json from it.
            Path(folder, "nonce.json").write_text(json.dumps({"nonce": uuid.uuid4().hex}), encoding="utf-8")
            try:
                self._call(lambda client: client.submit_job(**self._submission(driver, folder)))
            except RequestFailed as error:
                if error.status == HTTPStatus.BAD_REQUEST:
                    raise JobError(f"{error}.", "See the cluster's dashboard.") from None
                raise

    def driver_state(self, name: str, driver: Driver) -> Report:
        try:
            job = self._call(lambda client: client.get_job_info(driver.id))
        except RequestFailed as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return Report(State.ABSENT)
            raise
        if state := _STATES.get(job.status.value):
            return Report(state)
        return Report(State.ENDED, "\n".join((job.message or "").splitlines()[-12:]))

    def cancel(self, name: str, driver: Driver) -> None:
        if self.driver_state(name, driver).state in _STATES.values():
            self._call(lambda client: client.stop_job(driver.id))
        with suppress(RequestFailed):  # Ray keeps the record of a job that is still stopping
            self._call(lambda client: client.delete_job(driver.id))

    def _secrets_to_send(self, driver: Driver) -> dict[str, str]:
        """Leaves out the credentials if the cluster asks for no token, since anyone who reaches it could read them."""
        credentials = sorted(name for name, value in driver.secrets.items() if is_credential(name, value))
        if not credentials or self._asks_for_token(driver):
            return driver.secrets
        note(
            f"The Ray cluster at {self.address} asks for no token, so it does not get {', '.join(credentials)}. "
            "If the job needs them, start Ray with RAY_AUTH_MODE=token, or log in on its nodes."
        )
        return {name: value for name, value in driver.secrets.items() if name not in credentials}

    def _asks_for_token(self, driver: Driver) -> bool:
        """Whether a request without a token is refused. That this machine has a token says nothing of the cluster."""
        try:
            self._call(lambda client: client.get_job_info(driver.id), with_token=False)
        except TokenRefused:
            return True
        except RequestFailed as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return False

    def _submission(self, driver: Driver, working_dir: str) -> Json:
        variables = [f"{key}={value}" for key, value in (driver.environment | {SECRETS_FILE: "/dev/fd/3"}).items()]
        # Without the job's config, Ray does not copy the working directory to the other nodes.
        command = ["env", "-u", "RAY_JOB_CONFIG_JSON_ENV_VAR", *variables, self.python, *driver.arguments]
        return {
            "submission_id": driver.id,
            "entrypoint": f"exec 3<secrets.json && rm secrets.json && exec {shlex.join(command)}",
            "runtime_env": {"working_dir": working_dir},
        }

    def _call(self, action: Callable[["JobSubmissionClient"], T], with_token: bool = True) -> T:
        """Runs `action` with a new client. A refused token is an InputError, and any other failure an OSError."""
        client_class, token = _client_class(), _token() if with_token else ""
        from ray.exceptions import AuthenticationError

        # Without this header, the client itself would demand a token, even for a cluster that has none.
        headers = {"Authorization": f"Bearer {token}" if token else ""}
        hidden = {name: os.environ.pop(name) for name in _ADDRESS_VARIABLES if name in os.environ}
        try:
            return _with_timeout(lambda: action(client_class(self.address, headers=headers)))
        except AuthenticationError:
            cause = "refused this machine's token" if token else "asks for a token"
            raise TokenRefused(f"The Ray cluster at {self.address} {cause}.", _TOKEN_FIX) from None
        except RuntimeError as error:
            raise RequestFailed(error) from None
        except (ValueError, KeyError, TypeError):
            raise ConnectionError("that is not the Jobs API, whose port is 8265 by default") from None
        finally:
            os.environ.update(hidden)


def _client_class() -> Any:
    if not (find_spec("aiohttp") and find_spec("requests")):
        from importlib.metadata import version

        command = install_command(f"ray[default]=={version('ray')}")
        raise InputError("The `ray` back end needs ray[default] on this machine.", f"Run `{command}`.")
    from ray.job_submission import JobSubmissionClient

    return JobSubmissionClient


def _with_timeout(action: Callable[[], T]) -> T:
    """Runs `action` on a thread that may be abandoned, since Ray's client would wait on a dead tunnel forever."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise ConnectionError(f"Ray sent no answer in {TIMEOUT_SECONDS} seconds") from None


def _token() -> str:
    """Finds the cluster's token, if there is one. It is read for each call, so a new one needs no restart."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return (os.environ.get("RAY_AUTH_TOKEN") or (file.read_text(encoding="utf-8") if file.is_file() else "")).strip()
