"""Each kind of layer gives one answer on any mesh, and its run resumes on another."""

import numpy as np
import pytest

from tests.support.families import EVERY_CASE, tiny_family
from tests.support.tiny import load_tensors
from tests.support.training import losses, train_here
from tests.trainer.cases import CASES
from tests.trainer.test_meshes import on_eight_devices

ON_TWO_MESHES = """
import sys, shutil
from tests.support.training import train_here
from graft.trainer import model_io
model_io.PIECE_VALUES = 5000
model, out, *meshes = sys.argv[1:]
for sizes in meshes:
    mesh = dict(zip(("data", "fsdp", "expert", "context", "tensor"), map(int, sizes)))
    for later in ("model", "checkpoints/4"):
        shutil.rmtree(f"{out}/{later}", ignore_errors=True)
    train_here(model, out, mesh=mesh, steps=4)
"""
# The sizes of data, fsdp, expert, context and tensor: for the first two steps, and then for the last two.
SAMPLE = [("qwen3_5_moe", "12212", "24111"), ("gemma4", "12122", "18111")]


def meshes_of(name):
    has_experts, has_delta_nets = any("experts" in key for key in CASES[name][1]), name.startswith("qwen3_5")
    first = "12212" if has_experts else "14112"
    return [(name, first, "81111"), (name, "18111", "22112" if has_delta_nets else "21122")]


@pytest.mark.parametrize(
    ("name", "first", "second"), SAMPLE + [each for name in EVERY_CASE for each in meshes_of(name)]
)
def test_a_run_that_moves_between_meshes_is_that_of_one_device(tmp_path, name, first, second):
    model, one, eight = tiny_family(tmp_path / "model", name), tmp_path / "one", tmp_path / "eight"
    train_here(model, one, steps=4)
    said = on_eight_devices(ON_TWO_MESHES, model, eight, first, second).stderr
    assert "Resuming after step 2" in said and "Involuntary full remat" not in said
    np.testing.assert_allclose(losses(eight), losses(one), atol=1e-4)
    found = load_tensors(eight / "model")
    for tensor, values in load_tensors(one / "model").items():
        np.testing.assert_allclose(found[tensor], values, atol=2e-3, err_msg=tensor)
