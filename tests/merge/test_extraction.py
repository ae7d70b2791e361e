"""`graft extract-lora`, against planted changes, NumPy's exact SVD, peft and mergekit-extract-lora."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from graft.commands.expand import ExpandConfig, expand
from graft.commands.extract_lora import ExtractLoraConfig, extract_lora
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.merge.extraction import factors, output, pair
from graft.merge.extraction.svd import truncated_svd
from graft.models.lookup import open_model
from tests.support.command import graft, graft_json
from tests.support.exhaustive import exhaustive_only
from tests.support.families import tiny_family, tiny_family_wrapper
from tests.support.files import amend, contents, plant
from tests.support.outside import run_oracle
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model
from tests.sweep.models import all_model_types, build_models

ORACLE = Path(__file__).with_name("oracles") / "adapters.py"
PLANTED_RANK = 3
# Between them: Conv1D, biases, a vision tower, split, fused and transposed experts, and parameters outside any leaf.
MODEL_TYPES = ["gpt2", "gemma3", "gpt_oss", "qwen3_moe", "qwen3_5", "mamba2", "llama4_text", "deepseek_v4"]
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


def fine_tune(base, folder, changes=lambda name: True):
    """Adds a change of low rank to each matrix, and noise to each vector."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns(".*"))
    random, tensors = np.random.default_rng(1), load_tensors(base)
    for name in filter(changes, sorted(tensors)):
        rows, *columns = (values := tensors[name]).shape
        left, right = random.normal(0, 0.1, (rows, PLANTED_RANK)), random.normal(0, 0.1, (PLANTED_RANK, *columns))
        tensors[name] = (values + left @ right).astype(values.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def extract(model, base, out, **settings):
    return extract_lora(ExtractLoraConfig(model=model, base=base, **settings), out)


def assert_restores(base, adapter, model, atol=1e-5):
    ours, theirs = open_model(f"{base}+{adapter}").weights, open_model(model).weights
    assert theirs.tensors.keys() <= ours.tensors.keys() <= {*theirs.tensors, HEAD}
    for name in ours.tensors:
        expected = theirs.read(name if name in theirs.tensors else EMBEDDING)
        np.testing.assert_allclose(ours.read(name).astype(float), expected.astype(float), atol=atol, err_msg=name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extraction")
    for name, tied in (("plain", False), ("tied", True)):
        base = tiny_model(folder / name, tie_word_embeddings=tied)
        fine_tune(base, folder / f"{name}-tuned")
        expansion = ExpandConfig(model=base, corpus=SAMPLE / "ko.valid.jsonl", add=24, init="mean")
        expand(expansion, folder / f"{name}-expanded")
        fine_tune(folder / f"{name}-expanded", folder / f"{name}-taught")
    untied = shutil.copytree(folder / "tied", folder / "untied")
    tensors = load_tensors(untied)
    save_file(tensors | {HEAD: tensors[EMBEDDING]}, untied / "model.safetensors")
    shutil.copytree(untied, folder / "stored-head")
    amend(untied / "config.json", tie_word_embeddings=False)
    fine_tune(untied, folder / "untied-tuned")
    fine_tune(untied, folder / "own-embedding", lambda name: name != HEAD)
    fine_tune(tiny_family(folder / "mixtral", "mixtral"), folder / "mixtral-tuned")
    return folder


# Each is a base, a model and settings.
CASES = {
    "plain": ("plain", "plain-tuned", {}),
    "tied": ("tied", "tied-tuned", {}),
    "embed_lora": ("plain", "plain-tuned", {"embed_lora": True, "distribute_scale": False}),
    "tied embed_lora": ("tied", "tied-tuned", {"embed_lora": True}),
    "save_modules": ("plain", "plain-tuned", {"save_modules": ["down_proj", "layers.0.self_attn"]}),
    "expanded": ("plain", "plain-taught", {"embed_lora": True, "include": ["proj", "norm"]}),
    "tied expanded": ("tied", "tied-taught", {}),
    "only expanded": ("plain", "plain-expanded", {}),
    "untied since": ("tied", "untied-tuned", {}),
    "only the embedding untied": ("tied", "own-embedding", {}),
    "tied since": ("untied", "tied-tuned", {}),
    "stored head": ("stored-head", "tied-tuned", {}),
    "mixtral": ("mixtral", "mixtral-tuned", {"rank": 6, "sv_epsilon": 1e-4}),
}


@pytest.fixture(scope="module")
def jobs(folder):
    """The base, the adapter and the model of each case and model type."""
    jobs = {}
    for name, (base, model, settings) in CASES.items():
        extract(folder / model, folder / base, folder / "adapters" / name, **{"rank": 4} | settings)
        jobs[name] = folder / base, folder / "adapters" / name, folder / model
    models, _ = build_models(MODEL_TYPES)
    for name in MODEL_TYPES:
        extract(models / name / "chat", models / name / "base", folder / "adapters" / name, rank=1000)
        jobs[name] = models / name / "base", folder / "adapters" / name, models / name / "chat"
    return jobs


@pytest.fixture(scope="module")
def judged(folder, jobs):
    peer = [folder / "plain", folder / "mergekit", tiny_model(folder / "stranger", seed=1)]
    return run_oracle(ORACLE, json.dumps(jobs, default=str), *peer)


@pytest.mark.parametrize("name", [*CASES, *MODEL_TYPES])
def test_peft_and_graft_turn_the_base_into_the_model(jobs, judged, name):
    assert judged[name] is None
    assert_restores(*jobs[name])


@exhaustive_only
def test_every_model_type_is_extracted_or_refused(tmp_path):
    types, jobs = all_model_types(), {}
    models, unbuilt = build_models(types)
    for name in set(types) - unbuilt.keys():
        try:
            extract(models / name / "chat", models / name / "base", tmp_path / name, rank=1000)
            jobs[name] = models / name / "base", tmp_path / name, models / name / "chat"
        except InputError as error:
            assert "converts" in str(error) or "No linear layer" in str(error)
    del jobs["youtu"]  # transformers zeroes a stored embedding when it loads the model, but not from an adapter
    assert {name: fault for name, fault in run_oracle(ORACLE, json.dumps(jobs, default=str)).items() if fault} == {}


def test_the_adapter_has_mergekits_tensors(folder, judged, tmp_path):
    extract(folder / "stranger", folder / "plain", tmp_path, rank=24)
    ours, theirs = load_tensors(tmp_path), load_tensors(folder / "mergekit")
    assert {key: values.shape for key, values in ours.items()} == {key: values.shape for key, values in theirs.items()}
    for key in ours:  # singular vectors may have either sign
        np.testing.assert_allclose(abs(ours[key]), abs(theirs[key]), atol=1e-3, err_msg=key)


def test_a_planted_rank_is_found(folder, tmp_path):
    result = extract(folder / "plain-tuned", folder / "plain", tmp_path, rank=8, sv_epsilon=1e-4)
    assert (
        {matrix["rank"] for matrix in result["matrices"]} == {read_json(tmp_path / "adapter_config.json")["r"]} == {3}
    )
    assert len(result["matrices"]) == 14
    assert result["kept"] == pytest.approx(1, abs=1e-6)


def test_the_shares_that_it_reports_are_those_of_the_file(tmp_path):
    sizes = {"dtype": ml_dtypes.bfloat16, "hidden_size": 64, "intermediate_size": 160}
    base, model = tiny_model(tmp_path / "base", 0, **sizes), tiny_model(tmp_path / "model", 1, **sizes)
    result = extract(model, base, tmp_path / "out", rank=8)
    old, new, adapter = map(load_tensors, (base, model, tmp_path / "out"))
    spectra = []
    for matrix in result["matrices"]:
        name = matrix["name"]
        a, b = (adapter[f"base_model.model.{name.replace('weight', f'lora_{x}.weight')}"].astype(float) for x in "AB")
        change = new[name].astype(float) - old[name].astype(float)
        assert matrix["norm"] == pytest.approx(np.linalg.norm(change))
        assert matrix["kept"] == pytest.approx(1 - (np.linalg.norm(change - b @ a) / matrix["norm"]) ** 2, abs=1e-4)
        spectra.append(np.linalg.svd(change, compute_uv=False) ** 2)
    for rank, kept in (result["kept_by_rank"] | {"8": result["kept"]}).items():
        best = sum(each[: int(rank)].sum() for each in spectra) / sum(map(np.sum, spectra))
        assert 0.95 * best < kept <= best


@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(1, 40), st.floats(0, 3), st.integers(1, 90), st.integers(-8, 4)
)
def test_the_error_is_within_2_percent_of_an_exact_svd(rows, columns, rank, decay, step, exponent):
    random, size = np.random.default_rng(0), min(rows, columns)
    left, right = (np.linalg.qr(random.normal(size=(length, size)))[0] for length in (rows, columns))
    spectrum, rank = 10.0**exponent * np.arange(1, size + 1) ** -decay, min(rank, size)
    matrix = (left * spectrum @ right.T).astype(np.float32)
    u, s, vt = truncated_svd(lambda: np.split(matrix, range(step, rows, step)), matrix.shape, rank, random, 0)
    assert np.linalg.norm(matrix - u * s @ vt) <= 1.02 * np.linalg.norm(spectrum[rank:]) + 1e-5 * spectrum[0]


def test_the_bytes_do_not_depend_on_threads_or_on_what_is_held(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(pair, "BLOCK_VALUES", 1)
    monkeypatch.setattr(pair, "LEAST_ROWS", 7)
    extract(folder / "mixtral-tuned", folder / "mixtral", tmp_path / "held", rank=6, threads=3)
    monkeypatch.setattr(factors, "HELD_VALUES", 0)
    monkeypatch.setattr(output, "BLOCK_VALUES", 100)
    extract(folder / "mixtral-tuned", folder / "mixtral", tmp_path / "streamed", rank=6, threads=1)
    assert contents(tmp_path / "held") == contents(tmp_path / "streamed")
    assert_restores(folder / "mixtral", tmp_path / "streamed", folder / "mixtral-tuned")


def test_it_resumes_and_keeps_a_finished_adapter(folder, tmp_path, monkeypatch):
    model, out, calls = shutil.copytree(folder / "plain-tuned", tmp_path / "model"), tmp_path / "out", []
    extract(model, folder / "plain", tmp_path / "whole", rank=4)

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == 9:
            raise OSError("cut")
        return truncated_svd(*arguments)

    monkeypatch.setattr(factors, "truncated_svd", counted)
    monkeypatch.setattr(factors, "SAVE_EVERY_SECONDS", 0)
    with pytest.raises(OSError, match="cut"):
        extract(model, folder / "plain", out, rank=4, threads=1)
    assert not contents(out)
    before = len(calls)
    result = extract(model, folder / "plain", out, rank=4)
    assert contents(out) == contents(tmp_path / "whole")
    assert extract(model, folder / "plain", out, rank=4) == result
    assert len(calls) - before == 14 - 8
    assert not (out / ".graft" / "factors").exists()
    with pytest.raises(InputError, match="rank: 4 -> 5"):
        extract(model, folder / "plain", out, rank=5)
    with pytest.raises(InputError, match="changed"):
        extract(plant(model, (UP, (0, 0), 1)), folder / "plain", out, rank=4)


def test_it_writes_to_a_bucket(folder, gcs, gcs_server):
    gcs_server.buckets["adapters"] = {}
    extract(folder / "mixtral-tuned", folder / "mixtral", "gs://adapters/out", rank=6)
    assert not [name for name in gcs_server.buckets["adapters"] if "factors" in name]
    assert_restores(folder / "mixtral", "gs://adapters/out", folder / "mixtral-tuned")


def test_the_adapter_brings_the_models_tokenizer_and_stop_token(folder, tmp_path):
    model = shutil.copytree(folder / "tied-taught", tmp_path / "model")
    amend(model / "generation_config.json", eos_token_id=2)
    result = extract(model, folder / "tied", tmp_path / "adapter", rank=4)
    reshard(ReshardConfig(model=f"{folder / 'tied'}+{tmp_path / 'adapter'}"), tmp_path / "merged")
    config, files = read_json(tmp_path / "merged" / "config.json"), contents(tmp_path / "merged")
    assert config["vocab_size"] == result["vocab_size"] > 384
    assert (config["eos_token_id"], config["tie_word_embeddings"]) == (2, True)
    assert all(files[name] == contents(model)[name] for name in ("tokenizer.json", "generation_config.json"))


def test_only_what_has_changed_and_is_asked_for_is_written(folder, tmp_path):
    model = fine_tune(folder / "plain", tmp_path / "model", lambda name: "layers.1" in name)
    result = extract(model, folder / "plain", tmp_path / "out", rank=4, exclude="attn", skip_undecomposable=True)
    assert sorted(load_tensors(tmp_path / "out")) == [
        f"base_model.model.model.layers.1.mlp.{part}_proj.lora_{factor}.weight"
        for part in ("down", "gate", "up")
        for factor in "AB"
    ]
    assert len(result["left_out"]) == 2 * 6 + 1


def test_a_text_model_is_extracted_against_its_multimodal_base(tmp_path):
    base = tiny_family_wrapper(tmp_path / "base", "qwen3_5")
    text = tiny_family(tmp_path / "text", "qwen3_5", seed=1)
    result = extract(text, base, tmp_path / "out", rank=1000)
    assert result["left_out"] == ["model.vision_tower.weight"]
    merged = open_model(f"{base}+{tmp_path / 'out'}").weights
    np.testing.assert_allclose(
        merged.read(UP.replace("model.", "model.language_model.")), load_tensors(text)[UP], atol=1e-5
    )


def test_mergekits_command_line_and_grafts_agree(folder, tmp_path):
    model, base = folder / "tied-taught", folder / "tied"
    flags = ["--max-rank", 2, "--no-distribute-scale", "--no-embed-lora", "-e", "q_proj", "--cuda", "--random-seed", 1]
    theirs = graft_json("extract-lora", "--model", model, "--base-model", base, "--out-path", tmp_path / "a", *flags)
    printed = graft("extract-lora", model, tmp_path / "b", "--base", base, "--rank", 2, *flags[2:]).stdout
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert f"keep {theirs['kept']:.1%}" in printed
    assert f"resize_token_embeddings({theirs['vocab_size']})" in printed
    assert "one model and one output" in graft("extract-lora", model, "--base", base, code=2).stderr


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"rope_theta": 500.0}, {}, "`rope_parameters` is .*500"),
        ({"num_hidden_layers": 1}, {}, "`num_hidden_layers` is 1"),
        ({"model_type": "gemma", "architectures": None}, {}, "is a gemma model"),
        ({}, {"exclude": "upproj", "save_modules": "p_proj"}, "(?s)`upproj` matches no.*`p_proj` matches no"),
        ({}, {"include": "norm"}, "No linear layer"),
        ({}, {"memory": "100MiB"}, "give --memory"),
    ],
)
def test_what_no_adapter_can_express_is_refused_first(folder, tmp_path, changes, settings, cause):
    with pytest.raises(InputError, match=cause):
        extract(tiny_model(tmp_path / "model", 1, **changes), folder / "plain", tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_settings_that_change_nothing_may_differ(tmp_path):
    base = tiny_family(tmp_path / "base", "qwen3")
    model = tiny_family(tmp_path / "model", "qwen3", 1, sliding_window=99, max_position_embeddings=64, use_cache=False)
    assert len(extract(model, base, tmp_path / "out", rank=2)["matrices"]) == 14


def test_a_tensor_that_the_base_lacks_must_be_left_out_by_name(folder, tmp_path):
    tensors = load_tensors(folder / "plain-tuned") | {"v_head.summary.weight": np.ones((1, 32), np.float32)}
    model = tiny_model(tmp_path / "model", tensors=tensors)
    with pytest.raises(InputError, match=r"no place for v_head") as raised:
        extract(model, folder / "plain", tmp_path / "out")
    extract(model, folder / "plain", tmp_path / "out", exclude=raised.value.mend.split("'")[1])
    assert_restores(folder / "plain", tmp_path / "out", folder / "plain-tuned")


@pytest.mark.parametrize("name", [UP, EMBEDDING])
def test_a_damaged_model_leaves_no_output(folder, tmp_path, name):
    model = plant(shutil.copytree(folder / "plain-tuned", tmp_path / "model"), (name, (5, 5), "nan"))
    with pytest.raises(InputError, match=f"{name} holds a NaN"):
        extract(model, folder / "plain", tmp_path / "out", rank=2)
    assert not (tmp_path / "out").exists()
