import subprocess

import aiohttp
import pytest
from gcsfs.retry import HttpError
from google.auth.exceptions import TransportError
from huggingface_hub.utils import httpx

from graft.core.errors import InputError, JobError, TransientError
from graft.core.retry import Backoff, is_transient, retry


def http_error(status):
    return httpx.HTTPStatusError("UNAVAILABLE", request=None, response=httpx.Response(status))


def caused_by(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        TransientError("cause", "fix"),
        ConnectionResetError(),
        TimeoutError(),
        *map(http_error, [408, 429, 503]),
        HttpError({"code": 500}),
        httpx.ReadError("cut"),
        aiohttp.ServerDisconnectedError(),
        aiohttp.ClientPayloadError(),
        TransportError(),
        ValueError("DEADLINE_EXCEEDED: reading the manifest"),
        subprocess.CalledProcessError(1, "squeue", stderr="Unable to contact slurm controller"),
        caused_by(ConnectionError()),
    ],
    ids=repr,
)
def test_a_failed_network_or_service_is_transient(error):
    assert is_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        InputError("UNAVAILABLE", "fix"),
        JobError("cause", "fix"),
        FileNotFoundError(),
        *map(http_error, [401, 404]),
        RuntimeError("RESOURCE_EXHAUSTED: out of memory"),
        subprocess.CalledProcessError(1, "sbatch", stderr="Invalid partition name"),
        caused_by(KeyError()),
    ],
    ids=repr,
)
def test_other_errors_last(error):
    assert not is_transient(error)


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    return pauses


def failing(*errors):
    left = list(errors)

    def action():
        if left:
            raise left.pop(0)
        return "done"

    return action


def test_pauses_double_up_to_the_longest_and_the_last_error_is_raised(pauses):
    action = failing(*(ConnectionError(number) for number in range(9)))
    with pytest.raises(ConnectionError, match="4"):
        retry(action, Backoff(attempts=5, first=1, longest=5))
    assert pauses == [1, 2, 4, 5]


def test_a_server_can_ask_for_a_longer_pause(pauses):
    reported = []
    action = failing(ConnectionError(30), ConnectionError(0))
    options = {"min_pause": lambda error: error.args[0], "on_retry": lambda error, pause: reported.append(pause)}
    assert retry(action, Backoff(attempts=None, first=1), **options) == "done"
    assert pauses == reported == [30, 2]


@pytest.mark.parametrize(("error", "when"), [(KeyError, is_transient), (KeyboardInterrupt, lambda error: True)])
def test_a_lasting_error_or_ctrl_c_is_not_retried(pauses, error, when):
    with pytest.raises(error):
        retry(failing(error()), when=when)
    assert pauses == []
