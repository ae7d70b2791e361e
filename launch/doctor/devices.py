"""Whether JAX can use the accelerator that the system shows."""

import json
import os
import subprocess
import sys
from pathlib import Path

from graft.core.errors import InputError
from graft.launch.environment import DEVICE_VARIABLES
from graft.trainer import hardware

PROBE_SECONDS = 180
ROOT = Path("/")

_NVIDIA, _DISPLAY = "0x10de", "0x03"
_SETTINGS = {
    "cpu": {"JAX_PLATFORMS": "cpu"},
    "gpu": {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    # One chip on its own: else libtpu asks the metadata server for the slice's other hosts, and waits for them.
    "tpu": {"JAX_PLATFORMS": "tpu", "TPU_SKIP_MDS_QUERY": "1", **hardware.single_host_tpu_env(1)},
}


def find_devices() -> list[str]:
    """Lists the kind of each device that JAX finds."""
    platform = hardware.present_platform(ROOT)
    if platform == "cpu" and _has_nvidia_card() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise InputError(
            "This host has an NVIDIA GPU, but no driver shows it.",
            "Install NVIDIA's driver, or give the container the GPU. To do without it, set CUDA_VISIBLE_DEVICES=-1.",
        )
    if platform == "cpu":
        return _probe(platform)
    return _probe(hardware.choose_platform(platform, ROOT))


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text(encoding="ascii").startswith(_NVIDIA)
        and (device / "class").read_text(encoding="ascii").startswith(_DISPLAY)
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def _probe(platform: str) -> list[str]:
    inherited = {name: value for name, value in os.environ.items() if name not in DEVICE_VARIABLES}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "graft.trainer.probe"],
            env=inherited | _SETTINGS[platform],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PROBE_SECONDS,
        )
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
        reason = next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:400].rstrip(".")
    except subprocess.TimeoutExpired:
        reason = f"it gave no answer in {PROBE_SECONDS} seconds"
    if platform == "cpu":
        raise InputError(f"JAX does not start: {reason}.", "Check XLA_FLAGS, or install graft in a new environment.")
    raise hardware.unusable(platform, reason)
