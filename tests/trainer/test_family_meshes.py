"""Each kind of layer gives one answer on any mesh, and its run resumes on another."""

import json

import numpy as np
import pytest

from tests.support.families import EVERY_CASE, tiny_family
from tests.support.tiny import load_tensors
from tests.support.training import losses, metrics, train_here
from tests.trainer.cases import CASES
from tests.trainer.test_meshes import on_eight_devices

# At ten times this rate, a change of the last bit of a random Qwen3.5's weights moves its fourth loss by 0.005.
SETTINGS = {"steps": 4, "optimizer": {"learning_rate": 0.001, "warmup_steps": 2}}
ON_TWO_MESHES = """
import json, sys, shutil
from tests.support.training import train_here
from graft.trainer import model_io
model_io.PIECE_VALUES = 5000
model, out, settings, *meshes = sys.argv[1:]
for sizes in meshes:
    mesh = dict(zip(("data", "fsdp", "expert", "context", "tensor"), map(int, sizes)))
    for later in ("model", "checkpoints/4"):
        shutil.rmtree(f"{out}/{later}", ignore_errors=True)
    train_here(model, out, mesh=mesh, **json.loads(settings))
"""
# The sizes of data, fsdp, expert, context and tensor: for the first two steps, and then for the last two.
# Between them, the two meshes use every axis. Delta nets have two key heads, for `context` or for `tensor`.
DENSE, EXPERTS = ("12122", "24111"), ("11222", "22211")
DELTA_NETS = {"qwen3_5": ("14112", "22121"), "qwen3_5_moe": ("12212", "22121")}


def meshes_of(name):
    return DELTA_NETS.get(name, EXPERTS if any("experts" in key for key in CASES[name][1]) else DENSE)


@pytest.mark.parametrize("name", EVERY_CASE or ["qwen3_5_moe"])
def test_a_run_that_moves_between_meshes_is_that_of_one_device(tmp_path, name):
    model, one, eight = tiny_family(tmp_path / "model", name), tmp_path / "one", tmp_path / "eight"
    train_here(model, one, **SETTINGS)
    said = on_eight_devices(ON_TWO_MESHES, model, eight, json.dumps(SETTINGS), *meshes_of(name)).stderr
    assert "Resuming after step 2" in said and "Involuntary full remat" not in said
    np.testing.assert_allclose(losses(eight), losses(one), atol=1e-4)
    norms, expected = ([line["gradient_norm"] for line in metrics(out)] for out in (eight, one))
    np.testing.assert_allclose(norms, expected, rtol=1e-3)  # Adam would hide a gradient of the wrong scale
    found = load_tensors(eight / "model")
    for tensor, values in load_tensors(one / "model").items():
        np.testing.assert_allclose(found[tensor], values, atol=2e-3, err_msg=tensor)
