"""Fingerprints of models."""

import json
import os
import shutil

import numpy as np
import pytest
import xxhash
from safetensors.numpy import save_file

from graft.core.fingerprint import Change, digest
from graft.models.fingerprint import compare_model, fingerprint_model
from graft.models.lookup import open_model

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_bytes(b"{}")
    save_weights(tmp_path / "model", VALUES)
    os.utime(tmp_path / "model" / "model.safetensors", (1, 1))
    return tmp_path / "model"


def save_weights(folder, values):
    save_file({"layer.weight": values}, folder / "model.safetensors")


def change(stored, reference, side_files=()):
    model = open_model(reference)
    return compare_model(stored, fingerprint_model(model, side_files), model)


def test_a_copy_is_the_same_model_and_other_values_are_not(folder, tmp_path):
    stored = fingerprint_model(open_model(folder)).to_json()
    assert change(stored, shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)) is Change.SAME
    save_weights(folder, -VALUES)
    assert change(stored, folder) is Change.CHANGED


def test_a_side_file_counts_only_if_it_is_named(folder):
    without = fingerprint_model(open_model(folder)).to_json()
    named = fingerprint_model(open_model(folder), ["vocab.json"]).to_json()
    (folder / "vocab.json").write_bytes(b"{}")
    assert change(without, folder) is Change.SAME
    assert change(named, folder, ["vocab.json"]) is Change.CHANGED


def test_an_adapters_weights_and_settings_count(folder, tmp_path):
    def save_adapter(alpha, scale):
        (tmp_path / "lora").mkdir(exist_ok=True)
        settings = {"peft_type": "LORA", "r": 1, "lora_alpha": alpha}
        (tmp_path / "lora" / "adapter_config.json").write_bytes(json.dumps(settings).encode())
        factors = {"A": np.full((1, 4), scale, np.float32), "B": np.ones((3, 1), np.float32)}
        tensors = {f"base_model.model.layer.lora_{name}.weight": values for name, values in factors.items()}
        save_file(tensors, tmp_path / "lora" / "adapter_model.safetensors")
        return f"{folder}+{tmp_path / 'lora'}"

    stored = fingerprint_model(open_model(save_adapter(1, 1))).to_json()
    assert change(stored, save_adapter(1, 1)) is Change.SAME
    assert change(stored, save_adapter(2, 1)) is Change.CHANGED
    assert change(stored, save_adapter(1, 2)) is Change.CHANGED


def test_a_quantized_model_that_can_only_be_copied_has_a_fingerprint(folder):
    (folder / "config.json").write_bytes(b'{"quantization_config": {"quant_method": "gptq"}}')
    assert list(fingerprint_model(open_model(folder)).files) == ["model.safetensors"]


def test_a_hub_model_is_known_by_its_commit(hub, folder):
    hub.publish("org/name", folder)
    stored = fingerprint_model(open_model("org/name")).to_json()
    open_model("org/name").download()
    assert change(stored, "org/name") is Change.SAME
    save_weights(folder, -VALUES)
    hub.publish("org/name", folder)
    assert change(stored, "org/name") is Change.CHANGED


def test_what_merge_and_expand_stored_in_version_1_is_still_checked(folder):
    size = (folder / "model.safetensors").stat().st_size
    by_merge = digest(f"{size} {size}-1000000000")
    values = xxhash.xxh3_128_hexdigest(VALUES.tobytes())
    by_expand = {"stamp": by_merge, "values": values, "content": xxhash.xxh3_128_hexdigest(f"{values}{{}}".encode())}
    assert (change(by_merge, folder), change(by_expand, folder)) == (Change.SAME, Change.SAME)
    save_weights(folder, VALUES)  # merge stored only the date
    assert (change(by_merge, folder), change(by_expand, folder)) == (Change.CHANGED, Change.SAME)
    save_weights(folder, -VALUES)
    assert change(by_expand, folder) is Change.CHANGED
