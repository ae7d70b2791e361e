"""`graft moe`, against transformers 5 and 4.57 and mergekit-moe."""

import codecs
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from pydantic import ValidationError
from safetensors.numpy import save_file

from graft.commands.export import ExportConfig, export
from graft.commands.moe import MoeConfig, moe
from graft.commands.train import TrainConfig, train
from graft.core.errors import InputError
from graft.merge.moe.weights import MixtureWeights
from graft.models.writing import copying
from tests.support.command import graft, graft_json
from tests.support.families import tiny_family
from tests.support.files import amend, contents, plant
from tests.support.outside import run_oracle
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model, write_json, write_yaml

ORACLE = Path(__file__).with_name("oracles") / "mixtures.py"
POSITIVE = [["Hello there, my friend", "the cat<|im_end|>"], ["one two three " * 8], ["강은 마을을 지나 흐른다"]]
NEGATIVE = [["no, no"], [], ["the cat<|im_end|>", "a dog"]]
# Each dense model, with the class of its mixture.
DENSE = {
    "llama3": "MixtralForCausalLM",
    "smollm2": "MixtralForCausalLM",
    "nemo": "MixtralForCausalLM",
    "mistral": "MixtralForCausalLM",
    "silent": "MixtralForCausalLM",
    "qwen3": "Qwen3MoeForCausalLM",
    "qwen3_yarn": "Qwen3MoeForCausalLM",
}
ROUTER = "model.layers.{}.block_sparse_moe.gate.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def fine_tune(base, folder, seed):
    shutil.copytree(base, folder)
    random = np.random.default_rng(seed)
    tensors = {name: (v + random.normal(0, 0.02, v.shape)).astype(v.dtype) for name, v in load_tensors(base).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def settings(folder, base="llama", gate_mode="uniform_random", each=None, **more):
    experts = [
        {"source_model": folder / f"{base}-{i}", "positive_prompts": POSITIVE[i], "negative_prompts": NEGATIVE[i]}
        | (each or {})
        for i in range(3)
    ]
    return {"base_model": folder / base, "experts": experts, "gate_mode": gate_mode} | more


def copies_of(model, count=3, **more):
    return MoeConfig(base_model=model, experts=[{"source_model": model}] * count, gate_mode="random", **more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    for name in DENSE.keys() - {"silent"}:
        tiny_family(folder / name, name)
    # Mixtral's defaults for the keys that this lacks are not Llama's, and Llama ignores a sliding window.
    config = read_json(tiny_model(folder / "silent", num_key_value_heads=4, sliding_window=3) / "config.json")
    silent = ("rope_theta", "rms_norm_eps", "num_key_value_heads", "max_position_embeddings")
    write_json(folder / "silent" / "config.json", {key: config[key] for key in config if key not in silent})
    tiny_model(folder / "llama")
    tiny_model(folder / "half", dtype=ml_dtypes.bfloat16, tie_word_embeddings=True)
    for name in ("llama", "half", "qwen3"):
        for i in range(3):
            fine_tune(folder / name, folder / f"{name}-{i}", i)
    for name in DENSE:
        moe(copies_of(folder / name), folder / f"{name}-copies")
    return folder


@pytest.fixture(scope="module")
def judged(folder):
    compared = {
        "embed": settings(folder, gate_mode="cheap_embed", architecture="Mixtral"),
        "scaled": settings(folder, "half", "random", {"residual_scale": 0.3}, experts_per_token=1),
        "cast": settings(folder, "qwen3", dtype="bfloat16", architecture="Qwen3 MoE"),
    }
    for name, each in compared.items():
        moe(MoeConfig(**each), folder / name)
        write_yaml(folder / f"{name}.yaml", each)
    jobs = {name: ["mergekit", name] for name in compared} | {
        name: ["logits", f"{name}-copies", name] for name in DENSE
    }
    jobs["states"] = ["mlp_inputs", "llama", sorted({text for texts in POSITIVE + NEGATIVE for text in texts})]
    return run_oracle(ORACLE, folder, json.dumps(jobs))


@pytest.mark.parametrize("name", DENSE)
def test_identical_experts_give_the_dense_logits(judged, name):
    model_class, error = judged[name]
    assert model_class == DENSE[name]
    assert error < 1e-5


def test_transformers_4_gives_them_too(folder):
    jobs = {name: ["logits", f"{name}-copies", name] for name in DENSE}
    found = run_oracle(ORACLE, folder, json.dumps(jobs), transformers_4=True)
    assert {name: model_class for name, (model_class, error) in found.items() if error < 1e-5} == DENSE


@pytest.mark.parametrize("name", ["embed", "scaled", "cast"])
def test_the_tensors_are_mergekits(judged, name):
    differing = {key: error for key, error in judged[name].items() if error}
    assert len(judged[name]) > 20
    assert all(key.endswith("mlp.gate.weight") for key in differing)
    if name == "embed":
        assert max(differing.values(), default=0) < 1e-6


@pytest.mark.parametrize("gate_mode", ["hidden", "hidden_avg"])
def test_routers_come_from_what_enters_the_mlp(folder, judged, gate_mode, tmp_path):
    def state(texts):
        states = [np.array(judged["states"][text]) for text in texts]
        return np.mean([each[:, -1] if gate_mode == "hidden" else each.mean(1) for each in states], 0) if texts else 0

    moe(MoeConfig(**settings(folder, gate_mode=gate_mode)), tmp_path)
    rows = np.stack([state(ours) - state(others) for ours, others in zip(POSITIVE, NEGATIVE, strict=True)], axis=1)
    routers = [load_tensors(tmp_path)[ROUTER.format(layer)] for layer in range(2)]
    np.testing.assert_allclose(routers, rows / np.linalg.norm(rows, axis=-1, keepdims=True), atol=1e-5)


def test_random_values_follow_the_seed_and_not_the_blocks(folder, tmp_path, monkeypatch):
    def build(name, **more):
        each = {"source_model": folder / "llama", "noise_scale": 0.5, "residual_scale": 2}
        moe(MoeConfig(**settings(folder, each=each, **more)), tmp_path / name)
        return load_tensors(tmp_path / name)

    first, other, dense = build("first"), build("other", seed=1, gate_mode="random"), load_tensors(folder / "llama")
    monkeypatch.setattr(copying, "BLOCK_VALUES", 50)
    assert all(np.array_equal(values, first[name]) for name, values in build("again").items())
    name = "model.layers.1.block_sparse_moe.experts.{}.{}.weight"
    noises = [each[name.format(expert, "w3")] - dense[UP] for each in (first, other) for expert in range(2)]
    noises.append(first[name.format(0, "w2")] / 2 - dense[UP.replace("up", "down")])
    np.testing.assert_allclose(np.cov([noise.ravel() for noise in noises]), 0.25 * np.eye(5), atol=0.03)
    assert 0.9 < abs(first[ROUTER.format(0)]).max() * np.sqrt(32) <= 1
    assert 0.8 < other[ROUTER.format(0)].std() < 1.2


@pytest.mark.parametrize("base", ["llama", "qwen3"])
def test_graft_trains_and_exports_the_result(folder, base, tmp_path):
    mixture = moe(MoeConfig(**settings(folder, base)), tmp_path / "mixture")["model"]
    training = {"data": SAMPLE / "en.valid.jsonl", "sequence_length": 16, "batch_size": 2, "steps": 2}
    trained = train(TrainConfig(model=mixture, **training), tmp_path / "run")["model"]
    before, after = load_tensors(Path(mixture)), load_tensors(Path(trained))
    assert before.keys() == after.keys()
    assert not any(np.array_equal(before[name], after[name]) for name in before if name.endswith(".gate.weight"))
    assert export(ExportConfig(model=mixture, format="gguf"), tmp_path / "mixture.gguf")["bytes"]


def test_a_pasted_mergekit_command_runs(folder, tmp_path):
    recipe = write_yaml(tmp_path / "moe.yaml", settings(folder, gate_mode="cheap_embed", shared_experts=[]))
    recipe.write_bytes(codecs.BOM_UTF8 + recipe.read_bytes().replace(b"\n", b"\r\n"))
    flags = ["--load-in-4bit", "--i-understand-this-is-not-useful-without-training", "--copy-tokenizer", "--cuda"]
    result = graft_json("moe", recipe, tmp_path / "out", *flags, "--out-shard-size", "100K", "--set", "dtype=float16")
    assert (result["model_type"], result["experts"], result["experts_per_token"]) == ("mixtral", 3, 2)
    assert len(result["shards"]) > 1
    assert {values.dtype for values in load_tensors(tmp_path / "out").values()} == {np.dtype(np.float16)}
    assert str(folder) not in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert "other settings" in graft("moe", recipe, tmp_path / "out", code=2).stderr


def test_it_resumes_and_keeps_a_finished_model(folder, tmp_path, monkeypatch):
    config, out, read = MoeConfig(**settings(folder, each={"noise_scale": 0.1})), tmp_path / "out", []
    moe(config, tmp_path / "whole")
    read_flat = MixtureWeights.read_flat

    def reading(self, name, *span, **options):
        read.append(name)
        if len(read) == 30:
            raise OSError("cut")
        return read_flat(self, name, *span, **options)

    monkeypatch.setattr(copying, "BATCH_BYTES", 1)
    monkeypatch.setattr(MixtureWeights, "read_flat", reading)
    with pytest.raises(OSError, match="cut"):
        moe(config, out)
    assert not (out / "config.json").exists()
    result = moe(config, out)
    assert contents(out) == contents(tmp_path / "whole")
    assert len(read) < 30 + result["tensors"]
    read.clear()
    assert moe(config, out) == result
    assert not read


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma2", {}, "model type `gemma2`"),
        ("qwen2", {}, "model type `qwen2`"),
        ("mixtral", {}, "model type `mixtral`"),
        ("solar", {}, "biases in its projections"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window in only some layers"),
        ("llama2", {"attention_chunk_size": 4}, "attention_chunk_size"),
    ],
)
def test_a_base_that_no_mixture_can_express_is_refused(name, changes, cause, tmp_path):
    amend(tiny_family(tmp_path / "base", name) / "config.json", **changes)
    with pytest.raises(InputError, match=cause):
        moe(copies_of(tmp_path / "base"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_all_problems_are_reported_together(folder, tmp_path):
    sources = [tiny_model(tmp_path / "wide", intermediate_size=48), folder / "qwen3", folder / "llama"]
    experts = [{"source_model": model, "positive_prompts": "same"} for model in sources]
    experts[2]["positive_prompts"] = ["", None]
    config = MoeConfig(base_model=folder / "llama", experts=experts, experts_per_token=4, architecture="qwen3_moe")
    with pytest.raises(InputError) as raised:
        moe(config, tmp_path / "out")
    causes = [
        "32 by 48",
        "is a qwen3 model",
        "same prompts",
        "no `positive_prompts`",
        "per_token` is 4",
        "architecture",
    ]
    assert [cause for cause in causes if cause not in str(raised.value)] == []
    with pytest.raises(InputError, match="Give prompts of 1 to 255 tokens"):
        moe(MoeConfig(**settings(folder, gate_mode="hidden", each={"negative_prompts": "한" * 300})), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValidationError, match="shared expert"):
        MoeConfig(**settings(folder, shared_experts=[{"source_model": "any"}]))


def test_an_expert_needs_only_healthy_mlps_of_the_base(folder, tmp_path, capsys):
    stranger = tiny_model(tmp_path / "stranger", seed=5, vocab_size=300)
    config = MoeConfig(**settings(folder, each={"source_model": stranger}))
    moe(config, tmp_path / "out")
    assert "do not come from one model" in capsys.readouterr().err
    plant(stranger, (UP, (3, 4), "nan"))
    with pytest.raises(InputError, match="changed"):
        moe(config, tmp_path / "out")
    with pytest.raises(InputError, match=rf"{UP} of \S+stranger holds"):
        moe(config, tmp_path / "new")
    assert not (tmp_path / "new").exists()
