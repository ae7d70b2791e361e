"""transformers on each case in a folder: writes a random model as it saves one, with its logits."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

root = Path(sys.argv[1])
tokens = torch.tensor(np.load(root / "tokens.npy")).long()
torch.set_num_threads(1)
torch.set_grad_enabled(False)
for case in sorted(root.glob("*/config.json")):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(case.parent)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for weight in [*model.parameters(), *scalars]:
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(case.parent / "saved")
    np.save(case.parent / "logits.npy", model(tokens, use_cache=False).logits[0].numpy())
print(json.dumps("done"))
