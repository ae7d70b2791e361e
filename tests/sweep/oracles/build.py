"""Builds a tiny `base` and `chat` model of each type: build.py FOLDER TOKENIZER_FOLDER TYPE..."""

import json
import shutil
import sys
from pathlib import Path

import torch
from loading import auto_class, fault_of, load, logits, require
from tiny_configs import tiny_config

MAX_VALUES = 3_000_000


def build(model_type, folder, tokenizer):
    config = tiny_config(model_type)
    with torch.device("meta"):
        outline = auto_class(config).from_config(config)
    sizes = {name: value.numel() for name, value in [*outline.named_parameters(), *outline.named_buffers()]}
    require(sum(sizes.values()) <= MAX_VALUES, f"stays large, as in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for name, spread in (("base", 0.1), ("chat", 0.02)):
        for value in learned_tensors(model):
            value.add_(torch.randn_like(value), alpha=spread)
        model.save_pretrained(folder / name)
        shutil.copytree(tokenizer, folder / name, dirs_exist_ok=True)
    logits(load(folder / "base"))


def learned_tensors(model):
    """Every weight, norm and bias. Routers keep their biases as buffers."""
    yield from (value for value in model.parameters() if value.requires_grad)
    yield from (value for name, value in model.named_buffers() if name.endswith("_bias") and value.ndim == 1)


if __name__ == "__main__":
    root, tokenizer, *model_types = sys.argv[1:]
    faults = {name: fault_of(build, name, Path(root, name), tokenizer) for name in model_types}
    print(json.dumps(faults))
