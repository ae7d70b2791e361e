"""What training and evaluation do to the process that runs them."""

import json
import os
import platform
import subprocess
import sys

import pytest

from graft.core.progress import Position, filtered
from tests.support.outside import ROOT
from tests.support.training import losses, train_here

TRAIN_AND_EVALUATE = """
import ctypes, json, os, signal, sys
from graft.commands.eval import EvalConfig, evaluate
from graft.core.process import own_process
from tests.support.training import SAMPLE, train_here

model, out, setup = sys.argv[1:]
exec(setup)

def large_blocks_are_mapped():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.sbrk.restype = ctypes.c_void_p, ctypes.c_void_p
    return libc.malloc(1 << 30) > libc.sbrk(0)

def state():
    handlers = {f"signal {number}": repr(signal.getsignal(number)) for number in signal.valid_signals()}
    settings = {name: repr(value) for name, value in jax.config.values.items()} if "jax" in globals() else {}
    return dict(os.environ) | handlers | settings

before = state()
train_here(model, out, steps=2)
evaluate(EvalConfig(models=model, text=SAMPLE / "en.valid.jsonl"))
after = state()
changed = [name for name in {*before, *os.environ} if after.get(name) != before.get(name)]
print(json.dumps({"changed": changed, "malloc_is_tuned": not large_blocks_are_mapped()}))
"""


def run_in_a_new_process(tiny, tmp_path, setup):
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc")
    dropped = ("JAX_COMPILATION_CACHE_DIR", "TF_CPP_MIN_LOG_LEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    command = [sys.executable, "-c", TRAIN_AND_EVALUATE, tiny, tmp_path / "out", setup]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert any((tmp_path / "cache" / "graft" / "xla").iterdir())
    return json.loads(done.stdout)


@pytest.mark.parametrize("setup", ["", "import jax; jax.config.update('jax_default_matmul_precision', 'highest')"])
def test_the_python_api_leaves_its_caller_unchanged(tiny, tmp_path, setup):
    assert run_in_a_new_process(tiny, tmp_path, setup) == {"changed": [], "malloc_is_tuned": False}


def test_grafts_own_processes_tune_malloc(tiny, tmp_path):
    assert run_in_a_new_process(tiny, tmp_path, "owned = own_process(); owned.__enter__()")["malloc_is_tuned"]


def test_progress_carries_each_loss_as_a_number(tiny, tmp_path):
    events = []
    with filtered(events.append):
        train_here(tiny, tmp_path / "out")
    reported = [event.metrics["loss"] for event in events if isinstance(event, Position) and event.metrics]
    assert reported == losses(tmp_path / "out")
