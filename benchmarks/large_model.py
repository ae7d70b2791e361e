"""A model folder of a published model's size, made here so that nothing is downloaded."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from graft.core.storage import locate
from graft.models.config import write_config
from graft.trainer.model.architecture import read_architecture
from graft.trainer.model.names import stored_tensors, weight_shapes
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.support.large_models import LARGE


def write_large_model(folder: Path, name: str, random: bool) -> Path:
    """Its tokens are single bytes. Without `random` its weights are zeros, which take no room on most disks."""
    model = read_architecture(LARGE[name], name)
    shapes, generator = weight_shapes(model), np.random.default_rng(0)
    tensors = [
        Tensor(stored, "BF16", shapes[weight][layer is not None :])
        for stored, (weight, layer) in stored_tensors(model).items()
    ]
    writer = Writer(locate(folder), tensors)
    writer.create()
    for tensor in tensors if random else []:
        noise = 0.02 * generator.standard_normal(tensor.size, np.float32)
        writer.write(tensor.name, 0, noise + (len(tensor.shape) == 1))
    writer.finish()
    tokenizer = Tokenizer(models.BPE({sign: i for i, sign in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_config(locate(folder), LARGE[name] | {"eos_token_id": 0}, "BF16")
    return folder
