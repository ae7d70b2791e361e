"""A model folder of a published model's size, made here so that nothing is downloaded."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from graft.core.storage import locate
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.stored_layout import PLAIN_LAYOUT
from graft.models.writing.folder import finish_folder, start_folder
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.support.large_models import LARGE


def write_large_model(folder: Path, name: str, random: bool) -> Path:
    """Writes a model whose tokens are single bytes. Without `random` its weights are zeros, in sparse files."""
    config, generator = ModelConfig(LARGE[name] | {"eos_token_id": 0}), np.random.default_rng(0)
    parts = PLAIN_LAYOUT.param_tensors(read_architecture(config))
    tensors = [Tensor(stored, "BF16", part.param.tensor_shape) for stored, part in parts.items()]
    writer = Writer(locate(folder), tensors)
    start_folder(locate(folder), [writer])
    for tensor in tensors if random else []:
        mean = 1 if len(tensor.shape) == 1 else 0
        writer.write(tensor.name, 0, mean + 0.02 * generator.standard_normal(tensor.size, np.float32))
    tokenizer = Tokenizer(models.BPE({sign: i for i, sign in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    finish_folder(locate(folder), [writer], {"tokenizer.json": tokenizer.to_str().encode()}, config.with_dtype("BF16"))
    return folder
