"""What tests need from outside the project. Without it they skip; in CI they fail."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ORACLES = Path(os.environ.get("GRAFT_ORACLES", ROOT / ".oracles"))
TRANSFORMERS_4 = ORACLES / "transformers-4.57"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}; see docs/development.md")


def run_oracle(script, *arguments, transformers_4=False):
    """Runs a script beside torch, transformers and mergekit. Returns the JSON on its last line of output.

    With `transformers_4`, the script imports transformers 4.57 instead of 5.
    """
    python = ORACLES / "bin" / "python"
    if not python.exists():
        missing("the oracle environment")
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    if transformers_4:
        if not (TRANSFORMERS_4 / "transformers").exists():
            missing("transformers 4.57 in the oracle environment")
        env["PYTHONPATH"] = str(TRANSFORMERS_4)
    done = subprocess.run([python, script, *map(str, arguments)], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def cached_model(name):
    """The folder of a real model in the Hub cache. Tests download nothing."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        missing(f"{name} in the Hub cache")
    return Path(weights).parent


def real_corpus(name):
    """A file such as ko.train.jsonl.gz from the folder that GRAFT_CORPORA names."""
    if not os.environ.get("GRAFT_CORPORA"):
        missing("real corpora in GRAFT_CORPORA")
    return Path(os.environ["GRAFT_CORPORA"]) / name
