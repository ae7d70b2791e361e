"""Prints the largest difference between the last model's tensors and torch's mean of the others'."""

import sys

import torch
from safetensors.torch import load_file

*inputs, mean = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:])
print(max((torch.stack([each[name] for each in inputs]).mean(0) - mean[name]).abs().max().item() for name in inputs[0]))
