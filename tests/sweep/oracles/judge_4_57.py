"""Checks that transformers 4.57 sees in each output what transformers 5 saw: judge_4_57.py CASES.json.

Prints two faults for each case, or nulls: that of its input when spelled for 4.57, and else that of its output.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from loading import TEXT, fault_of, load, load_tokenizer, logits, require, require_close

assert transformers.__version__.startswith("4.57."), transformers.__version__


# The installed `kernels` package needs a newer huggingface_hub.
sys.modules["kernels"], transformers.utils.import_utils._kernels_available = None, False
OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def respelled(settings):
    """One section of a config that transformers 5 saved, as 4.57 spells it."""
    if "__float__" in settings:
        return float(settings["__float__"])
    model_type = settings.get("model_type")
    if rope := settings.pop("rope_parameters", None):
        settings |= _respelled_rope(rope, model_type)
    if model_type == "qwen3_moe":
        settings["num_experts"] = settings.pop("num_local_experts")
    if model_type in ("granitemoehybrid", "zamba", "zamba2"):
        for name in settings.keys() & {"layer_types", "layers_block_type"}:
            settings[name] = [OLD_LAYER_TYPES.get(kind, kind) for kind in settings[name]]
    return settings


def _respelled_rope(rope, model_type):
    local = rope.get("sliding_attention", {}).get("rope_theta")
    rope = dict(rope.get("full_attention", rope))
    if model_type == "modernbert-decoder":
        return {"global_rope_theta": rope["rope_theta"], "local_rope_theta": local}
    if model_type == "gpt_neox_japanese":
        return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    settings = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if local:
        settings["rope_local_base_freq"] = local
    if rope.get("rope_type", "default") != "default":
        settings["rope_scaling"] = rope
    return settings


def check_input(folder, seen):
    settings = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"), object_hook=respelled)
    require(settings["model_type"] in transformers.CONFIG_MAPPING, "it lacks the type")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    require_close(logits(load(folder, config), seen["base_ids"]), seen["base_logits"], "the logits")


def check_output(folder, seen):
    require(load_tokenizer(folder).encode(TEXT) == seen["encoded"], "the tokenizer gives other ids")
    require_close(logits(load(folder), seen["ids"]), seen["logits"], "the logits")


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    input_faults, verdicts = {}, []
    for case in cases:
        seen, base = torch.load(case["seen"]), case["base"]
        if base not in input_faults:
            input_faults[base] = fault_of(check_input, base, seen)
        output_fault = None if input_faults[base] else fault_of(check_output, case["output"], seen)
        verdicts.append([input_faults[base], output_fault])
    print(json.dumps(verdicts))
