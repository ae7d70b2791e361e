"""The script by which a slice deletes itself, run by real bash against mocks of the API and the metadata server."""

import fcntl
import math
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from graft.launch.clusters.tpu import startup
from tests.launch.mock_tpu import NAME, bring_up, cluster
from tests.launch.processes import until
from tests.support.servers.base import MockServer, Reply


@pytest.fixture
def root(monkeypatch, tmp_path):
    """Stands for a host's /tmp/graft-UID. Each check of the script adds a line to `checks`, and takes a minute."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "checks").touch()
    programs = {
        "sleep": f"echo >>{tmp_path}/checks",
        "date": f"echo $(({int(time.time())} + 60 * $(wc -l <{tmp_path}/checks)))",
    }
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n", encoding="utf-8")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(startup, "ROOTS", str(tmp_path))
    monkeypatch.setattr(startup, "CLAIMED", str(tmp_path / "claimed"))
    return tmp_path


def minutes(root):
    return len((root / "checks").read_bytes())


@contextmanager
def booted(script):
    assert "/sys/" not in script
    process = subprocess.Popen(["bash", "-c", f"{script}\nwait"], start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def locked(folder):
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


def script_of_a_slice(api, release_time=math.inf, persistent=False):
    bring_up(cluster(api))
    return startup.startup_script(f"{api.url}/v2/{api.only.path}", False, release_time, persistent)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_slice_that_nobody_ever_sets_up_deletes_itself(api, root, persistent):
    with booted(script_of_a_slice(api, persistent=persistent)) as script:
        script.wait(60)
    assert minutes(root) == 31 and not api.active() and api.only.initiator == "USER"


def test_a_persistent_slice_that_was_set_up_stays_even_after_a_reboot(api, root):
    script = script_of_a_slice(api, persistent=True)
    (root / ".wanted").touch()
    with booted(script):
        until(lambda: minutes(root) > 2, pause=0.02)
    (root / ".wanted").unlink()
    rebooted_at = minutes(root)
    with booted(script):
        until(lambda: minutes(root) > rebooted_at + 35, pause=0.02)
        assert api.active()


@pytest.mark.parametrize("lock", [f"{NAME}/drivers/job-1", NAME])
def test_a_slice_stays_while_it_has_a_driver_or_works_for_another_slice(api, root, lock):
    (root / NAME).mkdir()
    (root / NAME / "joined").touch()
    with locked(root / lock), booted(script_of_a_slice(api)):
        until(lambda: minutes(root) > 35, pause=0.02)
        assert api.active()


def test_a_finished_slice_goes_once_the_controller_has_not_wanted_it_for_a_while(api, root):
    (root / NAME / "drivers" / "job-1").mkdir(parents=True)
    (root / ".wanted").touch()
    os.utime(root / ".wanted", (time.time() + 610,) * 2)
    with locked(root / NAME), booted(script_of_a_slice(api)) as script:  # Ray's head still runs
        script.wait(60)
    assert minutes(root) >= 41 and not api.active()


def test_at_the_deadline_even_a_busy_persistent_slice_goes(api, root):
    with locked(root / NAME / "drivers" / "job-1"), booted(script_of_a_slice(api, time.time() + 300, True)) as script:
        script.wait(60)
    assert minutes(root) <= 6 and not api.active()


def test_the_slice_logs_in_as_its_service_account(root, monkeypatch):
    class Metadata(MockServer):
        def answer(self, request):
            return Reply(body={"access_token": "ya29.secret", "expires_in": 3599, "token_type": "Bearer"})

    server = Metadata()
    monkeypatch.setenv("GCE_METADATA_HOST", server.address)
    script = startup.startup_script(f"https://{server.address}/slice", False, math.inf, False)
    with booted(script.replace("https://", "http://")) as process:
        process.wait(60)
    server.close()
    token, deletion = server.requests
    assert token.path == "/computeMetadata/v1/instance/service-accounts/default/token"
    assert token.headers["Metadata-Flavor"] == "Google"
    assert (deletion.method, deletion.query) == ("DELETE", {"force": "true"})
    assert deletion.headers["Authorization"] == "Bearer ya29.secret"
