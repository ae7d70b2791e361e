"""A LoRA adapter for `tiny_model`."""

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import write_json


def write_adapter(folder):
    folder.mkdir(parents=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {"lora_A": np.ones((2, 32), np.float32), "lora_B": np.ones((32, 2), np.float32)}
    save_file(
        {f"{module}.{name}.weight": value for name, value in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder
