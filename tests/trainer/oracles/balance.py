"""transformers on padded sequences, one at a time: the balance loss, and the whole loss's gradient at the routers."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

results = []
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", output_router_logits=True)
    tokens, targets = map(torch.tensor, json.loads(sys.argv[1]))
    balance_loss, count = 0, (targets >= 0).sum()
    for ids, labels in zip(tokens[:, None], targets[:, None], strict=True):
        output = model(
            ids,
            attention_mask=(labels >= 0).long(),
            labels=ids,
            shift_labels=labels.masked_fill(labels < 0, -100),
            use_cache=False,
        )
        share = (labels >= 0).sum() / count
        (share * output.loss).backward()
        balance_loss += float(share * output.aux_loss)
    grads = [
        weight.grad.tolist()
        for name, weight in model.named_parameters()
        if name.endswith(("gate.weight", "router.weight"))
    ]
    results.append({"balance_loss": balance_loss, "router_grads": grads})
print(json.dumps(results))
