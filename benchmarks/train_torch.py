"""The peer for train.py and train_lora.py. Runs in the oracle environment, and prints tokens per second."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

folder, device, setting = sys.argv[1:4]
batch_size, length, steps = map(int, sys.argv[4:])
options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
for experts in {"eager", "grouped_mm"} & set(setting.split("+")):
    options |= {"experts_implementation": experts, "output_router_logits": True}  # graft adds the balance loss too
model = AutoModelForCausalLM.from_pretrained(folder, **options).to(device).train()
if "lora" in setting:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
forward = torch.compile(model) if "compile" in setting else model
speeds = []
for _ in range(steps):
    tokens = torch.randint(model.config.vocab_size, (batch_size, length), device=device)
    started = time.perf_counter()
    with torch.autocast(device, torch.bfloat16, enabled="bfloat16" in setting):
        loss = forward(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    speeds.append(tokens.numel() / (time.perf_counter() - started))
print(json.dumps(statistics.median(speeds[2:])))
