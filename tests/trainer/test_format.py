"""The checkpoint format: its stored names, its manifest's versions, and the private layouts that it relies on."""

import json
import shutil

import jax
import numpy as np
import pytest
import xxhash

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.trainer.array_names import tensor_names
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import OptimizerConfig
from graft.trainer.orbax_arrays import save_arrays
from graft.trainer.train_step import TrainStep
from graft.weights.training.arrays import ArrayStore
from graft.weights.training.manifest import Damaged, TensorNames, read_manifest, write_manifest
from graft.weights.training.rewrite import rewrite_checkpoint
from graft.weights.training.saved import SavedState, SavedTensors
from tests.support.tiny import load_tensors, read_json, write_json
from tests.support.training import losses, one_device, saved_run, train_here, weight_bytes

NORM, UP = "norm.weight", "layers.mlp.up_proj.weight"
NORM_TENSOR, UP_TENSOR = "model.norm.weight", "model.layers.*.mlp.up_proj.weight"
STORED_NAMES = {
    "adamw": {
        "count": "count",
        **{f"{slot}:{NORM}": f"{slot}:{NORM_TENSOR}" for slot in ("mu", "nu")},
        **{f"{slot}:{UP}": f"{slot}:{UP_TENSOR}" for slot in ("mu", "nu")},
    },
    "adafactor": {
        "count": "count",
        **{f"{slot}:{NORM}": f"{slot}:{NORM_TENSOR}" for slot in ("v_row", "v_col", "v")},
        **{f"{slot}:{UP}": f"{slot}:{UP}" for slot in ("v_row", "v_col")},  # too small to factor
        f"v:{UP}": f"v:{UP_TENSOR}",
    },
    "muon": {
        **{name: name for name in ("adam:count", "muon:count", "muon:ns_coeffs")},
        **{f"{slot}:{NORM}": f"{slot}:{NORM_TENSOR}" for slot in ("adam:mu", "adam:nu")},
        f"muon:mu:{UP}": f"muon:mu:{UP_TENSOR}",
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("saved"))


def edit_manifest(folder, without=(), **changes):
    manifest = {k: v for k, v in read_json(folder / "manifest.json").items() if k not in ("checksum", *without)}
    manifest |= changes
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    write_json(folder / "manifest.json", manifest | {"checksum": checksum})
    return checksum


@pytest.mark.parametrize("optimizer", STORED_NAMES)
def test_stored_names_do_not_change(tiny, optimizer):
    decoder = open_decoder(open_model(tiny))
    trainable = {NORM: None, UP: None}
    step = TrainStep(decoder.architecture, ComputeOptions(), OptimizerConfig(name=optimizer), trainable, one_device())
    names = {array: names.pattern for array, names in tensor_names(step.abstract_state(), decoder).items()}
    of_optimizer = {name.removeprefix("optimizer:"): names[name] for name in names if name.startswith("optimizer:")}
    assert of_optimizer == STORED_NAMES[optimizer]
    assert names[f"weights:{UP}"] == UP_TENSOR
    assert names["weights:lm_head.weight"] == "lm_head.weight"


def test_a_checkpoint_of_version_1_opens_moves_and_resumes(run, tmp_path):
    old = shutil.copytree(run / "checkpoints" / "6", tmp_path / "6")
    checksum = edit_manifest(old, without=("indices", "carried", "placements"), format=1)
    weights = open_model(old).weights
    assert weights.fingerprint == checksum
    assert {name: weights.read(name).tobytes() for name in weights.tensors} == weight_bytes(run)

    old = shutil.copytree(run / "checkpoints" / "4", tmp_path / "4")
    edit_manifest(old, without=("indices", "carried", "placements"), format=1)
    rewrite_checkpoint(locate(old), locate(tmp_path / "out" / "checkpoints" / "4"), None, None)
    train_here(run.parent / "base", tmp_path / "out")
    assert losses(tmp_path / "out") == losses(run)[4:]
    assert weight_bytes(tmp_path / "out") == weight_bytes(run)


def test_a_checkpoint_of_version_2_opens(run, tmp_path):
    edit_manifest(old := shutil.copytree(run / "checkpoints" / "6", tmp_path / "6"), without=["placements"], format=2)
    weights = open_model(old).weights
    assert {name: weights.read(name).tobytes() for name in weights.tensors} == weight_bytes(run)


def test_a_newer_version_is_refused_and_is_not_damage(run, tmp_path):
    edit_manifest(newer := shutil.copytree(run / "checkpoints" / "6", tmp_path / "6"), format=4)
    with pytest.raises(InputError, match="has format 4"):
        read_manifest(locate(newer))


def test_a_manifest_names_no_file_outside_its_folder(run, tmp_path):
    folder = shutil.copytree(run / "checkpoints" / "6", tmp_path / "6")
    shutil.copy(folder / "config.json", tmp_path)
    edit_manifest(folder, files={"../config.json": read_json(folder / "manifest.json")["files"]["config.json"]})
    with pytest.raises(Damaged, match=r"config\.json is missing"):
        read_manifest(locate(folder))


def test_an_array_can_stack_the_experts_of_some_layers(tmp_path):
    values, folder = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5), locate(tmp_path)
    sums, writing = save_arrays(folder / "state", {"weights:w1": jax.numpy.asarray(values)})
    writing.result()
    write_json(tmp_path / "train_config.json", {})
    write_manifest(folder, 1, sums, {"weights:w1": TensorNames("layers.*.experts.*.w1", ((1, 3),))}, {}, [])
    weights = SavedTensors(SavedState(folder), "weights")
    assert list(weights.tensors) == [f"layers.{layer}.experts.{e}.w1" for layer in (1, 3) for e in range(3)]
    np.testing.assert_array_equal(weights.read("layers.3.experts.2.w1"), values[1, 2])


def test_orbax_keeps_the_layout_that_graft_reads_without_it(run):
    """That is zarr3 arrays under their own names, in an OCDBT store at state/state."""
    array = ArrayStore(locate(run / "checkpoints" / "6")).open(f"weights:{NORM}")
    np.testing.assert_array_equal(array.read().result(), load_tensors(run / "model")[NORM_TENSOR])
