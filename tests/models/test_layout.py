"""Layouts that transformers loads as one model are one model, with an adapter too."""

import importlib.util
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from graft.core.errors import InputError
from graft.models import rearranged
from graft.models.config import ModelConfig
from graft.models.conversions import CONVERSIONS_FILE
from graft.models.layout import in_layout_of
from graft.models.lookup import open_model
from graft.models.modules import listed_module, module_of
from tests.models.conversions_oracle import source_digest
from tests.support.multimodal import LAYOUTS, tiny_wrapper, vision_tensors, wrapper_config
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, tiny_model, write_json

TEXT = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MODELS = {
    "mixtral": (TEXT | {"num_local_experts": 11}, {"target_modules": ["gate", "w1", "w2", "w3"], "use_rslora": True}),
    "qwen3_moe": (TEXT | EXPERTS | {"moe_intermediate_size": 16}, {"target_modules": "all-linear"}),
    "gpt_oss": (TEXT | {"intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2}, ON_EXPERTS),
    "qwen3_vl_moe": ({"text_config": TEXT | EXPERTS | MROPE, "vision_config": QWEN_VISION}, ON_EXPERTS),
    "qwen2_5_vl": ({"text_config": TEXT | MROPE, "vision_config": QWEN_VISION}, {"target_modules": ["v_proj", "qkv"]}),
    "gemma3": (wrapper_config("gemma3"), {"target_modules": ["q_proj", "fc1"]}),
    "mistral3": (
        wrapper_config("mistral3") | {"tie_word_embeddings": False},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
}
BOTH = ("published", "loaded")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out = tmp_path_factory.mktemp("layouts")
    models = {
        model_type: ({key: value for key, value in values.items() if key != "model_type"}, adapter)
        for model_type, (values, adapter) in MODELS.items()
    }
    run_oracle(Path(__file__).with_name("layouts_oracle.py"), out, json.dumps(models))
    # Qwen3-VL is published with its experts transposed.
    edit(out / "qwen3_vl_moe" / "published", lambda name, x: {name: x.swapaxes(1, 2) if "experts" in name else x})
    return out


def edit(folder, change):
    file = folder / "model.safetensors"
    changed = (pair for name, values in load_file(file).items() for pair in change(name, values).items())
    save_file({name: np.ascontiguousarray(values) for name, values in changed}, file)
    return folder


def read_all(weights, tile=317):
    """Reads each tensor in runs that cross the edges of rows and experts."""
    weights, found = pickle.loads(pickle.dumps(weights)), {}
    for name, tensor in weights.tensors.items():
        values = np.empty(tensor.size, np.float32)
        for start in range(0, tensor.size, tile):
            weights.read_flat(name, start, min(tensor.size, start + tile), values[start : start + tile])
        found[name] = values.reshape(tensor.shape)
    return found


def view(model, target):
    return read_all(in_layout_of(open_model(model), open_model(target)))


def test_the_table_of_conversions_is_that_of_the_installed_transformers():
    package = Path(importlib.util.find_spec("transformers").origin).parent
    is_current = json.loads(CONVERSIONS_FILE.read_bytes())["source"] == source_digest(package)
    assert is_current, "Run tests/models/conversions_oracle.py."


@pytest.mark.parametrize("model_type", MODELS)
def test_each_layout_reads_as_the_other(made, model_type, monkeypatch):
    monkeypatch.setattr(rearranged, "BLOCK_VALUES", 100)
    published, loaded = (made / model_type / layout for layout in BOTH)
    np.testing.assert_equal(view(published, loaded), load_tensors(loaded))
    np.testing.assert_equal(view(loaded, published), load_tensors(published))


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.parametrize("model_type", MODELS)
def test_an_adapter_gives_pefts_weights_on_each_layout(made, model_type, layout):
    folder = made / model_type
    reference, expected = f"{folder / layout}+{folder / 'adapter'}", load_tensors(folder / "adapted")
    assert open_model(reference).weights.tensors == open_model(folder / layout).weights.tensors
    found = view(reference, folder / "adapted")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("layout", BOTH)
def test_a_lora_of_one_expert_reaches_it_fused_or_not(made, tmp_path, layout):
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in ((2, 32), (24, 2)))
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.10.w3"
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", {"r": 2, "lora_alpha": 2})
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = load_tensors(made / "mixtral" / "loaded")[name].copy()
    expected[10, 24:] += b @ a
    found = view(f"{made / 'mixtral' / layout}+{tmp_path}", made / "mixtral" / "loaded")
    np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_a_lora_that_fits_square_experts_both_ways_is_refused(made, tmp_path):
    adapter = shutil.copytree(made / "gpt_oss" / "adapter", tmp_path / "adapter")
    file = adapter / "adapter_model.safetensors"
    save_file({name: values for name, values in load_file(file).items() if ".experts.lora_" in name}, file)
    write_json(adapter / "adapter_config.json", {"r": 2, "target_parameters": ["down_proj"]})
    with pytest.raises(InputError, match="are square"):
        _ = open_model(f"{made / 'gpt_oss' / 'loaded'}+{adapter}").weights


def test_layers_that_the_target_lacks_follow_its_layout(made, tmp_path):
    for source, target in (BOTH, BOTH[::-1]):
        short = shutil.copytree(made / "mixtral" / target, tmp_path / target)
        edit(short, lambda name, values: {} if ".layers.1." in name else {name: values})
        np.testing.assert_equal(view(made / "mixtral" / source, short), load_tensors(made / "mixtral" / target))


def test_a_missing_expert_is_refused(made, tmp_path):
    folder = shutil.copytree(made / "mixtral" / "published", tmp_path / "model")
    edit(folder, lambda name, values: {} if ".experts.4.w1" in name else {name: values})
    with pytest.raises(InputError, match="some are missing"):
        view(folder, made / "mixtral" / "loaded")


def test_split_experts_that_transformers_would_not_load_are_refused(made, tmp_path):
    folder = shutil.copytree(made / "gpt_oss" / "loaded", tmp_path / "model")
    edit(folder, lambda name, values: {name.replace(".experts.", ".experts.0."): values})
    with pytest.raises(InputError, match="fused in one and split in the other"):
        view(folder, made / "gpt_oss" / "loaded")


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", LAYOUTS)
def test_a_wrappers_head_stays_its_head(tmp_path, source, target):
    one, other = (tiny_wrapper(tmp_path / layout, "mistral3", layout=layout) for layout in (source, target))
    np.testing.assert_equal(view(one, other), load_tensors(other))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_text_model_and_its_multimodal_twin_share_their_decoder(tmp_path, layout):
    wrapper, text = tiny_wrapper(tmp_path / "wrapper", "mistral3", layout=layout), tmp_path / "text"
    tiny_model(text, **wrapper_config("mistral3")["text_config"], tie_word_embeddings=False)
    whole = load_tensors(wrapper)
    vision = vision_tensors(whole)
    np.testing.assert_equal(view(text, wrapper) | vision, whole)
    np.testing.assert_equal(view(wrapper, text), load_tensors(text) | vision)
    edit(wrapper, lambda name, values: {} if "lm_head" in name else {name: values})
    np.testing.assert_equal(view(text, wrapper) | vision, whole)


def test_a_decoder_saved_on_its_own_gets_its_prefix(tmp_path):
    whole, bare = (tiny_model(tmp_path / name, tie_word_embeddings=True) for name in ("whole", "bare"))
    edit(bare, lambda name, values: {name.removeprefix("model."): values})
    np.testing.assert_equal(view(bare, whole), load_tensors(whole))
    untied = open_model(tiny_model(tmp_path / "untied"))
    assert in_layout_of(untied, open_model(whole)) is untied.weights


@pytest.mark.parametrize(
    ("model_type", "name", "module"),
    [
        ("qwen2_5_vl", "visual.blocks.0.attn.qkv.weight", "vision_tower"),
        ("qwen2_5_vl", "model.layers.0.mlp.up_proj.weight", "text_decoder"),
        ("qwen3_vl", "model.visual.merger.norm.weight", "multi_modal_projector"),
        ("qwen3_5", "mtp.fc.weight", "text_decoder"),
        ("gemma3", "language_model.lm_head.weight", "text_decoder"),
        ("llava_next", "image_newline", "multi_modal_projector"),
        ("git", "git.image_encoder.vision_model.encoder.layers.0.mlp.fc1.weight", "vision_tower"),
        ("phi4_multimodal", "model.embed_tokens_extend.audio_embed.encoder.encoders.0.weight", "audio_tower"),
        ("next_month", "model.audio_tower.layers.0.weight", "audio_tower"),
    ],
)
def test_a_tensors_module_has_mergekits_name(model_type, name, module):
    config = ModelConfig({"model_type": model_type, "vision_config": {"depth": 1}})
    assert module_of(name, config) == listed_module(name, config, ["text_decoder", module]) == module
