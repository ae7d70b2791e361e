"""`backend: ray` and Ray's client, against a mock Jobs API that misbehaves."""

import io
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from graft.core.errors import InputError, JobError
from graft.launch.clusters import ray_jobs
from graft.launch.clusters.backend import Driver, State
from graft.launch.clusters.ray_jobs import RayJobs

DRIVER = Driver("graft-trial-1", ["-c", "pass"], secrets={"HF_TOKEN": "hf_very_secret"})


class JobsApi(BaseHTTPRequestHandler):
    """Knows its version and takes any package. Every request about a job gets the server's `status`."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization"), body))
        if self.server.asks_for_token and not self.headers.get("Authorization"):
            status = 401
        elif self.path.startswith("/api/packages"):
            status = 200 if self.command == "PUT" else 404
        else:
            status = 200 if self.path == "/api/version" else self.server.status
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"ray_version": "2.61.0"}).encode())

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the-token")
    with ThreadingHTTPServer(("127.0.0.1", 0), JobsApi) as server:
        server.requests, server.status, server.asks_for_token = [], 404, True
        server.backend = RayJobs(address=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_absent_job_a_server_error_and_a_bad_request_are_told_apart(api):
    """Ray's client gives the status only in its error's text, so this fails if that text changes."""
    assert api.backend.driver_state("", DRIVER).state == State.ABSENT
    api.status = 503
    with pytest.raises(ConnectionError, match="503"):
        api.backend.driver_state("", DRIVER)
    api.status = 400
    with pytest.raises(JobError, match="400"):
        api.backend.submit("", DRIVER)


def test_each_submission_has_a_package_of_its_own_and_shows_no_secret(api):
    api.status = 503
    for _ in range(2):
        with pytest.raises(ConnectionError):
            api.backend.submit("", DRIVER)
    assert len({path for method, path, _, _ in api.requests if method == "PUT"}) == 2
    assert [b"hf_very_secret" in body for method, _, _, body in api.requests if method == "POST"] == [False, False]


@pytest.mark.parametrize("asks_for_token", [True, False])
def test_credentials_go_only_to_a_cluster_that_asks_for_a_token(api, capsys, asks_for_token):
    api.asks_for_token = asks_for_token  # this machine has a token either way
    harmless = {"HF_HUB_OFFLINE": "1", "FSSPEC_GS_TOKEN": "anon"}
    credentials = {"HF_TOKEN": "hf_x", "FSSPEC_S3": '{"key": "a"}', "AWS_ENDPOINT_URL": "https://me:word@example.com"}
    with pytest.raises(ConnectionError, match="404"):
        api.backend.submit("", Driver("graft-trial-1", [], secrets=harmless | credentials))
    [package] = [zipfile.ZipFile(io.BytesIO(body)) for method, _, _, body in api.requests if method == "PUT"]
    assert json.loads(package.read("secrets.json")) == (harmless | credentials if asks_for_token else harmless)
    assert ("does not get AWS_ENDPOINT_URL, FSSPEC_S3, HF_TOKEN" in capsys.readouterr().err) != asks_for_token


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_the_token_goes_to_the_address_in_the_cluster_file_only(api, monkeypatch, variable):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, f"http://127.0.0.1:{closed.getsockname()[1]}")
        api.backend.check([])
    assert {token for _, _, token, _ in api.requests} == {"Bearer the-token"}


def test_a_cluster_without_a_token_needs_none(api, monkeypatch, tmp_path):
    api.asks_for_token = False
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "absent"))
    api.backend.check([])
    assert api.requests and not any(token for _, _, token, _ in api.requests)
    api.status = 401
    with pytest.raises(InputError, match="asks for a token"):
        api.backend.driver_state("", DRIVER)


def test_a_server_that_never_answers_is_waited_for_and_does_not_block(monkeypatch):
    monkeypatch.setattr(ray_jobs, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        report = RayJobs(address=f"http://127.0.0.1:{silent.getsockname()[1]}").state("")
    assert report.state == State.WAITING and "no answer" in report.detail


def test_a_machine_without_rays_client_is_told_what_to_install(api, monkeypatch):
    monkeypatch.setattr(ray_jobs, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"(?s)needs ray\[default\].*install.*ray\[default\]=="):
        api.backend.check([])
    assert api.backend.describe("", DRIVER) and not api.requests
