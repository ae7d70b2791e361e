"""transformers on each case in a folder: writes a random model as it saves one, with its logits and gradients.

It reads each document alone. The gradients are saved as a second model, so that they have the files' layout.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

root = Path(sys.argv[1])
documents = [torch.tensor([ids]) for ids in json.loads((root / "documents.json").read_text())]
for case in sorted(root.glob("*/config.json")):
    folder = case.parent
    config = AutoConfig.from_pretrained(folder)
    config.save_pretrained(folder / "saved")
    if folder.name.startswith("defaults"):
        continue
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if folder.name.startswith("wrapper") else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    noise = min(0.2, 0.4 / config.get_text_config().num_hidden_layers)  # a deep model would magnify rounding errors
    with torch.no_grad():
        for weight in [*model.parameters(), *(b for name, b in model.named_buffers() if name.endswith("layer_scalar"))]:
            weight += (noise if weight.ndim > 1 else 0.2) * torch.randn_like(weight)
    model.save_pretrained(folder / "saved")
    model.save_pretrained(folder / "fused", save_original_format=False)

    logits = [model(ids, use_cache=False).logits[0] for ids in documents]
    losses = [
        torch.nn.functional.cross_entropy(each[:-1], ids[0, 1:], reduction="none")
        for each, ids in zip(logits, documents, strict=True)
    ]
    loss = torch.cat(losses).mean()
    loss.backward()
    np.savez(folder / "expected.npz", logits=torch.cat(logits).detach().numpy(), loss=loss.item())
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(folder / "gradients")
print(json.dumps("done"))
