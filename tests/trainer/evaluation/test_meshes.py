"""Tasks and generation give one answer on one device and on several, with each kind of layer."""

import os
import subprocess
import sys

import pytest

from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import ROOT

ON_FOUR_DEVICES = """
import sys
from pathlib import Path
import jax, numpy as np
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import TrainConfig
from graft.trainer.devices import build_mesh
from graft.trainer.evaluation import scoring
from graft.trainer.evaluation.generation import Generator
from graft.trainer.evaluation.validation import TaskScorer
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.model_io import load_params
from tests.support.families import tiny_family
from tests.trainer.evaluation.support import ITEMS, write_task

folder = Path(sys.argv[1])
decoder = open_decoder(open_model(tiny_family(folder / "model", sys.argv[2])))
config = TrainConfig(model="m", data="d", steps=1, tasks={"t": write_task(folder / "t.jsonl", ITEMS)})
mesh = build_mesh({"context": 2, "fsdp": 2}, jax.devices())
in_training = TaskScorer(config, decoder, ComputeOptions(), mesh)
scoring.MEMORY_BYTES = 1

def results(mesh):
    model = LayerwiseModel(decoder, "float32", False, mesh)
    [(sums, _), _] = scoring.score_packed(model, [in_training.tasks.packed] * 2, lambda size: None)
    generator = Generator(model, 1)
    return sums, *(generator.next_logits({0: list(range(3, end))})[0] for end in (12, 13))

alone = results(None)
for found, expected in zip(results(build_mesh({"fsdp": 2, "tensor": 2}, jax.devices())), alone):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
items = in_training(load_params(decoder, mesh))["t"].items
np.testing.assert_allclose(np.concatenate([item.log_probs for item in items]), alone[0], rtol=1e-4, atol=1e-3)
"""


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma4"] if EXHAUSTIVE else [])
def test_a_mesh_changes_no_log_probability(name, tmp_path):
    command, environment = [sys.executable, "-c", ON_FOUR_DEVICES, tmp_path, name], {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
