"""The balance loss, the experts' load, and steps on eight CPU devices. GRAFT_EXHAUSTIVE=1 tries more meshes."""

import itertools
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import Role, param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import OptimizerConfig
from graft.trainer.data import Batch
from graft.trainer.devices import build_mesh
from graft.trainer.model.moe import load_metrics
from graft.trainer.sharding import MESH_AXES, global_batch
from graft.trainer.train_step import TrainStep, loss_fn
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.families import tiny_family
from tests.support.outside import run_oracle
from tests.support.training import load_decoder, metrics, one_device, single_documents, train_here
from tests.trainer.cases import TOKENS, case_config, seeded_values
from tests.trainer.test_meshes import on_eight_devices

EXPERTS, INTERMEDIATE = 6, 40  # sizes that nothing else in the models has
MODELS = {
    "qwen3_5_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "linear_num_key_heads": 4},
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE},
}
# A model, a kernel, and the sizes of data, fsdp, expert, context and tensor.
RUNS = [("qwen3_5_moe", "batched", "21122"), ("qwen3_5_moe", "ragged", "12221")]
if EXHAUSTIVE:
    MESHES = ["81111", "18111", "11181", "12212", "22211", "11222", "21212"]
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


def two_steps(name, kernel, sizes, grad_accum_steps):
    """Returns the metrics of two steps on packed documents, and the compiled program."""
    config = case_config(name) | MODELS[name] | {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5}
    arch, sizes = read_architecture(ModelConfig(config)), list(map(int, sizes))
    mesh = build_mesh(dict(zip(MESH_AXES, sizes, strict=True)), jax.devices()[: np.prod(sizes)])
    trainable = {name: None for name, param in param_table(arch).items() if param.role is not Role.BUFFER}
    options = ComputeOptions(experts=kernel, remat="light" if grad_accum_steps > 1 else "none")
    step, shape = (
        TrainStep(arch, options, OptimizerConfig(), trainable, mesh),
        (grad_accum_steps, 16 // grad_accum_steps, 16),
    )
    abstract = step.abstract_state().params
    state = step.init_state({n: jax.device_put(seeded_values(n, x.shape), x.sharding) for n, x in abstract.items()})

    random = np.random.default_rng(0)
    ids, starts = random.integers(0, 50, (16, 17)), random.random((16, 17)) < 0.15
    positions = np.arange(17) - np.maximum.accumulate(np.where(starts, np.arange(17), 0), axis=1)
    parts = ids[:, :-1], np.where(starts, -1, ids)[:, 1:], starts.cumsum(axis=1)[:, :-1], positions[:, :-1]
    batch = global_batch(lambda rows: Batch(*(part[rows].astype(np.int32) for part in parts)), 0, shape, mesh)
    compiled, found = step.lower(shape).compile({"xla_backend_optimization_level": 0}), []
    for _ in range(2):
        state, step_metrics = compiled(state, batch, np.float32(0.001))
        found += map(float, jax.tree.leaves(step_metrics))
    return found, compiled.as_text()


def print_runs():
    alone = {name: two_steps(name, "dense", "11111", 1)[0] for name in {run[0] for run in RUNS}}
    print(json.dumps([[alone[run[0]], *two_steps(*run, grad_accum_steps=2)] for run in RUNS]))


@pytest.fixture(scope="module")
def runs():
    done = on_eight_devices("from tests.trainer.test_moe import print_runs; print_runs()")
    assert "Involuntary full remat" not in done.stderr
    return dict(zip(RUNS, json.loads(done.stdout), strict=True))


def test_the_mesh_the_kernel_and_gradient_accumulation_change_no_metric(runs):
    for run, (alone, found, _) in runs.items():
        np.testing.assert_allclose(found, alone, rtol=2e-5, atol=1e-4, equal_nan=False, err_msg=str(run))


def test_no_device_holds_every_expert_or_a_whole_gradient(runs):
    for (_, _, sizes), (_, _, program) in runs.items():
        whole = rf"[\[,]{EXPERTS},({INTERMEDIATE},32|32,{INTERMEDIATE})\]"
        (signature,) = re.findall("\nENTRY .*", program)
        assert bool(re.search(whole, signature)) == (sizes == "81111")
        if sizes[2] != "1" or sizes[4] != "1":  # or else a layer's experts are gathered while it runs
            assert not re.search(whole, program)
        if sizes[1] != "1" or sizes[3] != "1":
            assert re.search(r"= f32\[\d+,\d+,\d+\]\S* reduce-scatter\(", program)
