"""Peak memory of a merge of many models with many tensors: python -m benchmarks.merge_planning [MODELS] [TENSORS]

The tensors are the tiny experts of a mixture, so that the plan is nearly all that the merge holds. Every third model
has headers of its own, as if it had been saved by another tool. The others share theirs, as fine-tunes do.
"""

import json
import os
import random
import shutil
import struct
import sys

from benchmarks.merge import WORK, timed

LAYERS = 60


def write_weights(path, names, value):
    header = {
        name: {"dtype": "F32", "shape": [2, 2], "data_offsets": [16 * i, 16 * i + 16]} for i, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<f", value) * 4 * len(names))


def write_models(folder, count, tensors):
    experts = range(tensors // LAYERS // 3)
    matrices = [f"experts.{expert}.{kind}_proj" for expert in experts for kind in ("gate", "up", "down")]
    names = [f"model.layers.{layer}.mlp.{matrix}.weight" for layer in range(LAYERS) for matrix in matrices]
    for i in range(count):
        (folder / str(i)).mkdir(parents=True)
        config = {"model_type": "deepseek_v3", "num_hidden_layers": LAYERS}
        (folder / str(i) / "config.json").write_text(json.dumps(config), encoding="utf-8")
        if i % 3:
            os.link(folder / "0" / "model.safetensors", folder / str(i) / "model.safetensors")
        else:
            write_weights(folder / str(i) / "model.safetensors", random.Random(i).sample(names, len(names)), i / 1000)
    return len(names)


def main(count=90, tensors=90_000):
    folder = WORK / "planning"
    shutil.rmtree(folder, ignore_errors=True)
    tensors = write_models(folder, count, tensors)
    recipe = {
        "merge_method": "linear",
        "models": [str(folder / str(i)) for i in range(count)],
        "parameters": {"weight": 1},
    }
    (folder / "recipe.yml").write_text(json.dumps(recipe), encoding="utf-8")
    run = timed([sys.executable, "-m", "graft", "merge", folder / "recipe.yml", WORK / "out", "--json", "--quiet"])
    promised = json.loads((WORK / "log.txt").read_text(encoding="utf-8").splitlines()[-1])["memory_bytes"] / 2**20
    print(f"{count} models of {tensors:,} tensors: {run.mebibytes:.0f} MiB, of {promised:.0f} that --dry-run states;")
    print(f"{run.seconds:.0f} s, and {run.cpu_seconds:.0f} s of CPU")
    shutil.rmtree(folder)
    shutil.rmtree(WORK / "out")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
