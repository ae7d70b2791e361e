"""torch's AdamW on packed sequences, with each document of a sequence run on its own. Prints the losses."""

import json
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
data = np.load(sys.argv[2])
matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}], betas=(0.9, 0.95), eps=1e-8
)
losses = []
for rate, *batch in zip(data["rates"], data["tokens"], data["targets"], data["segments"], strict=True):
    total = 0
    for tokens, targets, segments in zip(*batch, strict=True):
        for segment in np.unique(segments):
            inputs, wanted = (torch.tensor(part[segments == segment]).long() for part in (tokens, targets))
            logits = model(inputs[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, wanted, ignore_index=-1, reduction="sum")
    loss = total / (batch[1] >= 0).sum()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group in optimizer.param_groups:
        group["lr"] = float(rate)
    optimizer.step()
    losses.append(loss.item())
model.save_pretrained(sys.argv[3])
print(json.dumps(losses))
