import os
import signal
import sys
from importlib.metadata import version

import pytest
from hypothesis import settings

# Set before any library reads them: tests stay on this machine.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS", "cpu"),
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # tiny models spend their time compiling
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, Ray installs the project for each worker
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
if os.environ["JAX_PLATFORMS"] == "cpu":  # graft uses a GPU that it sees, and stops if one that it holds is unseen
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("SLURM_GPUS_ON_NODE", None)
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"  # compiles several times as fast

# Tests start thousands of processes, each of which would compile graft's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def tiny(tmp_path):
    from tests.support.tiny import tiny_model

    return tiny_model(tmp_path / "tiny")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Tests compile each program once, into a cache that is not the user's."""
    root = tmp_path_factory.getbasetemp()
    cache = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "xla")
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
