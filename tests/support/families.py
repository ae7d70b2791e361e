"""Tiny random models of every family, for the cases in tests/trainer/cases.py. They need no oracle."""

import numpy as np
from safetensors.numpy import save_file

from graft.models.config import ModelConfig
from graft.models.families import FAMILIES, WRAPPERS, read_architecture, stored_layouts
from graft.models.params import Role
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.tiny import write_json, write_tokenizer
from tests.trainer.cases import CASES, case_config, wrapper_case_config

# The tests that are too slow to run on every family take these beside their own few. See docs/development.md.
_VARIANTS = ("llama2", "solar", "smollm2", "nemo", "qwen3_yarn")  # they have no kind of layer that the others lack
EVERY_CASE = [name for name in CASES if name not in _VARIANTS] if EXHAUSTIVE else []
VISION_TENSOR = "model.vision_tower.weight"


def tiny_family(folder, name, seed=0, dtype=np.float32, **changes):
    """Writes a complete model folder of one of `CASES`, in the published layout. `changes` go into its config.json."""
    config = case_config(name) | changes
    return _write(folder, config | {"architectures": [FAMILIES[config["model_type"]].model_class]}, seed, dtype, {})


def tiny_family_wrapper(folder, model_type, seed=0, dtype=np.float32):
    """Writes one of `WRAPPER_CASES`. One tensor stands for its vision tower."""
    config = wrapper_case_config(model_type) | {"architectures": [WRAPPERS[model_type].model_class]}
    return _write(folder, config, seed, dtype, {VISION_TENSOR: np.arange(16).astype(dtype)})


def _write(folder, config, seed, dtype, tensors):
    arch, random = read_architecture(ModelConfig(config), to_run=False), np.random.default_rng(seed)
    for name, tensor in stored_layouts(ModelConfig(config))[0].tensors(arch).items():
        is_scale = tensor.parts[0][0].param.role is Role.NORM or name.endswith(("_scale", "layer_scalar"))
        constant = {"beta": 0.5, "eps": -1e-6}.get(name.rpartition(".")[2])
        values = random.normal(is_scale, 0.1, tensor.shape) if constant is None else constant
        tensors[name] = np.asarray(values).astype(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config | {"torch_dtype": np.dtype(dtype).name})
    write_json(folder / "generation_config.json", {"bos_token_id": 0, "eos_token_id": 0})
    write_tokenizer(folder)
    return folder
