"""A fixed sample of the sweep, and outputs spoiled on purpose to show that its judges can fail."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.tiny import read_json, write_json
from tests.sweep.models import build_models
from tests.sweep.operations import OPERATIONS, run_operations
from tests.sweep.results import judge, judge_in_4_57

SAMPLE = [
    *("deepseek_v3", "deepseek_v4", "diffllama", "gemma3", "gemma3_text", "gemma4_text", "gpt2", "gpt_neo", "gpt_oss"),
    *("jamba", "llama4_text", "mamba2", "minicpm3", "nemotron_h", "phi", "qwen3_5_moe", "qwen3_moe", "smollm3"),
]
# 4.57 lacks these types. It has Gemma 3, but expects other names in the vision tower than transformers 5 saves.
ONLY_IN_5 = {"deepseek_v4", "gemma3", "gemma4_text", "minicpm3", "nemotron_h", "qwen3_5_moe"}
# What each refusal must name. All else must be sound.
REFUSED = {
    ("deepseek_v4", "chat_vector"): "tid2eid",
    ("diffllama", "slice"): "`lambda_init`",
    ("gemma4_text", "slice"): "`hidden_size_per_layer_input`",
    ("jamba", "slice"): "`attn_layer_period`",
}


def edit_tensors(change):
    def spoil(folder):
        for file in folder.glob("*.safetensors"):
            tensors = load_file(file)
            change(tensors)
            save_file(tensors, file, {"format": "pt"})

    return spoil


def edit_json(name, change):
    def spoil(folder):
        settings = read_json(folder / name)
        change(settings)
        write_json(folder / name, settings)

    return spoil


def scale(name, rows=slice(None)):
    def change(tensors):
        if name in tensors:
            tensors[name][rows] *= 1.05

    return edit_tensors(change)


def keep_old_head_bias(tensors):
    tensors["lm_head.bias"] = tensors["lm_head.bias"][:389]


def shift_layer_types(settings):
    settings["layer_types"] = settings["layer_types"][1:] + settings["layer_types"][:1]


# The model type, the operation, how its output is spoiled, and what the judges must say.
SPOILED = [
    ("phi", "expand", edit_tensors(keep_old_head_bias), "mismatched_keys"),
    ("phi", "expand", scale("lm_head.weight", rows=7), "the old logits"),
    ("phi", "chat_vector", scale("lm_head.bias", rows=slice(400, None)), "lm_head.bias"),
    ("phi", "slice", scale("model.layers.3.input_layernorm.weight"), "layer 3"),
    ("gemma3_text", "slice", edit_json("config.json", shift_layer_types), "a copy of layer"),
    ("phi", "reshard", edit_tensors(lambda tensors: tensors.pop("lm_head.bias", None)), "missing_keys"),
    ("phi", "reshard", edit_json("config.json", lambda settings: settings.pop("rope_theta")), "4.57: the logits"),
]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """The results by model type and operation, and the spoiled ones by their number."""
    models, unbuilt = build_models(SAMPLE)
    assert not unbuilt
    folder = tmp_path_factory.mktemp("sweep")
    results = {(name, each.operation): each for name in SAMPLE for each in run_operations(models / name, folder / name)}
    for number, (name, operation, spoil, _) in enumerate(SPOILED):
        copy = shutil.copytree(results[name, operation].output, folder / f"spoiled-{number}")
        spoil(copy)
        results[number] = replace(results[name, operation], output=copy)
    judge(results.values(), folder)
    judge_in_4_57(results.values(), folder)
    return results


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_output_is_sound_or_refused_by_name(judged, model_type, operation):
    result = judged[model_type, operation]
    if named := REFUSED.get((model_type, operation)):
        assert result.verdict == "refused", result.cause
        assert named in result.cause
    else:
        assert result.verdict == "sound", result.cause
        assert result.alike_in_4_57 == (model_type not in ONLY_IN_5)


@pytest.mark.parametrize("number", range(len(SPOILED)))
def test_judges_find_a_spoiled_output(judged, number):
    assert judged[number].verdict == "wrong"
    assert SPOILED[number][-1] in judged[number].cause
