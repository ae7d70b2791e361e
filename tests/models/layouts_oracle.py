"""Run by the oracle environment: saves each model in two layouts, and adapters with the weights that peft gives."""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

out = Path(sys.argv[1])
torch.set_num_threads(1)
torch.set_grad_enabled(False)
torch.manual_seed(0)


def save_as_loaded(model, folder):
    """Saves the parameters under the names and in the shapes that the running model has."""
    model.config.save_pretrained(folder)
    tensors = {name: value.contiguous().clone() for name, value in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


for model_type, (values, adapter) in json.loads(sys.argv[2]).items():
    auto = transformers.AutoModelForImageTextToText if "text_config" in values else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **values))
    for parameter in model.parameters():
        parameter.normal_(0, 0.1)
    model.save_pretrained(out / model_type / "published")
    save_as_loaded(model, out / model_type / "loaded")
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **adapter))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(out / model_type / "adapter", save_embedding_layers=False)
    save_as_loaded(model.merge_and_unload(), out / model_type / "adapted")
print("{}")
