"""graft plan, and the program that a pod would run."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.commands.plan import plan, read_run
from graft.commands.train import TrainConfig
from graft.core.errors import InputError
from graft.core.yaml_files import read_yaml
from graft.pipeline.recipes import load_recipe
from graft.pipeline.recipes.planning import plan_training
from graft.trainer.hardware import host_memory
from graft.trainer.planning.step_plan import require_fit
from graft.trainer.topology import Chip, Topology, chip_of_kind, parse_target
from tests.support.large_models import POD_RUNS, config_only, pod_run
from tests.support.outside import ROOT
from tests.support.tiny import write_json, write_yaml

LARGE_RUN = {"data": "absent.jsonl", "sequence_length": 4096, "batch_size": 64, "tokens": 1e9}


@pytest.mark.parametrize("run", POD_RUNS)
def test_the_benchmarked_runs_fit_their_slices(run, tmp_path):
    recipe, overrides, target = pod_run(run, tmp_path)
    result = plan_training(load_recipe(recipe, overrides), target, False, 0.45)
    assert result["fits"] and result["attention"] == {"v3-128": "xla", "h100-8": "cudnn"}.get(target, "splash")
    if run.startswith("mistral-7b"):  # the published count, and 15,104 more embeddings in two matrices
        assert result["parameters"] == 7_241_732_096 + 2 * 15_104 * 4096


def test_a_plan_follows_the_vocabulary_and_the_head_of_earlier_stages(tmp_path):
    config = TrainConfig(model=config_only(tmp_path, "mistral-7b", tie_word_embeddings=True), **LARGE_RUN)
    base = plan(config, "v5e-16")["parameters"]
    assert plan(config, "v5e-16", vocab_size=150_000)["parameters"] == base + (150_000 - 32_000) * 4096
    assert plan(config, "v5e-16", untie=True)["parameters"] == base + 32_000 * 4096


def test_the_eeve_config_has_seven_stages(tmp_path):
    config = TrainConfig(
        **read_yaml(ROOT / "configs/train/eeve.yaml", [f"model={config_only(tmp_path, 'mistral-7b')}"])
    )
    with pytest.raises(InputError, match="new tokens, but the model has none"):
        plan(config, "v4-32")
    write_json(tmp_path / "graft_vocabulary.json", {"format": 1, "first_new_id": 31000, "count": 1000})
    assert len(config.stages) == 7 and plan(config, "v4-32")["fits"]


def test_a_run_that_does_not_fit_exits_1_with_advice_that_works(tmp_path):
    settings = {"model": str(config_only(tmp_path, "mistral-7b")), "remat": "none", **LARGE_RUN}
    config = write_yaml(tmp_path / "train.yaml", settings)
    result = CliRunner().invoke(build_app(), ["plan", str(config), "--on", "v5e-16", "--json"])
    refused = json.loads(result.stdout)
    assert (
        result.exit_code == 1
        and not refused["fits"]
        and refused["advice"][0] == "Remove `remat`, and let graft choose."
    )
    result = CliRunner().invoke(build_app(), ["plan", str(config), "--on", "v5e-16", "--set", "remat=auto"])
    assert result.exit_code == 0 and "it fits v5e-16" in result.stdout


def test_hours_and_mesh(tmp_path):
    config = TrainConfig(model=str(config_only(tmp_path, "llama-8b")), **LARGE_RUN)
    result = plan(config, "2xv4-32", mfu=0.5)
    assert result["mesh"] == {"data": 2, "fsdp": 16, "tensor": 1}
    flops = 6 * (8_030_261_248 - 128256 * 4096) + 12 * 32 * 4096 * 4096
    assert result["hours"] == pytest.approx(1e9 * flops / (32 * 275e12 * 0.5) / 3600, rel=1e-3)
    assert plan(config, "v5e-256")["mesh"] == {"data": 1, "fsdp": 64, "tensor": 4}  # too few sequences for 256 devices
    six = plan(config.model_copy(update={"batch_size": 48}), "h100-6")  # no side of a matrix divides by 3
    assert six["mesh"]["data"] == 3 and not six["fits"]


@pytest.mark.parametrize(
    ("changes", "target", "named"),
    [
        ({}, "v9-8", "not a target"),
        ({"batch_size": 3}, "v5e-64", "multiple of 64"),
        ({"mesh": {"tensor": 16}}, "v5e-16", "8 key-value heads"),
        ({"attention": "splash"}, "v3-32", "a TPU from v4 on"),
        ({"accelerator": "gpu"}, "v4-32", "is a TPU"),
    ],
)
def test_impossible_plans_say_why(tmp_path, changes, target, named):
    with pytest.raises(InputError, match=named):
        plan(TrainConfig(model=str(config_only(tmp_path, "mistral-7b")), **LARGE_RUN | changes), target)


def test_chips_are_known_by_their_names():
    kinds = {
        "TPU v4": "v4",
        "TPU v5 lite": "v5e",
        "TPU v5": "v5p",
        "TPU v6 lite": "v6e",
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA GH200 480GB": "gh200",
        "NVIDIA H200": "h200",
        "NVIDIA B200": "b200",
    }
    assert {kind: chip_of_kind(kind).name for kind in kinds} == kinds
    assert [parse_target(target).devices for target in ("v3-128", "v4-32", "v5litepod-16")] == [128, 16, 16]


POD_PROGRAM = """
import json, math, re, sys
from graft.trainer.config import TrainConfig
from graft.models.families import read_architecture
from graft.trainer.planning import compiling, step_plan
from graft.trainer.topology import parse_target
from graft.models.lookup import open_model

