"""Loads a multimodal model with transformers, and saves its logits for some tokens. Usage: MODEL TOKENS LOGITS"""

import json
import sys

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

folder, tokens, logits = sys.argv[1:]
model, loading = AutoModelForImageTextToText.from_pretrained(
    folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
)
with torch.no_grad():
    np.save(logits, model(input_ids=torch.from_numpy(np.load(tokens))).logits.numpy())
faults = [str(fault) for faults in loading.values() for fault in faults]
print(json.dumps({"faults": faults, "tokens": len(AutoTokenizer.from_pretrained(folder))}))
