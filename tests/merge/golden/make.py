"""Makes mergekit.safetensors: four tiny models, and what mergekit makes of them in each deterministic case.

Run `python -m tests.merge.golden.make` in the repository's root. It needs the oracle environment.
"""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.merge.cases import EXACT, LAYERS
from tests.merge.support import family
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, tiny_config, tiny_tensors, write_json, write_yaml

FILE = Path(__file__).with_name("mergekit.safetensors")
MODELS = ["base", "tune1", "tune2", "tune3"]
SIZES = {
    "vocab_size": 8,
    "hidden_size": 4,
    "intermediate_size": 6,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_NEED_OTHER_MODELS = {
    "linear-tied-head",
    "linear-promoted",
    "linear-union",
    "ties-base-tokens",
    "task_arithmetic-tokens",
}
CASES = {name: {"dtype": "float32"} | settings for name, settings in EXACT.items() if name not in _NEED_OTHER_MODELS}


def flatten(tensors):
    """All of a model's values as one vector, in the order of its tensors' names."""
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def write_model(folder, values):
    """Writes the model whose flattened values these are. It has no tokenizer."""
    config = tiny_config(**SIZES)
    tensors = dict(sorted(tiny_tensors(config).items()))
    pieces = np.split(values, np.cumsum([tensor.size for tensor in tensors.values()])[:-1])
    tensors = {name: piece.reshape(tensors[name].shape) for name, piece in zip(tensors, pieces, strict=True)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config)


def main():
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        folder = Path(scratch)
        family(folder / "drawn", **SIZES)
        values = {name: flatten(load_tensors(folder / "drawn" / name)) for name in MODELS}
        for name in MODELS:
            write_model(folder / name, values[name])
        for name, settings in CASES.items():
            write_yaml(folder / f"{name}.yml", settings)
        assert run_oracle(FILE.parents[1] / "oracle.py", folder) == {}
        values |= {name: flatten(load_tensors(folder / f"{name}.mergekit")) for name in CASES}
    save_file(values, FILE)


if __name__ == "__main__":
    main()
