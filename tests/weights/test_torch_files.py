"""Adapters that peft wrote and pickles that torch wrote. One call to the oracle makes them all."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.weights import reader as checkpoint
from graft.weights.dtypes import NUMPY
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, read_json, tiny_model, write_json

SOME = {"target_modules": ["q_proj", "k_proj", "down_proj"]}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
CONV1D = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
PATTERNS = {
    "rank_pattern": {r"layers\.0\..*q_proj": 2, "k_proj": 8, "proj": 3},
    "alpha_pattern": {"^model.*down_proj": 1},
}
ADAPTERS = {
    "lora": {"settings": SOME},
    "pickled": {"settings": SOME, "pickled": True},
    "rslora": {"settings": SOME | {"use_rslora": True}},
    "dora": {"settings": SOME | {"use_dora": True}},
    "patterns": {"settings": SOME | PATTERNS},
    "ends": {"settings": ENDS},
    "ends_dora": {"settings": ENDS | {"use_dora": True}},
    "ends_grown": {"settings": ENDS, "rows": 391},
    "saved_grown": {"settings": SOME | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, "rows": 391},
    "gpt2_bias": {"base": "gpt2", "settings": CONV1D | {"bias": "all"}},
    "gpt2_dora": {"base": "gpt2", "settings": CONV1D | {"use_dora": True}},
    "tied_head": {"base": "tied", "settings": SOME | {"modules_to_save": ["lm_head"]}},
    "tied_embedding": {"base": "tied", "settings": SOME | {"modules_to_save": ["embed_tokens"]}},
    "tied_grown": {"base": "tied", "settings": {"target_modules": ["embed_tokens"]}, "rows": 391},
    "tied_kept": {
        "base": "tied",
        "settings": SOME | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    },
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out = tmp_path_factory.mktemp("torch")
    tiny_model(out / "llama")
    tiny_model(out / "tied", tie_word_embeddings=True)
    run_oracle(Path(__file__).with_name("torch_files.py"), out, json.dumps(ADAPTERS))
    return out


def in_tiles(weights, name, tile):
    tensor = weights.tensors[name]
    values = np.empty(tensor.size, NUMPY[tensor.dtype])
    for start in range(0, tensor.size, tile):
        weights.read_flat(name, start, min(tensor.size, start + tile), values[start : start + tile])
    return values.reshape(tensor.shape)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_pefts_weights_in_tiles_of_any_size(made, name):
    base = ADAPTERS[name].get("base", "llama")
    model = pickle.loads(pickle.dumps(open_model(f"{made / base}+{made / name}")))
    expected = {
        key.removeprefix("transformer."): value for key, value in load_file(made / f"{name}.safetensors").items()
    }
    for key, values in expected.items():
        if key == "lm_head.weight" and model.config.values["tie_word_embeddings"]:
            key = "wte.weight" if base == "gpt2" else "model.embed_tokens.weight"
        np.testing.assert_allclose(model.weights.read(key), values, atol=2e-6, rtol=1e-5, err_msg=key, strict=True)
        np.testing.assert_array_equal(in_tiles(model.weights, key, 333), model.weights.read(key))
    assert model.config.values["vocab_size"] == len(expected["lm_head.weight"])


def test_an_adapter_keeps_the_bases_type_and_may_be_followed_by_another(made, tmp_path):
    half = tiny_model(tmp_path / "c++", dtype=NUMPY["BF16"])
    name, base = "model.layers.0.self_attn.q_proj.weight", load_tensors(made / "llama")
    updates = sum(load_file(made / f"{adapter}.safetensors")[name] - base[name] for adapter in ("lora", "rslora"))
    values = open_model(open_model(f"{half}+{made / 'lora'}+{made / 'rslora'}").pinned).weights.read(name)
    assert values.dtype == NUMPY["BF16"]
    np.testing.assert_allclose(values.astype(np.float32), base[name] + updates, atol=0.01)


def test_a_base_and_an_adapter_on_the_hub(made, hub):
    commits = hub.publish("org/base", made / "llama"), hub.publish("org/lora", made / "pickled", revision="v2")
    model = open_model("org/base@main+org/lora@v2")
    assert model.pinned == "org/base@{}+org/lora@{}".format(*commits)
    name = "model.layers.1.mlp.down_proj.weight"
    np.testing.assert_allclose(
        in_tiles(model.weights, name, 999), load_file(made / "pickled.safetensors")[name], atol=2e-6
    )
    model.download()
    assert model.weights.remote_bytes == 0


@pytest.fixture
def adapter(made, tmp_path):
    return shutil.copytree(made / "lora", tmp_path / "adapter")


def change_settings(adapter, **changes):
    write_json(adapter / "adapter_config.json", read_json(adapter / "adapter_config.json") | changes)


def test_an_adapters_own_tokenizer_and_settings_count(made, adapter):
    reference = f"{made / 'llama'}+{adapter}"
    before = open_model(reference)
    assert before.file("tokenizer.json").parent.name == "llama"
    fingerprint = before.weights.fingerprint
    (adapter / "tokenizer.json").touch()
    change_settings(adapter, lora_alpha=7)
    after = open_model(reference)
    assert [after.file(name).parent.name for name in ("tokenizer.json", "generation_config.json")] == [
        "adapter",
        "llama",
    ]
    assert after.weights.fingerprint != fingerprint


def test_an_adapter_with_no_chat_template_keeps_its_bases(made, adapter):
    (adapter / "tokenizer.json").touch()
    assert open_model(f"{made / 'llama'}+{adapter}").file("chat_template.json").parent.name == "llama"
    write_json(adapter / "tokenizer_config.json", {"chat_template": "its own"})
    assert open_model(f"{made / 'llama'}+{adapter}").file("chat_template.json").parent.name == "adapter"


def test_an_adapter_alone_asks_for_its_base(made, adapter):
    change_settings(adapter, base_model_name_or_path="org/base")
    for reference in (adapter, adapter / "adapter_model.safetensors"):
        with pytest.raises(InputError, match=r"as in org/base\+"):
            open_model(reference)
    with pytest.raises(InputError, match="name a PEFT adapter"):
        open_model(f"{made / 'llama'}+{made / 'tied'}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 8}, "should have rank 8"),
        ({"use_dora": True}, "call for lora_A, lora_B, lora_magnitude_vector"),
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the weights"),
        ({"init_lora_weights": "next_month"}, "next_month"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"use_next_month": True}, "use_next_month"),
        ({"rank_pattern": {"(": 4}}, "regular expressions"),
        ({"lora_alpha": "six"}, "must be a number"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused(made, adapter, changes, cause):
    change_settings(adapter, **changes)
    with pytest.raises(InputError, match=cause):
        _ = open_model(f"{made / 'llama'}+{adapter}").weights


@pytest.mark.parametrize(
    ("changes", "cause"), [({"num_hidden_layers": 1}, "base lacks"), ({"hidden_size": 16}, "not fit")]
)
def test_the_wrong_base_is_refused(adapter, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        _ = open_model(f"{tiny_model(tmp_path / 'other', **changes)}+{adapter}").weights


def test_an_adapter_tensor_that_would_go_unused_is_refused(made, adapter):
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.score.weight": np.ones((2, 32))}, file)
    with pytest.raises(InputError, match=r"score\.weight"):
        _ = open_model(f"{made / 'llama'}+{adapter}").weights


@pytest.mark.parametrize("file", ["odd.bin", "nested.bin"])
def test_every_view_in_a_pickle_is_read_as_torch_has_it(made, file, monkeypatch):
    monkeypatch.setattr(checkpoint, "BLOCK_VALUES", 16)
    weights, expected = open_model(made / file).weights, open_model(made / "odd.safetensors").weights
    assert weights.tensors == expected.tensors
    for name in expected.tensors:
        assert weights.read(name).tobytes() == in_tiles(weights, name, 7).tobytes() == expected.read(name).tobytes()


@pytest.mark.parametrize("folder", ["single", "sharded"])
def test_a_folder_of_pickles_is_a_model_here_and_on_the_hub(made, hub, folder):
    hub.publish("org/old", made / folder)
    for reference in (made / folder, "org/old"):
        weights = open_model(reference).weights
        np.testing.assert_equal({name: weights.read(name) for name in weights.tensors}, load_tensors(made / "llama"))


@pytest.mark.parametrize(
    ("file", "cause"),
    [("hostile.bin", r"pickled \w+\.mkdir"), ("legacy.bin", "before version 1.6"), ("mixed.bin", "other than")],
)
def test_other_pickles_are_refused_and_run_nothing(made, file, cause):
    with pytest.raises(InputError, match=cause):
        _ = open_model(made / file).weights
    assert not (made / "ran").exists()


def test_a_damaged_pickle_gives_only_clean_errors(made, tmp_path):
    whole, random, refused = (made / "odd.bin").read_bytes(), np.random.default_rng(0), 0
    with zipfile.ZipFile(made / "odd.bin") as archive:
        places = [*range(archive.infolist()[1].header_offset), *range(archive.start_dir, len(whole))]
    for number in range(300):
        data, at = bytearray(whole), random.choice(places)
        data[at] = random.integers(256)
        (file := tmp_path / f"{number}.bin").write_bytes(data[:at] if number % 30 == 0 else data)
        try:
            weights = open_model(file).weights
        except InputError:
            refused += 1
        else:
            assert all(weights.read(name).shape == tensor.shape for name, tensor in weights.tensors.items())
    assert refused > 100
