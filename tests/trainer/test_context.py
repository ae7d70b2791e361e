"""The `context` axis, the embedding lookup and collectives on 8 CPU devices. GRAFT_EXHAUSTIVE=1 tries all meshes."""

import itertools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import ROOT
from tests.support.tiny import tiny_config

# The sizes of data, fsdp, expert, context and tensor.
EVERY_MESH = ["".join(map(str, m)) for m in itertools.product((1, 2, 4, 8), repeat=5) if np.prod(m) == 8 and m[3] > 1]
SAMPLE = {"xla": ["11181", "21221", "12122"], "splash": ["11142"]}
MESHES = dict.fromkeys(SAMPLE, EVERY_MESH) if EXHAUSTIVE else SAMPLE


def compile_step(sizes, length, batch=(1, 4), attention="xla", remat="light", **changes):
    import jax

    from graft.models.config import ModelConfig
    from graft.models.families import read_architecture
    from graft.models.params import param_table
    from graft.trainer.compute import ComputeOptions
    from graft.trainer.config import OptimizerConfig
    from graft.trainer.devices import build_mesh
    from graft.trainer.sharding import MESH_AXES
    from graft.trainer.train_step import TrainStep

    arch = read_architecture(ModelConfig(tiny_config(**changes)))
    sizes = list(map(int, sizes))
    mesh = build_mesh(dict(zip(MESH_AXES, sizes, strict=True)), jax.devices()[: np.prod(sizes)])
    options = ComputeOptions(attention=attention, remat=remat)
    step = TrainStep(arch, options, OptimizerConfig(), dict.fromkeys(param_table(arch)), mesh)
    return step, step.lower((*batch, length)).compile()


def losses_on(sizes, attention, length):
    """Two steps on packed documents. The first layer sees everything, and the second has a window."""
    import jax

    from graft.trainer.data import Batch
    from graft.trainer.sharding import global_batch
    from tests.trainer.cases import seeded_values

    window = {"use_sliding_window": True, "sliding_window": length // 5, "max_window_layers": 1}
    window |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    step, compiled = compile_step(sizes, length, attention=attention, num_key_value_heads=4, **window)
    abstract = step.abstract_state().params
    state = step.init_state({n: jax.device_put(seeded_values(n, x.shape), x.sharding) for n, x in abstract.items()})
    random = np.random.default_rng(0)
    ids, starts = random.integers(0, 20, (4, length + 1)), random.random((4, length)) < 2 / length
    positions = np.arange(length) - np.maximum.accumulate(np.where(starts, np.arange(length), 0), axis=1)
    parts = [part.astype(np.int32) for part in (ids[:, :-1], ids[:, 1:], starts.cumsum(axis=1), positions)]
    batch = global_batch(lambda rows: Batch(*(part[rows] for part in parts)), 0, (1, 4, length), step.mesh)
    found = []
    for _ in range(2):
        state, metrics = compiled(state, batch, np.float32(0.01))
        found += [float(metrics.loss), float(metrics.grad_norm)]
    return found


def compare_meshes(attention):
    # Splash takes chunks of 128 tokens, and each device has two.
    lengths = {sizes: 256 * int(sizes[3]) if attention == "splash" else 48 for sizes in MESHES[attention]}
    alone = {length: losses_on("11111", "xla", length) for length in set(lengths.values())}
    return {sizes: [losses_on(sizes, attention, length), alone[length]] for sizes, length in lengths.items()}


def temporary_bytes():
    shape = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 512, "num_key_value_heads": 1}
    compiled = (compile_step(f"111{context}1", 2**17, (1, 1), **shape)[1] for context in (1, 2, 8))
    return [each.memory_analysis().temp_size_in_bytes for each in compiled]


def lookups(most_shards):
    """Returns the rows that a device looks up, and the errors of the result and of the gradient."""
    import jax

    from graft.trainer import compute, sharding
    from graft.trainer.devices import build_mesh

    compute.MAX_LOOKUP_SHARDS, random = most_shards, np.random.default_rng(0)
    matrix, tokens = random.normal(size=(50, 16)).astype(np.float32), random.integers(0, 50, (2, 12))

    def run(matrix):
        x, backward = jax.vjp(lambda matrix: sharding.embed(matrix, tokens, "float32"), matrix)
        return x, *backward(x)

    with jax.set_mesh(build_mesh({"fsdp": 2, "context": 2, "tensor": 2}, jax.devices())):
        compiled = jax.jit(run).lower(matrix).compile()
        found = compiled(matrix)
    *rows, _ = map(int, re.search(r"= f32\[([\d,]+)\]\S* gather\(", compiled.as_text())[1].split(","))
    return int(np.prod(rows)), [float(np.abs(x - y).max()) for x, y in zip(found, run(matrix), strict=True)]


def measured_collectives():
    from graft.trainer.bench import _Bench
    from graft.trainer.topology import Chip, Topology

    return _Bench(Topology(Chip("CPU", "cpu", 0, None), 8, nodes=2), None, 0).collectives()


@pytest.fixture(scope="module")
def on_eight_devices():
    script = "import json, sys; from tests.trainer import test_context as tests\n"
    script += "for line in sys.stdin: print(json.dumps(eval(line, vars(tests))), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, cwd=ROOT, **pipes) as process:

        def call(function, *arguments):
            print(f"{function.__name__}(*{arguments!r})", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


@pytest.mark.parametrize("attention", MESHES)
def test_a_context_axis_leaves_the_losses_alone(on_eight_devices, attention):
    for sizes, (found, alone) in on_eight_devices(compare_meshes, attention).items():
        np.testing.assert_allclose(found, alone, atol=1e-4, rtol=0, err_msg=sizes)


def test_activations_at_128k_tokens_fall_in_proportion_to_the_context_axis(on_eight_devices):
    one, two, eight = on_eight_devices(temporary_bytes)
    assert two < 1.1 * one / 2 and eight < 1.15 * one / 8  # one layer's keys and values stay whole


@pytest.mark.parametrize(("most_shards", "rows"), [(8, 24), (4, 6)])
def test_on_many_devices_each_looks_up_only_its_own_tokens(on_eight_devices, most_shards, rows):
    found, errors = on_eight_devices(lookups, most_shards)
    assert found == rows and max(errors) < 1e-5


def test_the_benchmark_measures_the_links_inside_and_between_nodes(on_eight_devices):
    speeds = on_eight_devices(measured_collectives)
    assert list(speeds) == ["all_gather", "reduce_scatter", "all_reduce_between"] and min(speeds.values()) > 0
