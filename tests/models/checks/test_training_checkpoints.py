"""The tools on what the trainer saves."""

import numpy as np
import pytest

from graft.commands.heal import HealConfig, heal
from graft.commands.inspect import InspectConfig, inspect
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from tests.support.tiny import load_tensors
from tests.support.training import flip_a_bit, saved_run


def test_a_checkpoint_is_described_rewritten_healed_and_verified(tmp_path):
    run = saved_run(tmp_path)
    saved, moved = str(run / "checkpoints" / "6"), tmp_path / "moved"
    first = reshard(ReshardConfig(model=saved, shards=2), moved)
    assert first["step"] == 6 and reshard(ReshardConfig(model=saved, shards=2), moved) == first
    result = inspect(InspectConfig(models=[saved, str(moved)]))
    assert result["findings"] == [] and result["distances"][0]["distance"] == 0
    assert result["models"][1]["training"]["optimizer_bytes"] >= 8 * result["models"][1]["parameters"]
    with pytest.raises(InputError, match="graft export"):
        reshard(ReshardConfig(model=saved, dtype="bf16"), tmp_path / "cast")

    files = heal(HealConfig(model=str(moved)), tmp_path / "healed")["files"]
    np.testing.assert_equal(load_tensors(tmp_path / "healed"), load_tensors(run / "model"))
    assert {"config.json", "tokenizer.json"} < set(files) and not any(
        "state" in name or "manifest" in name for name in files
    )

    flip_a_bit(moved)
    assert {finding["kind"] for finding in inspect(InspectConfig(models=str(moved)))["findings"]} == {"checksum"}
