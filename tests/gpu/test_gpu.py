"""Needs an NVIDIA GPU from Ampere on, so it is left out unless named: uv run --extra cuda pytest tests/gpu"""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.command import graft, graft_json
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model, write_yaml
from tests.support.training import losses, train_settings

# Without what conftest.py sets for the CPU. Its empty CUDA_VISIBLE_DEVICES would hide the GPU.
FOR_THE_CPU = ("JAX_PLATFORMS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
ON_GPU = {name: value for name, value in os.environ.items() if value and name not in FOR_THE_CPU}
EVERY_KERNEL = """
from dataclasses import replace
from graft.core.hosts import Host
from graft.trainer.devices import use_devices
from graft.trainer.planning.step_plan import choose_kernels
from graft.trainer.self_check import kernels
from tests.trainer.test_self_check import request
with use_devices("gpu", Host()) as topology:
    is_hopper = topology.chip.compute_capability >= 9
    for head_dim in (60, 128, 256 if is_hopper else 64):
        for window in (None, 100):
            wanted = request(1024, head_dim=head_dim)
            wanted = replace(wanted, arch=wanted.arch.with_attention(sliding_window=window))
            options = choose_kernels(wanted.config, wanted.arch, topology.chip)
            assert (options.attention, options.packed_layout) == ("cudnn", is_hopper)
            for packed in {False, is_hopper}:
                kernels._check_attention(wanted, replace(options, packed_layout=packed))
    for experts in ("batched", "tiled", "ragged"):
        kernels._check_experts(wanted, replace(options, experts=experts))
"""
MANY_DOCUMENTS = """
import jax, jax.numpy as jnp
from functools import partial
from graft.trainer.attention import attend
from graft.trainer.compute import ComputeOptions, max_packed_documents
from graft.trainer.self_check.kernels import _compare, _normal
packed = ComputeOptions("bfloat16", "cudnn", packed_layout=float(jax.devices()[0].compute_capability) >= 9)
inputs = {name: 0.4 * _normal(name, 2, 1024, heads, 64) for name, heads in (("q", 8), ("k", 2), ("v", 2))}
for documents in (1, max_packed_documents(1024), max_packed_documents(1024) + 1):
    segments = jnp.tile(jnp.arange(1024) * documents // 1024, (2, 1))
    run = lambda options, x: attend(options, x["q"], x["k"], x["v"], segments, None, None)
    _compare("cudnn", partial(run, packed), partial(run, ComputeOptions()), inputs, "bfloat16")
"""


@pytest.mark.parametrize("script", [EVERY_KERNEL, MANY_DOCUMENTS], ids=["every kernel", "many documents"])
def test_gpu_kernels_agree_with_the_plain_ones(script):
    done = subprocess.run([sys.executable, "-c", script], env=ON_GPU, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_benchmark_trains_the_1b_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = graft_json("doctor", "--bench", env=ON_GPU)
    print(result["report"])
    assert not any(result["bench"]["self_check"].values()) and not result["bench"]["training"]["scaled_down"]


def test_a_gpu_run_follows_the_cpu_and_resumes(tmp_path):
    model = tiny_model(tmp_path / "model", head_dim=64)
    optimizer = {"learning_rate": 0.003, "warmup_steps": 2, "final_rate_share": 1}
    config = write_yaml(tmp_path / "train.yaml", train_settings(model, sequence_length=128, optimizer=optimizer))
    graft("train", config, tmp_path / "cpu", "--set", "accelerator=cpu")
    for steps in (4, 6):
        settings = [f"--set={setting}" for setting in ("accelerator=gpu", "precision=auto", f"steps={steps}")]
        said = graft("train", config, tmp_path / "gpu", *settings, env=ON_GPU).stderr
    assert "bfloat16, cudnn attention" in said and "Resuming after step 4" in said
    assert "The self-check passed" in said
    np.testing.assert_allclose(losses(tmp_path / "gpu"), losses(tmp_path / "cpu"), atol=0.03)


def test_a_gpu_scores_as_the_cpu_does(tiny):
    command = ["eval", tiny, "--text", SAMPLE / "en.valid.jsonl"]
    gpu, cpu = (graft_json(*command, f"--set=accelerator={device}", env=ON_GPU) for device in ("gpu", "cpu"))
    assert gpu["bits_per_byte"] == pytest.approx(cpu["bits_per_byte"], rel=0.01)
