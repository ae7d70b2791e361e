"""peft on each folder of a root, which holds base/, adapter/ and model/. Saves the logits with the adapter and merged.

Where the folder has batches.npz, peft then trains the adapter on them, with each document run on its own.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

warnings.filterwarnings("error", ".*missing adapter keys")


def load(folder):
    is_wrapper = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(folder, **options)


def train(model, data):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1), []
    for rate, *batch in zip(data["rates"], data["tokens"], data["targets"], data["segments"], strict=True):
        total = 0
        for tokens, targets, segments in zip(*batch, strict=True):
            for segment in np.unique(segments):
                inputs, wanted = (torch.tensor(part[segments == segment]).long() for part in (tokens, targets))
                logits = model(input_ids=inputs[None]).logits[0]
                total += torch.nn.functional.cross_entropy(logits, wanted, ignore_index=-1, reduction="sum")
        loss = total / (batch[1] >= 0).sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        losses.append(loss.item())
    return losses


root, losses = Path(sys.argv[1]), {}
tokens = torch.from_numpy(np.load(root / "tokens.npy"))
for folder in sorted(adapter.parent for adapter in root.glob("*/adapter")):
    adapted = PeftModel.from_pretrained(load(folder / "base"), folder / "adapter", is_trainable=True)
    with torch.no_grad():
        models = {"peft": adapted, "merged": load(folder / "model"), "base": load(folder / "base")}
        logits = {name: model(input_ids=tokens, use_cache=False).logits.numpy() for name, model in models.items()}
    np.savez(folder / "logits.npz", **logits)
    if (folder / "batches.npz").exists():
        losses[folder.name] = train(adapted, np.load(folder / "batches.npz"))
        adapted.save_pretrained(folder / "trained")
print(json.dumps(losses))
