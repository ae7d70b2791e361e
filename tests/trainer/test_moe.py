"""The balance loss, the experts' load, and steps on eight CPU devices. GRAFT_EXHAUSTIVE=1 tries more meshes."""

import itertools
import json
import re
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

from graft.trainer.compute import ComputeOptions
from graft.trainer.config import OptimizerConfig
from graft.trainer.model.moe import load_metrics
from graft.trainer.train_step import TrainStep, loss_fn
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.families import tiny_family
from tests.support.outside import run_oracle
from tests.support.training import load_decoder, metrics, one_device, single_documents, train_here
from tests.trainer.cases import TOKENS, case_config
from tests.trainer.mesh_steps import eight_devices, mesh_sizes, two_steps

EXPERTS, INTERMEDIATE = 6, 40  # sizes that nothing else in the models has
MODELS = {
    "qwen3_5_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "linear_num_key_heads": 4},
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE},
}
RUNS = [("qwen3_5_moe", "batched", "21122"), ("qwen3_5_moe", "ragged", "12221")]  # a model, a kernel and a mesh
if EXHAUSTIVE:
    MESHES = ["81111", "18111", "12141", "12212", "22211", "11222", "21212"]
    RUNS += itertools.product(MODELS, ["tiled", "ragged", "batched"], MESHES)


def test_the_balance_loss_and_its_gradient_match_transformers(tmp_path):
    batch = single_documents(TOKENS)
    batch.targets[0, 10:] = -1  # padding
    folder = tiny_family(tmp_path, "qwen3_moe", router_aux_loss_coef=0.5)
    sequences = json.dumps([batch.tokens.tolist(), batch.targets.tolist()])
    (expected,) = run_oracle(Path(__file__).parent / "oracles" / "balance.py", sequences, folder)

    decoder, params = load_decoder(folder)
    arch, count = decoder.architecture, (batch.targets >= 0).sum()
    coefficient = TrainStep(arch, ComputeOptions(), OptimizerConfig(), {}, one_device()).balance_coefficient

    def objective(params):
        sums = loss_fn(arch, ComputeOptions(), params, batch, balance_coefficient=coefficient)
        return sums.objective / count, sums

    grads, sums = jax.jit(jax.grad(objective, has_aux=True))(params)
    assert sums.balance_loss / count == pytest.approx(expected["balance_loss"], abs=1e-5)
    np.testing.assert_allclose(grads["layers.mlp.gate.weight"], expected["router_grads"], atol=1e-6)
    assert set(sums.expert_counts_LN.sum(axis=1).tolist()) == {2 * count}


def test_load_is_a_multiple_of_an_even_share():
    found = load_metrics(np.float32([[2, 2, 2, 2], [5, 2, 1, 0]]))
    assert found == {"expert_load_max": 2.5, "expert_load_min": 0, "unused_experts": 1}


def test_a_run_logs_the_load_and_takes_the_balance_loss_from_its_config(tmp_path):
    model = tiny_family(tmp_path / "model", "mixtral", num_hidden_layers=1, router_aux_loss_coef=0.0)
    optimizer = {"learning_rate": 0.01, "warmup_steps": 0, "balance_loss": 1}
    train_here(model, tmp_path / "out", optimizer=optimizer, checkpoint={}, steps=8)
    first, *_, last = metrics(tmp_path / "out")
    assert first["expert_load_max"] > last["expert_load_max"] >= 1 >= last["expert_load_min"]
    assert first["balance_loss"] > last["balance_loss"] and last["unused_experts"] == 0


@pytest.fixture(scope="module")
def on_eight_devices():
    with eight_devices() as call:
        yield call


@cache
def run_on(name, kernel, mesh):
    config = case_config(name) | MODELS[name] | {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5}
    if mesh == "11111":
        return two_steps(mesh, config, ComputeOptions(experts=kernel), (1, 16, 16))
    return two_steps(mesh, config, ComputeOptions(experts=kernel, remat="light"), (2, 8, 16))


@pytest.mark.parametrize(("name", "kernel", "mesh"), RUNS)
def test_the_mesh_the_kernel_and_gradient_accumulation_change_no_metric(on_eight_devices, name, kernel, mesh):
    (found, _), (alone, _) = (on_eight_devices(run_on, name, *run) for run in ((kernel, mesh), ("dense", "11111")))
    np.testing.assert_allclose(found, alone, rtol=2e-5, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("name", "kernel", "mesh"), RUNS)
def test_no_device_holds_every_expert_or_a_whole_gradient(on_eight_devices, name, kernel, mesh):
    sizes, (_, program) = mesh_sizes(mesh), on_eight_devices(run_on, name, kernel, mesh)
    experts = rf"[\[,]{EXPERTS},({INTERMEDIATE},32|32,{INTERMEDIATE})\]"
    (signature,) = re.findall("\nENTRY .*", program)
    for whole in (experts, r"\[384,32\]"):  # the second is the embedding, and the head
        assert bool(re.search(whole, signature)) == (sizes["data"] == 8)
    if sizes["expert"] * sizes["tensor"] > 1:  # or else a layer's experts are gathered while it runs
        assert not re.search(experts, program)
    if sizes["fsdp"] * sizes["context"] > 1:
        assert re.search(r"= f32\[\d+,\d+,\d+\]\S* reduce-scatter\(", program)
