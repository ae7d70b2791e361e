"""A file that is saved anew while it is open is never read as a blend of both versions."""

import os
import shutil

import pytest

from graft.core.errors import InputError
from graft.models.lookup import open_model
from tests.support.tiny import tiny_model


def test_a_file_overwritten_in_place_is_refused_at_the_next_read(tmp_path):
    old, new = (tiny_model(tmp_path / str(seed), seed) / "model.safetensors" for seed in range(2))
    os.utime(old, (1, 1))
    weights = open_model(old.parent).weights
    weights.read("model.norm.weight")
    shutil.copyfile(new, old)
    with pytest.raises(InputError, match="changed while it was being read"):
        weights.read("lm_head.weight")
