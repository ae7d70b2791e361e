"""Judges mixtures of experts: mixtures.py FOLDER JOBS. It also runs in transformers 4.57, on `logits` alone."""

import json
import sys
from importlib.metadata import entry_points
from pathlib import Path

import torch
import transformers

torch.set_grad_enabled(False)
torch.set_num_threads(1)
folder, jobs = Path(sys.argv[1]), json.loads(sys.argv[2])


def load(name):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder / name, dtype="auto", output_loading_info=True
    )
    assert not any(report.values()), (name, report)
    return model


def logits(mixture, dense):
    """Returns the mixture's class, and how far its logits are from the dense model's."""
    ids = torch.arange(0, 384, 7)[None]
    one, other = load(mixture), load(dense)
    return type(one).__name__, (one.float()(ids).logits - other.float()(ids).logits).abs().max().item()


def mergekit(name):
    """Runs mergekit-moe on NAME.yaml. Returns each parameter's largest difference from those of graft's NAME."""
    [command] = entry_points(group="console_scripts", name="mergekit-moe")
    command.load()([str(folder / f"{name}.yaml"), str(folder / f"{name}.mergekit"), "--quiet"], standalone_mode=False)
    ours, theirs = (load(each).state_dict() for each in (name, f"{name}.mergekit"))
    assert {key: value.dtype for key, value in ours.items()} == {key: value.dtype for key, value in theirs.items()}
    return {key: (value - theirs[key]).abs().max().item() for key, value in ours.items()}


def mlp_inputs(name, prompts):
    """Returns, for each prompt, what enters each layer's MLP: [layers, tokens, hidden size]."""
    model, tokenizer, seen = load(name), transformers.AutoTokenizer.from_pretrained(folder / name), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0].tolist()))
    for prompt in prompts:
        model(torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]]))
    depth = len(model.model.layers)
    return {prompt: seen[i * depth : (i + 1) * depth] for i, prompt in enumerate(prompts)}


print(json.dumps({key: globals()[function](*arguments) for key, (function, *arguments) in jobs.items()}))
