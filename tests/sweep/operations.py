"""The four things that the sweep asks of graft for each model type."""

import shutil

from safetensors.numpy import load_file, save_file

from graft.commands.expand import ExpandConfig, expand
from graft.commands.merge import MergeConfig, merge
from graft.commands.reshard import ReshardConfig, reshard
from tests.support.tiny import SAMPLE, write_yaml
from tests.sweep.results import Result

OPERATIONS = ("expand", "chat_vector", "slice", "reshard")
NUM_ADDED = 24
LAYER_RANGES = [(0, 1), (0, 2), (3, 5), (4, 6)]  # drops a layer, repeats two, and moves most by an odd step
LAYER_ORDER = [layer for start, stop in LAYER_RANGES for layer in range(start, stop)]
EXPANSION = {"corpus": str(SAMPLE / "ko.valid.jsonl"), "add": NUM_ADDED, "init": "mean"}


def run_operations(models, folder):
    """Runs each operation on `models`/base. Beside each output it leaves the settings, as a YAML file."""
    base, chat = str(models / "base"), str(models / "chat")
    folder.mkdir(parents=True)

    def run(operation, command, config_class, settings, **facts):
        write_yaml(folder / f"{operation}.yaml", settings)
        result = Result(models.name, operation, folder / operation, {"base": base} | facts)
        return result.run(command, config_class(**settings))

    expanded = run("expand", expand, ExpandConfig, {"model": base} | EXPANSION, added=NUM_ADDED)
    trained = _as_if_trained(expanded.output if expanded.verdict == "written" else base, folder / "trained")
    chat_vector = {
        "merge_method": "task_arithmetic",
        "base_model": base,
        "models": [{"model": trained}, {"model": chat}],
        "parameters": {"weight": 1},
        "tokenizer": {"source": trained},
    }
    slices = [{"sources": [{"model": base, "layer_range": each}]} for each in LAYER_RANGES]
    return [
        expanded,
        run("chat_vector", merge, MergeConfig, chat_vector, trained=trained, chat=chat),
        run("slice", merge, MergeConfig, {"merge_method": "passthrough", "slices": slices}, order=LAYER_ORDER),
        run("reshard", reshard, ReshardConfig, {"model": base, "shards": 3}),
    ]


def _as_if_trained(model, folder):
    """Copies the model with other weights. Else the chat vector would only give the chat model back."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(".*", "graft*"))
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for value in tensors.values():
            if value.dtype.kind == "f":
                value *= 1.05
        save_file(tensors, file, {"format": "pt"})
    return str(folder)