config = TrainConfig(model=sys.argv[1], data="x", steps=1, sequence_length=1024, batch_size=32, mesh={"tensor": 2})
model, machine = read_architecture(open_model(config.model).config), parse_target("2xv5e-8")
chosen = step_plan.plan_step(config, model, machine)
COMPILE
shapes = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"f\\d+\\[([\\d,]+)\\]", step.as_text())}
print(json.dumps({
    "with_vocabulary": [math.prod(shape) for shape in shapes if model.vocab_size in shape],
    "arguments": step.memory_analysis().argument_size_in_bytes,
    "updated_in_place": step.memory_analysis().alias_size_in_bytes,
    "peak": compiling.peak_bytes(step),
    "splash": "splash_mha" in for_tpu,
}))
"""
BY_LIBTPU = """
step = compiling.compile_step(config, model, chosen, machine)
for_tpu = step.as_text()
"""
WITHOUT_LIBTPU = """
import dataclasses, jax
from graft.trainer.attention import splash
from graft.trainer.devices import build_mesh
from graft.trainer.stages import largest_trainable
from graft.trainer.train_step import TrainStep

def lower(options):
    mesh = build_mesh(chosen.mesh, jax.devices())
    step = TrainStep(model, options, config.optimizer, largest_trainable(config, model), mesh)
    return step.lower(chosen.batch_shape(config))

