"""Writes a model of random weights for train.py, as transformers initializes it. Runs in the oracle environment."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(sys.argv[2])))
model.save_pretrained(sys.argv[1])
print(f"Wrote a {model.config.model_type} of {model.num_parameters() / 1e6:.0f}M parameters.")
