"""Calls each function of the Python API in a fresh process, with Path objects for every location.

Prints, as JSON, each call's result and what it changed about the process. The argument is a folder of inputs.
"""

import gc
import json
import logging
import os
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path

# What these libraries do to a process when they are imported is not graft's doing.
import huggingface_hub
import jax
import numba
import orbax.checkpoint  # noqa: F401
import transformers

C_FUNCTIONS = []  # those that were looked up to change the allocator


def watch_ctypes(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "mallopt":
        C_FUNCTIONS.append(arguments[1])


def process_state():
    loggers = [logging.root, *(each for each in logging.root.manager.loggerDict.values() if hasattr(each, "level"))]
    client = huggingface_hub.get_session()
    return {
        **{f"environment {name}": value for name, value in os.environ.items()},
        **{f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()},
        **{f"jax {name}": value for name, value in jax.config.values.items()},
        **{f"logger {each.name}": (each.level, list(each.handlers), each.propagate, each.disabled) for each in loggers},
        **{f"hub {name}": value for name, value in vars(huggingface_hub.constants).items() if name.isupper()},
        "hub client": (id(client), client.timeout, dict(client.headers)),
        "hub progress bars": huggingface_hub.utils.are_progress_bars_disabled(),
        "transformers verbosity": transformers.logging.get_verbosity(),
        "numba cache": numba.config.CACHE_DIR,
        "logging disabled": logging.root.manager.disable,
        "working directory": os.getcwd(),
        "garbage collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "malloc": len(C_FUNCTIONS),
    }


def changes(before, after):
    """New loggers and JAX options are left out: importing a library's module declares them."""
    new = [key for key in after.keys() - before.keys() if key.startswith("environment")]
    return sorted(
        f"{key}: {before.get(key)} -> {after.get(key)}" for key in [*before, *new] if before.get(key) != after.get(key)
    )


def calls(folder):
    """Yields each module's name, function, config class, settings and other arguments."""
    base, other, text, out = folder / "base", folder / "other", folder / "ko.jsonl", folder / "out"
    training = {"model": base, "data": [{"path": text}], "sequence_length": 16, "batch_size": 2, "steps": 2}
    training |= {
        "valid": {"en": folder / "en.jsonl"},
        "token_cache": folder / "tokens",
        "checkpoint": {"every_steps": 1},
    }
    expansion = {"model": base, "corpus": text, "valid": text, "words": folder / "words.txt", "add": 8}
    merging = {"merge_method": "slerp", "base_model": base, "models": [other], "parameters": {"t": 0.5}}
    merging |= {"tokenizer": {"source": base, "tokens": {"a": {"source": other}}}, "check": text}
    yield "inspect", "inspect", "InspectConfig", {"models": [base, other]}, []
    yield "reshard", "reshard", "ReshardConfig", {"model": base, "shards": 2}, [out / "reshard"]
    yield "heal", "heal", "HealConfig", {"model": base, "reference": other}, [out / "heal"]
    yield "export", "export", "ExportConfig", {"model": base, "format": "gguf"}, [out / "export"]
    yield "extract_lora", "extract_lora", "ExtractLoraConfig", {"model": other, "base": base}, [out / "extract_lora"]
    experts = [{"source_model": model, "positive_prompts": model.name} for model in (base, other)]
    yield "moe", "moe", "MoeConfig", {"base_model": base, "experts": experts}, [out / "moe"]
    yield "plan", "plan", "TrainConfig", training, ["v5e-4"]
    yield "eval", "evaluate", "EvalConfig", {"models": base, "text": text, "prompt": "a", "max_new_tokens": 2}, []
    yield "merge", "merge", "MergeConfig", merging, [out / "merge"]
    searching = {"merge_method": "slerp", "base_model": base, "models": [other]}
    searching |= {"parameters": {"t": {"min": 0, "max": 1}}, "search": {"text": text, "text_bytes": 1000, "trials": 1}}
    yield "search", "search", "SearchConfig", searching, [out / "search"]
    yield "expand", "expand", "ExpandConfig", expansion | {"init_tokens": 256}, [out / "expand"]
    yield "train", "train", "TrainConfig", training, [out / "train"]
    yield "sweep", "sweep", "TrainConfig", training | {"sweep": {"seed": [1]}}, [out / "sweep"]
    yield "branch", "branch", "BranchConfig", {"model": out / "train" / "checkpoints" / "1"}, [out / "branch"]
    yield "average", "average", "AverageConfig", {"run": out / "train"}, [out / "average"]


def call(module_name, function, config_class, settings, arguments):
    before = process_state()
    try:
        module = import_module(f"graft.commands.{module_name}")
        outcome = {"result": getattr(module, function)(getattr(module, config_class)(**settings), *arguments)}
    except Exception:
        outcome = {"error": traceback.format_exc()}
    return outcome | {"changes": changes(before, process_state())}


if __name__ == "__main__":
    sys.addaudithook(watch_ctypes)
    print(json.dumps({name: call(name, *rest) for name, *rest in calls(Path(sys.argv[1]))}))