step = lower(dataclasses.replace(chosen.options, attention="xla")).compile()
splash.is_interpreted = lambda: False
lower_traced = jax.stages.Traced.lower
jax.stages.Traced.lower = lambda traced, **options: lower_traced(traced, lowering_platforms=("tpu",))
for_tpu = lower(chosen.options).as_text()
"""


@pytest.mark.libtpu
def test_a_pod_program_shards_its_state_and_holds_no_full_logits(tmp_path):
    program = pod_program(tmp_path, BY_LIBTPU)
    assert program["splash"]
    assert_sharded(program)


def test_the_same_program_lowers_for_a_tpu_and_is_sharded_by_the_cpu_compiler(tmp_path):
    program = pod_program(tmp_path, WITHOUT_LIBTPU, XLA_FLAGS="--xla_force_host_platform_device_count=16")
    assert program["splash"]
    assert_sharded(program)


def pod_program(tmp_path, compile_it, **variables):
    sizes = {"vocab_size": 1280, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    model = config_only(tmp_path, "llama-8b", **sizes, num_attention_heads=2, num_key_value_heads=2)
    command = [sys.executable, "-c", POD_PROGRAM.replace("COMPILE", compile_it), model]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def assert_sharded(program):
    state = 12 * (2 * 1280 * 256 + 2 * 7 * 256 * 256)
    assert state / 8 <= program["updated_in_place"] <= program["arguments"] < state / 8 * 1.25
    device_logits = 32 * 1024 // 16 * 1280
    assert max(program["with_vocabulary"]) == device_logits // 4
    assert program["peak"] > program["arguments"]


def planned(tmp_path, model, target, sizes=None, **changes):
    return plan(TrainConfig(model=config_only(tmp_path, model, **sizes or {}), **LARGE_RUN | changes), target)


def test_only_data_crosses_gpu_nodes_unless_the_model_needs_them_all(tmp_path):
    for target in ("h100-16", "2xh100-8"):
        assert planned(tmp_path, "llama-8b", target)["mesh"] == {"data": 2, "fsdp": 8, "tensor": 1}
    assert planned(tmp_path, "llama-8b", "gh200-8")["mesh"] == {"data": 2, "fsdp": 4, "tensor": 1}
    large = planned(tmp_path, "qwen3-30b-a3b", "4xh100-8")
    assert large["fits"] and large["mesh"]["data"] == 2


@pytest.mark.parametrize(("target", "kernel"), [("a100-8", "xla"), ("h100-8", "cudnn"), ("b200-8", "cudnn")])
def test_heads_of_256_get_cudnn_from_hopper_on(tmp_path, target, kernel):
    assert planned(tmp_path, "gemma3-12b", target)["attention"] == kernel


@pytest.mark.parametrize("target", ["v6e-16", "v6e-64"])
def test_a_microbatch_on_v6e_is_large_enough_to_hide_the_gathers(tmp_path, target):
    result = planned(tmp_path, "mistral-7b", target, batch_size=256)
    assert 256 * 4096 / result["gradient_accumulation"] / parse_target(target).devices > 5100


def test_experts_count_in_full_for_memory_and_only_when_chosen_for_time(tmp_path):
    few, many = (
        planned(tmp_path, "qwen3-30b-a3b", "v5p-128", {"num_experts": count}, batch_size=1024) for count in (32, 128)
    )
    assert many["checkpoint_bytes"] == 12 * many["parameters"] > 3.4 * few["checkpoint_bytes"]
    assert many["hours"] == pytest.approx(few["hours"], rel=0.01)


def test_the_expert_axis_is_used_when_a_layers_gathered_experts_do_not_fit(tmp_path):
    sizes = {"num_hidden_layers": 2, "moe_intermediate_size": 16381, "num_experts_per_tok": 2}  # too odd for `tensor`
    result = planned(tmp_path, "qwen3-30b-a3b", "v6e-64", sizes, sequence_length=1024)
    assert result["fits"] and result["mesh"]["expert"] > 1


@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_an_8b_model_at_128k_tokens_fits_v6e_64_by_the_context_axis(tmp_path, batch_size):
    result = planned(tmp_path, "llama-8b", "v6e-64", sequence_length=131072, batch_size=batch_size)
    assert result["fits"] and result["mesh"]["context"] > 1 and result["attention"] == "splash"


def test_the_context_axis_is_not_used_while_something_cheaper_fits(tmp_path):
    assert "context" not in planned(tmp_path, "llama-8b", "v6e-64", sequence_length=32768)["mesh"]


def test_rope_extends_the_positions_that_a_plan_allows(tmp_path):
    with pytest.raises(InputError, match="extend the context with `rope`"):
        planned(tmp_path, "llama-1b", "v6e-64", sequence_length=32768)
    assert planned(tmp_path, "llama-1b", "v6e-64", sequence_length=32768, rope={"rope_type": "yarn", "factor": 4})[
        "fits"
    ]


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        ("qwen3.5-9b", {"mesh": {"context": 32}}, "the delta net's 16 key heads"),
        ("llama-8b", {"mesh": {"expert": 2}}, "no `expert` for a dense model"),
        ("llama-8b", {"mesh": {"context": 2}, "attention": "cudnn"}, "a mesh without `context`"),
    ],
)
def test_an_axis_that_a_model_cannot_use_is_refused(tmp_path, model, changes, named):
    with pytest.raises(InputError, match=named):
        planned(tmp_path, model, "h100-64", **changes)


def test_a_device_that_does_not_tell_its_memory_gets_the_smallest_plan_and_no_refusal(tmp_path):
    run = read_run(TrainConfig(model=config_only(tmp_path, "llama-1b"), **LARGE_RUN))
    chosen = require_fit(run.config, run.arch, Topology(Chip("unlisted", "gpu", 0, None), 1))
    assert (chosen.options.remat, chosen.grad_accum_steps) == ("full", 64)


def test_cpu_hosts_share_only_the_memory_of_their_own_machine(monkeypatch):
    from graft.trainer import devices

    monkeypatch.setattr(devices, "all_gather", lambda own: np.array([[1, 60.0], [1, 60.0], [2, 40.0], [3, 40.0]]))
    monkeypatch.setattr(devices.jax, "local_device_count", lambda: 2)
    assert devices._memory_of_cpu_device() == 15


def test_the_memory_of_a_host_is_that_of_its_cgroup(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
    for name, text in (files | {"sys/fs/cgroup/job/memory.max": "1000000\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="ascii")
    assert host_memory(tmp_path) == 1_000_000 < host_memory(tmp_path / "nothing")
