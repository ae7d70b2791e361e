"""Writes the merge benchmark's inputs, once: python benchmarks/merge_inputs.py FOLDER NAME...

`base` is SmolLM2-135M. `tuneN` is the base, plus 0.2 to 1 times the Instruct model's difference from it, plus 0.1 to
0.4 times that difference rolled by a seeded offset. `nemoN` holds one random tensor of Mistral Nemo's embedding shape.
`tinyN` is for compiling kernels before they are timed.
"""

import sys
from functools import cache

import numpy as np

from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.side_files import side_files
from graft.weights.header import Tensor
from graft.weights.writer import Writer

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEMO = Tensor("model.embed_tokens.weight", "BF16", (131072, 5120))


@cache
def base_and_difference():
    base, instruct = open_model(BASE), open_model(INSTRUCT)
    values = {name: base.weights.read(name).astype(np.float32).ravel() for name in base.weights.tensors}
    return base, {name: (b, instruct.weights.read(name).astype(np.float32).ravel() - b) for name, b in values.items()}


def write_tune(out, seed):
    model, tensors = base_and_difference()
    random = np.random.default_rng(seed)
    along, across = (random.uniform(0.2, 1), random.uniform(0.1, 0.4)) if seed else (0, 0)
    writer = Writer(out, model.weights.tensors.values())
    start_folder(out, [writer])
    for name, (base, d) in tensors.items():
        writer.write(name, 0, base + along * d + across * np.roll(d, random.integers(len(d))))
    finish_folder(out, [writer], side_files(model), model.config)


def write_nemo(out, seed):
    block = 1 << 22
    common, own = (np.random.default_rng(s).standard_normal(block, np.float32) for s in (1000, seed))
    writer = Writer(out, [NEMO])
    writer.create()
    for step, start in enumerate(range(0, NEMO.size, block)):
        writer.write(NEMO.name, start, 0.02 * np.roll(common, step) + 0.002 * np.roll(own, 3 * step))
    writer.finish()


def write_tiny(out, seed):
    writer = Writer(out, [Tensor("weight", "BF16", (64, 64))])
    writer.create()
    writer.write("weight", 0, np.random.default_rng(seed).standard_normal(64 * 64, np.float32))
    writer.finish()


def main(folder, *names):
    for name in names:
        out = locate(folder) / name
        if not (out / "model.safetensors").exists():
            print(f"writing {out}", file=sys.stderr)
            {"nemo": write_nemo, "tiny": write_tiny}.get(name[:4], write_tune)(out, int(name[4:] or 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
