"""Starting JAX: its memory variable, and what its errors mean."""

import os
import subprocess
import sys

import pytest

from graft.core import tpu_devices
from graft.core.errors import BadHardware, InputError
from graft.core.hosts import Host
from graft.trainer import devices

OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
BUSY = "UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy; Couldn't open iommu group"


@pytest.mark.parametrize(("given", "expected"), [({}, "0.92"), ({OLD: "0.5"}, "0.5"), ({NEW: "0.6"}, "0.6")])
def test_the_users_share_of_gpu_memory_wins_under_either_name(monkeypatch, given, expected):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    for name in (OLD, NEW):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with devices.use_devices("cpu", Host()):
        assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == float(expected)


def start_failing(monkeypatch, message, hosts=1):
    def fail():
        raise RuntimeError(f"Unable to initialize backend 'tpu': {message} (set JAX_PLATFORMS='' to choose one)")

    monkeypatch.setattr(devices.jax, "devices", fail)
    devices._find_topology("tpu", Host(0, hosts))


@pytest.mark.parametrize(
    ("message", "hosts", "kind"),
    [
        (BUSY, 1, BadHardware),
        (BUSY, 4, BadHardware),
        ("ABORTED: The TPU is already in use by process with pid 7.", 4, BadHardware),
        ("UNKNOWN: TPU initialization failed: No jellyfish device found.", 1, BadHardware),
        ("INTERNAL: Failed to open libtpu.so: cannot open shared object file", 4, InputError),
        ("INVALID_ARGUMENT: Mismatched PJRT plugin PJRT API version", 1, InputError),
        ("DEADLINE_EXCEEDED: TPU initialization failed: Failed to connect to 10.0.0.2:8471", 4, RuntimeError),
    ],
)
def test_a_failed_start_is_blamed_on_hardware_installation_or_a_peer(monkeypatch, tmp_path, message, hosts, kind):
    monkeypatch.setattr(tpu_devices, "DEVICE_FOLDER", tmp_path)
    with pytest.raises(kind) as raised:
        start_failing(monkeypatch, message, hosts)
    assert message.rstrip(".") in str(raised.value)


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs Linux")
def test_the_process_that_holds_the_chips_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tpu_devices, "DEVICE_FOLDER", tmp_path)
    with open(tmp_path / "accel0", "wb") as chip:
        holder = subprocess.Popen(
            [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE, stdout=chip
        )
    with holder, pytest.raises(BadHardware, match=f"held by process {holder.pid} "):
        start_failing(monkeypatch, BUSY)
