"""Fixtures for mock servers on loopback. Each also sets the environment, so that subprocesses use it."""

import uuid

import pytest

from graft.core.storage import locate
from tests.support.servers.gcs import Gcs, StorageControl
from tests.support.servers.hub import Hub
from tests.support.servers.hub_writes import WRITER


def _set_environment(monkeypatch, settings):
    for name, value in settings.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def lasting_patch():
    """Bucket clients outlive a test, and must still point at loopback then."""
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture(scope="session")
def gcs_server(lasting_patch, tmp_path_factory):
    from fsspec.config import conf

    server = Gcs()
    _set_environment(lasting_patch, server.environment(tmp_path_factory.mktemp("no-credentials")))
    for protocol in ("gs", "gcs"):  # fsspec read the environment on import
        lasting_patch.setitem(conf, protocol, {"token": "anon"})
    yield server
    server.close()


@pytest.fixture
def gcs(gcs_server):
    """An empty gs:// bucket, for gcsfs, etils, TensorStore and Orbax."""
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    gcs_server.reset()
    gcs_server.buckets = {name: {}}
    return locate(f"gs://{name}")


@pytest.fixture
def hierarchical_gcs(gcs, gcs_server, monkeypatch):
    """An empty gs:// bucket that keeps empty folders. In this process, gcsfs knows that it does."""
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    async def control_client(fs):
        return StorageControl(gcs_server)

    gcs_server.folders[gcs.drive] = set()
    monkeypatch.setattr(ExtendedGcsFileSystem, "_serves_control_api", lambda fs: True)
    monkeypatch.setattr(ExtendedGcsFileSystem, "_get_control_plane_client", control_client)
    return gcs


@pytest.fixture(scope="session")
def s3_server(lasting_patch, tmp_path_factory):
    absent = str(tmp_path_factory.mktemp("no-credentials") / "absent")
    settings = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], absent),
        **dict.fromkeys(["AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"]),
    }
    _set_environment(lasting_patch, settings)
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    lasting_patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    """An empty s3:// bucket, served by moto."""
    bucket = locate(f"s3://bucket-{uuid.uuid4().hex[:8]}")
    bucket.fs.call_s3("create_bucket", Bucket=bucket.drive)
    return bucket


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["disk", "gcs", "s3"])
def place(request, tmp_path):
    """Each kind of place that graft writes to, empty."""
    return locate(tmp_path / "place") if request.param == "disk" else request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def hub_server():
    server = Hub()
    yield server
    server.close()


@pytest.fixture
def hub(hub_server, monkeypatch, tmp_path_factory):
    """An empty Hub, with an empty cache and no token."""
    from huggingface_hub import constants, hf_api

    from graft.weights.remote import scratch

    home = tmp_path_factory.mktemp("hub-home")
    settings = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
    _set_environment(monkeypatch, settings | {name: str(int(on)) for name, on in switches.items()})
    _set_environment(monkeypatch, {"HF_ENDPOINT": hub_server.url, "HF_TOKEN": None, "HUGGING_FACE_HUB_TOKEN": None})
    # The library read the environment on import.
    template = hub_server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | switches | {"ENDPOINT": hub_server.url}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", hub_server.url)
    hub_server.reset()
    scratch._shared.cache_clear()  # or it would serve what an earlier test fetched
    return hub_server


@pytest.fixture
def writable_hub(hub, monkeypatch, tmp_path):
    """With a token that may write. Large files go by Git LFS, from which alone the mock can read them back."""
    from huggingface_hub import constants

    assets = str(tmp_path / "assets")
    _set_environment(monkeypatch, {"HF_TOKEN": WRITER, "HF_HUB_DISABLE_XET": "1", "HF_ASSETS_CACHE": assets})
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", assets)
    return hub
