"""The RoPE that transformers builds from each config in a folder: its frequencies and its amplitude, by layer type."""

import json
import sys
from pathlib import Path

from transformers import AutoConfig, AutoModel

found = {}
for file in sorted(Path(sys.argv[1]).glob("*/config.json")):
    config = AutoConfig.from_pretrained(file.parent).get_text_config()
    ropes = []
    for module in AutoModel.from_config(config).modules():
        for name, frequencies in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name:
                amplitude = getattr(module, name.replace("inv_freq", "attention_scaling"))
                ropes.append([*frequencies.tolist(), amplitude])
    found[file.parent.name] = sorted(ropes)
print(json.dumps(found))
