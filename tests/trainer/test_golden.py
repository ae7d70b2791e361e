"""Values that transformers and torch computed, so that these tests need neither. golden/make.py stores them."""

from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.models.config import ModelConfig
from graft.models.families import read_architecture, stored_layouts
from graft.models.families.family import FUSED_EXPERTS
from graft.models.params import Axis, Param, Role
from graft.trainer.config import OptimizerConfig
from graft.trainer.train_step import build_optimizer
from tests.support.families import tiny_family
from tests.support.tiny import read_json
from tests.support.training import decoder_logits, load_decoder, single_documents
from tests.trainer.cases import GOLDEN_CASES, MUON_SHAPES, TOKENS, case_config, seeded_values, seeded_weight

EXPECTED = read_json(Path(__file__).parent / "golden" / "expected.json")


def seeded_model(folder, name):
    """Writes the model that golden/make.py builds. Each value follows from its name in transformers' own layout."""
    config = ModelConfig(case_config(name))
    arch = read_architecture(config)
    layout = next((each for each in stored_layouts(config) if each.stored == FUSED_EXPERTS), stored_layouts(config)[0])
    tensors = {name: seeded_weight(name, tensor.shape) for name, tensor in layout.tensors(arch).items()}
    save_file(tensors, tiny_family(folder, name) / "model.safetensors")
    return folder


def first_update(optimizer, grads):
    """Returns an optimizer's first update for one stack of projections."""
    table = {"w": Param("w", grads.shape, (Axis.LAYER, Axis.MLP, Axis.HIDDEN), Role.PROJECTION)}
    transform, params = build_optimizer(OptimizerConfig(name=optimizer), table), {"w": np.zeros_like(grads)}
    updates, _ = jax.jit(transform.update)({"w": grads}, transform.init(params), params)
    return np.asarray(updates["w"])


@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_logits_are_those_of_transformers(tmp_path, name):
    decoder, params = load_decoder(seeded_model(tmp_path, name))
    logits = decoder_logits(decoder.architecture, params, single_documents(TOKENS[:1]))
    np.testing.assert_allclose(logits[0, -1, :8], EXPECTED["logits"][name], atol=3e-4)


@pytest.mark.parametrize("name", MUON_SHAPES)
def test_muon_updates_each_matrix_as_torch_does(name):
    grad, expected = seeded_values(name, MUON_SHAPES[name]), EXPECTED["muon"][name]
    for update in first_update("muon", np.stack([grad, 100 * grad])):
        # torch orthogonalizes in bfloat16.
        assert np.linalg.norm(update) == pytest.approx(expected["norm"], rel=0.02)
        np.testing.assert_allclose(update[0, :8], expected["start"], atol=0.02)


def test_adafactor_clips_each_matrix_on_its_own():
    """Before clipping, the uneven gradient's update has an RMS far above 1, and the constant one's has exactly 1."""
    uneven, constant = np.diag(np.geomspace(0.01, 1, 128)), np.ones((128, 128))
    updates = first_update("adafactor", np.stack([uneven, constant]).astype(np.float32))
    np.testing.assert_allclose(np.sqrt(np.mean(updates**2, axis=(1, 2))), [1, 1], rtol=1e-4)
