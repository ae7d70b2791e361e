"""Gemma 3 and Mistral 3 train, evaluate and plan through their text decoders, and keep their vision towers."""

import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.export import ExportConfig, export
from graft.commands.plan import plan
from graft.commands.train import TrainConfig
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.weights.training.rewrite import rewrite_checkpoint
from graft.weights.training.saved import SavedState
from tests.support.multimodal import PROCESSOR_FILES, WRAPPER_TYPES, tiny_wrapper, vision_tensors
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors
from tests.support.training import (
    decoder_logits,
    load_decoder,
    losses,
    single_documents,
    train_here,
    train_settings,
    weight_bytes,
)

CASES = {"gemma3": ("gemma3", "published"), "mistral3": ("mistral3", "published"), "nested": ("mistral3", "nested")}
TEXT = "The river rises in the hills and runs to the sea."


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each case, a finished `run` whose starting model has since moved to `source`."""
    root = tmp_path_factory.mktemp("wrappers")
    for name, (model_type, layout) in CASES.items():
        base = tiny_wrapper(root / name / "base", model_type, dtype=ml_dtypes.bfloat16, layout=layout)
        train_here(base, root / name / "run")
        base.rename(root / name / "source")
    return root


def assert_holds_the_vision_side(folder, source):
    def described(tensors):
        return {name: (values.dtype, values.shape, values.tobytes()) for name, values in tensors.items()}

    found, original = load_tensors(folder), load_tensors(source)
    assert found.keys() == original.keys()
    assert described(vision_tensors(found)) == described(vision_tensors(original)) != {}
    for name in PROCESSOR_FILES:
        assert (folder / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_training_changes_the_decoder_and_nothing_else(runs, name):
    assert_holds_the_vision_side(runs / name / "run" / "model", runs / name / "source")
    before, after = load_tensors(runs / name / "source"), load_tensors(runs / name / "run" / "model")
    unchanged = {tensor for tensor, values in before.items() if np.array_equal(values, after[tensor])}
    assert unchanged == vision_tensors(before).keys()


@pytest.mark.parametrize("optimizer", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_any_checkpoint_exports_whole_without_its_source(runs, name, optimizer, tmp_path):
    checkpoint = runs / name / "run" / "checkpoints" / "4"
    export(ExportConfig(model=checkpoint, format="hf", optimizer=optimizer), tmp_path / "export")
    assert_holds_the_vision_side(tmp_path / "export", runs / name / "source")
    if optimizer:
        train_here(tmp_path / "export", tmp_path / "out", out_dtype="bfloat16", restart=True)
        assert losses(tmp_path / "out") == losses(runs / name / "run")[4:]
        assert weight_bytes(tmp_path / "out") == weight_bytes(runs / name / "run")


def test_a_moved_checkpoint_keeps_its_vision_tower_and_damage_to_it_is_found(runs, tmp_path):
    moved = tmp_path / "moved"
    rewrite_checkpoint(locate(runs / "gemma3" / "run" / "checkpoints" / "4"), locate(moved), 2, None)
    export(ExportConfig(model=moved, format="hf"), tmp_path / "export")
    assert_holds_the_vision_side(tmp_path / "export", runs / "gemma3" / "source")

    data = bytearray((moved / "carried.safetensors").read_bytes())
    data[-1] ^= 1
    (moved / "carried.safetensors").write_bytes(data)
    assert len(SavedState(locate(moved)).damage()) == 1
    with pytest.raises(InputError, match="fails its checksum"):
        export(ExportConfig(model=moved, format="hf"), tmp_path / "damaged")
    (moved / "carried.safetensors").unlink()
    with pytest.raises(InputError, match=r"carried\.safetensors is missing"):
        SavedState(locate(moved))


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_plan_counts_the_decoder_from_the_config_alone(runs, model_type, tmp_path):
    tensors = load_tensors(runs / model_type / "source")
    shutil.copy(runs / model_type / "source" / "config.json", tmp_path)
    expected = sum(values.size for name, values in tensors.items() if name not in vision_tensors(tensors))
    assert plan(TrainConfig(**train_settings(tmp_path)), "v5e-1")["parameters"] == expected


def test_transformers_loads_the_results_and_agrees_on_logits_and_loss(runs, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    cases, ours = [], []
    for name in CASES:
        decoder, params = load_decoder(runs / name / "run" / "model")
        ids = [decoder.tokenizer.start, *decoder.tokenizer.encode([TEXT])[0]]
        ours.append(decoder_logits(decoder.architecture, params, single_documents([ids]))[0])
        cases.append({"model": str(runs / name / "run" / "model"), "ids": ids, "logits": str(tmp_path / f"{name}.npy")})
    run_oracle(Path(__file__).parent / "oracles" / "reading.py", json.dumps(cases))

    config = EvalConfig(models=[case["model"] for case in cases], text=tmp_path / "text.txt", precision="float32")
    for case, logits, result in zip(cases, ours, evaluate(config)["models"], strict=True):
        expected, ids = np.load(case["logits"]), case["ids"]
        np.testing.assert_allclose(logits, expected, atol=1e-4)
        nats = -log_softmax(expected.astype(np.float64), axis=-1)[np.arange(len(ids) - 1), ids[1:]].sum()
        assert result["text"]["text"]["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(TEXT), rel=1e-4)
