import pytest

from graft.launch.clusters.backend import Report, State
from graft.launch.clusters.tpu import allocator
from tests.launch.mock_tpu import hosts_answer
from tests.support.servers.tpu import TpuApi


@pytest.fixture(scope="module")
def tpu_server():
    yield (server := TpuApi())
    server.close()


@pytest.fixture
def api(tpu_server, monkeypatch, tmp_path):
    """The mock TPU API, with hosts on which Ray runs at once."""
    tpu_server.reset()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(allocator, "POLL_SECONDS", 0)
    hosts_answer(monkeypatch, Report(State.RUNNING))
    return tpu_server
