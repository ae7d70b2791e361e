"""What XLA's GPU compiler makes of the training step for two nodes of eight H100s. It needs no GPU."""

import json
import math
import os
import re
import subprocess
import sys
from importlib.metadata import entry_points

import numpy as np
import pytest

from tests.support.command import graft
from tests.support.exhaustive import EXHAUSTIVE, exhaustive_only
from tests.support.large_models import config_only
from tests.support.outside import ORACLES, missing
from tests.support.tiny import write_yaml

CUDA_PLUG_IN = ORACLES / "cuda"
RUN = {"data": "absent.jsonl", "sequence_length": 4096, "batch_size": 256, "steps": 1}
# The expert model has fewer layers, so that one node holds it.
MODELS = {"llama-8b": {}, "qwen3-30b-a3b": {"num_hidden_layers": 12}}

# `graft plan --compile`, which also keeps the compiled program.
PLAN = """
import pathlib, sys
from graft.cli import main
from graft.trainer.planning import compiling

def compile_and_keep(*arguments, compile_step=compiling.compile_step):
    step = compile_step(*arguments)
    pathlib.Path("step.hlo").write_text(step.as_text())
    return step

compiling.compile_step = compile_and_keep
main()
"""
COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\("
    r".*?(replica_groups|source_target_pairs)=(?P<groups>\{\{.*?\}\}|\{\}|mesh\[.*?\}|\[[\d,]+\]<=\[[\d,]+\](T\([\d,]+\))?)"
)


def compile_plan(folder, model, target):
    """Returns the plan, and the program as text."""
    if not (CUDA_PLUG_IN / "jax_plugins").exists():
        missing("JAX's CUDA plug-in in the oracle environment")
    config = write_yaml(folder / "train.yaml", RUN | {"model": str(model)})
    command = [sys.executable, "-c", PLAN, "plan", config, "--on", target, "--compile", "--json"]
    variables = {"PYTHONPATH": str(CUDA_PLUG_IN), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | variables)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout), (folder / "step.hlo").read_text(encoding="utf-8")


@pytest.fixture(scope="module", params=MODELS if EXHAUSTIVE else list(MODELS)[:1])
def compiled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    return compile_plan(folder, config_only(folder / "model", request.param, **MODELS[request.param]), "2xh100-8")


def device_groups(text):
    """Reads any of XLA's spellings of the devices that take part in a collective together."""
    if text.startswith("{"):
        return json.loads(text.replace("{", "[").replace("}", "]")) or [list(range(16))]
    if text.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", text))
        joined = [list(sizes).index(axis) for axis in re.findall(r"'(\w+)'", text.partition("{")[2])]
        order = text.partition("device_ids=(")[2].partition("{")[0] or "[16]"
        devices = device_order(order).reshape([int(size) for size in sizes.values()])
        last = np.moveaxis(devices, joined, range(-len(joined), 0))
        return last.reshape(-1, math.prod(devices.shape[axis] for axis in joined))
    shape, _, order = text.partition("<=")
    return device_order(order).reshape(json.loads(shape))


def device_order(text):
    """Reads a shape with an optional transposition, such as `[2,8]T(1,0)`."""
    shape, *axes = (json.loads(f"[{numbers}]") for numbers in re.findall(r"[\[(]([\d,]+)", text))
    return np.arange(16).reshape(shape).transpose(*axes or [range(len(shape))])


def test_the_estimate_is_within_a_tenth_of_the_compilers_memory(compiled):
    plan, _ = compiled
    assert plan["fits"] and plan["attention"] == "cudnn"
    assert plan["bytes_per_chip"] == pytest.approx(plan["compiled_bytes_per_chip"], rel=0.1)


def test_only_a_shard_of_each_gradient_crosses_nodes_and_only_once_a_step(compiled):
    plan, program = compiled
    assert plan["mesh"] == {"data": 2, "fsdp": 8, "tensor": 1} and plan["gradient_accumulation"] > 1
    values, kinds_inside = 0, set()
    for line in program.splitlines():
        if not re.search(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(", line):
            continue
        found = COLLECTIVE.search(line)
        if all(len({device // 8 for device in group}) == 1 for group in device_groups(found["groups"])):
            kinds_inside.add(found["kind"])
            continue
        sizes = [math.prod(json.loads(shape)) for shape in re.findall(r"\w(\[[\d,]*\])", found["result"])]
        is_loss_by_sequence = max(sizes) <= 2 * RUN["batch_size"]
        assert (found["kind"] == "all-reduce" or is_loss_by_sequence) and "/while/" not in line, line[:300]
        values += sum(sizes)
    assert {"all-gather", "reduce-scatter"} <= kinds_inside
    assert values == pytest.approx(plan["parameters"] / 8, rel=0.01)


@exhaustive_only
@pytest.mark.parametrize("target", ["a100-8", "gh200-4", "b200-8"])
def test_the_other_gpus_compile_too(tmp_path, target):
    plan, _ = compile_plan(tmp_path, config_only(tmp_path / "model", "llama-8b"), target)
    assert plan["fits"] and plan["bytes_per_chip"] == pytest.approx(plan["compiled_bytes_per_chip"], rel=0.15)


def test_without_the_plug_in_the_fix_is_named(tmp_path):
    if any("cuda" in plug_in.name for plug_in in entry_points(group="jax_plugins")):
        pytest.skip("JAX's CUDA plug-in is installed")
    config = write_yaml(tmp_path / "train.yaml", RUN | {"model": str(config_only(tmp_path / "model", "llama-1b"))})
    assert "jax[cuda12]" in graft("plan", config, "--on", "h100-8", "--compile", code=2).stderr
