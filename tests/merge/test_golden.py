"""Every deterministic method against values that mergekit produced. This needs no oracle."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from graft.merge.methods import METHODS
from tests.merge.cases import RANDOM
from tests.merge.golden.make import CASES, FILE, MODELS, flatten, write_model
from tests.merge.support import merged

GOLDEN = load_file(FILE)


@pytest.mark.parametrize("name", CASES)
def test_values_are_mergekits(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in MODELS:
        write_model(tmp_path / model, GOLDEN[model])
    np.testing.assert_allclose(flatten(merged(CASES[name], tmp_path / "out")), GOLDEN[name], rtol=2e-5, atol=2e-6)


def test_every_deterministic_method_has_golden_values():
    assert METHODS.keys() - set(RANDOM) <= GOLDEN.keys() & CASES.keys()
