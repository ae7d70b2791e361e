"""Needs an NVIDIA GPU from Ampere on, so it is left out unless named: uv run --extra cuda pytest tests/gpu"""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.command import graft, graft_json
from tests.support.tiny import SAMPLE, tiny_model, write_yaml
from tests.support.training import losses, train_settings

ON_GPU = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
CUDNN_AGAINST_XLA = """
import jax, jax.numpy as jnp, numpy as np
from graft.trainer.attention import KERNELS
random = np.random.default_rng(0)
qkv = [jnp.asarray(random.normal(0, 0.4, (2, 1024, heads, 64)), jnp.bfloat16) for heads in (8, 2, 2)]
segments = np.sort(random.integers(0, 3, (2, 1024)))
for window in (None, 100):
    def run(kernel):
        values, pull = jax.vjp(lambda *qkv: KERNELS[kernel](*qkv, segments, window, None), *qkv)
        return values, *pull(values)
    for found, expected in zip(*(jax.jit(run, static_argnums=0)(kernel) for kernel in ("cudnn", "xla"))):
        found, expected = np.float32(found), np.float32(expected)
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
"""


def test_cudnn_keeps_documents_apart_as_xla_does():
    done = subprocess.run([sys.executable, "-c", CUDNN_AGAINST_XLA], env=ON_GPU, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_a_gpu_run_follows_the_cpu_and_resumes(tmp_path):
    model = tiny_model(tmp_path / "model", head_dim=64)
    optimizer = {"learning_rate": 0.003, "warmup_steps": 2, "final_rate_share": 1}
    config = write_yaml(tmp_path / "train.yaml", train_settings(model, sequence_length=128, optimizer=optimizer))
    graft("train", config, tmp_path / "cpu", "--set", "accelerator=cpu")
    for steps in (4, 6):
        settings = [f"--set={setting}" for setting in ("accelerator=gpu", "precision=auto", f"steps={steps}")]
        said = graft("train", config, tmp_path / "gpu", *settings, env=ON_GPU).stderr
    assert "bfloat16, cudnn attention" in said and "Resuming after step 4" in said
    np.testing.assert_allclose(losses(tmp_path / "gpu"), losses(tmp_path / "cpu"), atol=0.03)


def test_a_gpu_scores_as_the_cpu_does(tiny):
    command = ["eval", tiny, "--text", SAMPLE / "en.valid.jsonl"]
    gpu, cpu = (graft_json(*command, f"--set=accelerator={device}", env=ON_GPU) for device in ("gpu", "cpu"))
    assert gpu["bits_per_byte"] == pytest.approx(cpu["bits_per_byte"], rel=0.01)
