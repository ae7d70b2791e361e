"""The `context` axis, the embedding lookup and collectives on 8 CPU devices. GRAFT_EXHAUSTIVE=1 tries all meshes."""

import re
from functools import cache

import jax
import numpy as np
import pytest

from graft.trainer import compute, sharding
from graft.trainer.bench import _Bench
from graft.trainer.compute import ComputeOptions
from graft.trainer.devices import build_mesh
from graft.trainer.topology import Chip, Topology
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.tiny import tiny_config
from tests.trainer.mesh_steps import EVERY_MESH, eight_devices, mesh_sizes, step_on, two_steps

RUNS = [("xla", "21221"), ("splash", "11142")]
if EXHAUSTIVE:
    RUNS = [(kernel, mesh) for kernel in ("xla", "splash") for mesh in EVERY_MESH if mesh_sizes(mesh)["context"] > 1]


@pytest.fixture(scope="module")
def on_eight_devices():
    with eight_devices() as call:
        yield call


@cache
def metrics_on(mesh, attention, length):
    """The first layer sees everything, and the second has a window."""
    window = {"use_sliding_window": True, "sliding_window": length // 5, "max_window_layers": 1}
    config = tiny_config(model_type="qwen2", architectures=["Qwen2ForCausalLM"], num_key_value_heads=4, **window)
    return two_steps(mesh, config, ComputeOptions(attention=attention, remat="light"), (1, 4, length))[0]


@pytest.mark.parametrize(("attention", "mesh"), RUNS)
def test_a_context_axis_leaves_the_losses_alone(on_eight_devices, attention, mesh):
    length = 256 * max(4, mesh_sizes(mesh)["context"])  # splash takes chunks of 128 tokens, and each device has two
    found, alone = (on_eight_devices(metrics_on, *run, length) for run in ((mesh, attention), ("11111", "xla")))
    np.testing.assert_allclose(found, alone, atol=1e-4, rtol=0, equal_nan=False)


def temporary_bytes(context):
    config = tiny_config(num_hidden_layers=8, hidden_size=128, intermediate_size=512, num_key_value_heads=1)
    step = step_on(f"111{context}1", config, ComputeOptions(remat="light"))
    return step.lower((1, 1, 2**17)).compile().memory_analysis().temp_size_in_bytes


def test_activations_at_128k_tokens_fall_in_proportion_to_the_context_axis(on_eight_devices):
    alone = on_eight_devices(temporary_bytes, 1)
    for context in (2, 4, 8) if EXHAUSTIVE else (8,):  # one layer's keys and values stay whole
        assert on_eight_devices(temporary_bytes, context) < 1.15 * alone / context


def lookups(most_shards):
    """Returns the rows that a device looks up, and the errors of the result and of the gradient."""
    random = np.random.default_rng(0)
    matrix, tokens = random.normal(size=(50, 16)).astype(np.float32), random.integers(0, 50, (2, 12))

    def run(matrix):
        x, backward = jax.vjp(lambda matrix: sharding.embed(matrix, tokens, "float32"), matrix)
        return x, *backward(x)

    with pytest.MonkeyPatch.context() as patch, jax.set_mesh(build_mesh(mesh_sizes("12122"), jax.devices())):
        patch.setattr(compute, "MAX_LOOKUP_SHARDS", most_shards)
        compiled = jax.jit(run).lower(matrix).compile()
        found = compiled(matrix)
    *rows, _ = map(int, re.search(r"= f32\[([\d,]+)\]\S* gather\(", compiled.as_text())[1].split(","))
    return int(np.prod(rows)), [float(np.abs(x - y).max()) for x, y in zip(found, run(matrix), strict=True)]


@pytest.mark.parametrize(("most_shards", "rows"), [(8, 24), (4, 6)])
def test_on_many_devices_each_looks_up_only_its_own_tokens(on_eight_devices, most_shards, rows):
    found, errors = on_eight_devices(lookups, most_shards)
    assert found == rows and max(errors) < 1e-5


def measured_collectives():
    return _Bench(Topology(Chip("CPU", "cpu", 0, None), 8, nodes=2), None, 0).collectives()


def test_the_benchmark_measures_the_links_inside_and_between_nodes(on_eight_devices):
    speeds = on_eight_devices(measured_collectives)
    assert list(speeds) == ["all_gather", "reduce_scatter", "all_reduce_between"] and min(speeds.values()) > 0
