import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft.commands.inspect import InspectConfig, inspect
from graft.core.errors import InputError
from graft.models import health
from graft.models.lookup import open_model
from graft.weights.dtypes import NUMPY, is_float
from graft.weights.reader import Checkpoint
from tests.support.command import graft
from tests.support.files import amend, numbered, plant, save_raw, save_shards
from tests.support.multimodal import WRAPPER_TYPES, tiny_wrapper
from tests.support.outside import SMOL, SMOL_INSTRUCT, cached_model
from tests.support.tiny import load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json

HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


def run(*models, quick=False):
    return inspect(InspectConfig(models=list(map(str, models)), quick=quick))


def kinds(*models, **options):
    return [finding["kind"] for finding in run(*models, **options)["findings"]]


def test_a_healthy_model_is_described_without_heavy_imports(tiny):
    script = "import atexit, sys; from graft.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", tiny], capture_output=True, text=True, check=True)
    assert not {"jax", "ray", "numba", "transformers", "huggingface_hub"} & set(done.stdout.split())
    for fact in ("LlamaForCausalLM", "43,168 in 21 tensors", "F32 100%", "384 rows, 384 tokens", "No findings"):
        assert fact in done.stdout


def test_findings_give_exit_1_and_say_where(tiny):
    plant(tiny, (HEAD, (3, 4), np.inf), (HEAD, (5, 6), -1e5), (HEAD, (7, 0), np.nan), (NORM, 9, 1e5))
    findings = json.loads(graft("inspect", tiny, "--json", code=1).stdout)["findings"]
    assert {(finding["tensor"], finding["kind"]): finding["cause"].partition(" holds ")[2] for finding in findings} == {
        (HEAD, "non-finite"): "2 values that are NaN or infinite, first inf at [3, 4].",
        (HEAD, "absurd"): "a value that is absurdly large: -100000 at [5, 6]. It would overflow float16.",
        (NORM, "absurd"): "a value that is absurdly large: 100000 at [9]. It would overflow float16.",
    }


def test_quick_reads_no_values(tiny, monkeypatch):
    amend(plant(tiny, (HEAD, 0, np.nan)) / "config.json", tie_word_embeddings=True, eos_token_id=2)
    assert kinds(tiny) == ["special-tokens", "tied", "non-finite"]
    monkeypatch.delattr(Checkpoint, "read_flat")
    assert kinds(tiny, quick=True) == ["special-tokens"]


@given(st.sampled_from(sorted(filter(is_float, NUMPY))), st.integers(1, 40), st.integers(0, 2**32))
def test_the_peak_of_any_bits_is_numpys(tmp_path_factory, dtype, count, seed):
    raw = np.random.default_rng(seed).bytes(count * NUMPY[dtype].itemsize)
    file = save_raw(tmp_path_factory.mktemp("bits") / "w.safetensors", {"w": (dtype, (count,), raw)})
    with pytest.MonkeyPatch.context() as patch, np.errstate(invalid="ignore"):
        patch.setattr(health, "CACHED_BYTES", 16)
        expected = np.abs(np.frombuffer(raw, NUMPY[dtype]).astype(float)).max()
        np.testing.assert_equal(health.scan(open_model(file).weights, "w").peak, expected)


@pytest.mark.parametrize(
    ("name", "scale", "index", "value", "found"),
    [
        ("w", 0.02, 0, 900, []),  # as real outliers are
        ("w", 0.02, 0, 2000, ["absurd"]),
        ("w", 0.2, 0, 1e5, ["absurd"]),
        ("w", 0.2, slice(500), 1e5, ["absurd"]),
        ("w", 20, 0, 2000, []),
        ("w", 1000, 0, 65519, []),
        ("w", 1000, 0, 65520, ["f16-overflow"]),
        ("bn.running_var", 1, 0, 5e4, []),
        ("h.0.attn.masked_bias", 1, 0, -np.inf, []),
    ],
)
def test_a_value_is_judged_by_its_tensor(tmp_path, name, scale, index, value, found):
    values = np.random.default_rng(0).normal(0, scale, 5000).astype(np.float32)
    values[index] = value
    assert kinds(save_shards(tmp_path, {name: values}, ["w.safetensors"])) == found


@pytest.mark.parametrize(
    ("file", "changes", "kind", "cause"),
    [
        ("generation_config.json", {"eos_token_id": [2, 0]}, None, None),
        ("config.json", {"pad_token_id": -1, "bos_token_id": None}, None, None),
        ("generation_config.json", {"eos_token_id": 2}, "special-tokens", "'<|im_end|>' (2) in generation_config.json"),
        ("config.json", {"bos_token_id": 1}, "special-tokens", "disagree on the bos token"),
        (
            "tokenizer_config.json",
            {"eos_token": {"content": "<|im_end|>"}},
            "special-tokens",
            "(2) in tokenizer_config",
        ),
        ("special_tokens_map.json", {"pad_token": "<pad>"}, "special-tokens", "'<pad>' as pad, which the vocabulary"),
        ("config.json", {"pad_token_id": 384}, "token-ids", "the id 384, beyond the 384 embeddings"),
        ("added_tokens.json", {"<new>": 384}, "token-ids", "first '<new>'"),
        ("config.json", {"vocab_size": 400}, "vocab-size", "holds 384 tokens"),
        ("config.json", {"tie_word_embeddings": True}, "tied", "the stored head differs"),
        ("config.json", {"num_hidden_layers": 3}, "layers", "states 3 layers"),
        ("config.json", {"intermediate_size": 48}, "tensors", "([48, 32], not [64, 32]) and 5 more"),
        ("config.json", {"rope_parameters": {"rope_theta": 5.0}}, "spelling", "They are one setting"),
        ("tokenizer.json", {"model": 3}, "tokenizer", "damaged"),
    ],
)
def test_files_that_disagree_are_found(tiny, file, changes, kind, cause):
    amend(tiny / file, **changes)
    found = [(finding["kind"], cause in finding["cause"]) for finding in run(tiny)["findings"]]
    assert found == ([(kind, True)] if kind else [])


def test_a_tied_flag_is_right_with_an_equal_head_or_none(tmp_path):
    tensors = tiny_tensors(tiny_config(tie_word_embeddings=True))
    assert kinds(tiny_model(tmp_path, tensors=tensors | {HEAD: tensors[EMBEDDING]}, tie_word_embeddings=True)) == []
    assert kinds(tiny_model(tmp_path, tensors=tensors, tie_word_embeddings=True)) == []
    assert kinds(tiny_model(tmp_path, tensors=tensors, tie_word_embeddings=False), quick=True) == ["tied"]


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_wrapper_is_checked_through_its_text_decoder(tmp_path, model_type):
    model = tiny_wrapper(tmp_path, model_type)
    result, text = run(model), read_json(model / "config.json")["text_config"]
    assert result["findings"] == [] and result["models"][0]["vocabulary"] == {"rows": 384, "tokens": 384}
    amend(model / "config.json", text_config=text | {"pad_token_id": 384})
    assert kinds(model) == ["token-ids"]
    del text["vocab_size"]  # transformers then assumes the size of the published model
    amend(model / "config.json", text_config=text)
    assert kinds(model) == ["vocab-size"]


def test_a_missing_head_is_found_if_the_model_type_does_not_tie_by_default(tmp_path):
    config = read_json(tiny_model(tmp_path, tie_word_embeddings=True) / "config.json")
    del config["tie_word_embeddings"]
    write_json(tmp_path / "config.json", config)
    assert kinds(tmp_path, quick=True) == ["tied"]


def test_every_truncated_shard_of_a_pipeline_is_named_and_its_other_parts_are_read(tmp_path):
    write_json(tmp_path / "model_index.json", {"unet": [], "text_encoder": []})
    plant(tiny_model(tmp_path / "text_encoder"), (NORM, 0, np.nan))
    for file in save_shards(tmp_path / "unet", {"a": np.ones(9), "b": np.ones(9)}, numbered()).iterdir():
        os.truncate(file, 100)
    found = [(os.path.basename(finding["model"]), finding["kind"]) for finding in run(tmp_path)["findings"]]
    assert found == [("unet", "file"), ("unet", "file"), ("text_encoder", "non-finite")]


def test_no_model_is_bad_input_and_not_a_finding(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=r"holds no weights|does not exist"):
            run(path)


def test_several_models_are_judged_as_merge_would(tiny, tmp_path):
    near = tiny_model(tmp_path / "near", tensors={name: 1.1 * values for name, values in load_tensors(tiny).items()})
    result = run(tiny, near, tiny)
    assert result["mergeable"] and not result["findings"]
    apart = pytest.approx(0.1 / np.sqrt((1 + 1.1**2) / 2), rel=1e-3)
    assert [pair["distance"] for pair in result["distances"]] == [apart, 0, apart]

    assert kinds(plant(near, (HEAD, (0, 0), 700))) == [] and kinds(tiny, near) == ["absurd"]
    assert not run(tiny, near)["mergeable"]
    other = tiny_model(tmp_path / "other", intermediate_size=48, model_type="mistral")
    result = run(tiny, other, quick=True)
    causes = " ".join(finding["cause"] for finding in result["findings"] if finding["kind"] == "merge")
    assert not result["mergeable"] and "architectures differ" in causes and "[32, 48]" in causes


def test_real_models_raise_no_alarm():
    result = run(*map(cached_model, (SMOL, SMOL_INSTRUCT)))
    assert result["findings"] == [] and result["mergeable"] and 0.07 < result["distances"][0]["distance"] < 0.1
    assert result["models"][0]["parameters"] == 134_515_008


def test_a_pipelines_empty_part_is_a_finding_and_a_pipeline_cannot_be_merged(tiny, tmp_path):
    tiny_model((pipeline := tmp_path / "pipeline") / "text_encoder")
    write_json(pipeline / "model_index.json", {"text_encoder": [], "text_encoder_2": []})
    assert set(kinds(pipeline, tiny, quick=True)) == {"merge"}
    (tiny_model(pipeline / "text_encoder_2") / "model.safetensors").unlink()
    assert kinds(pipeline) == ["file"]


@pytest.mark.parametrize("changes", [{"hidden_size": 48}, {"model_type": "mistral"}])
def test_an_unrelated_model_makes_no_value_absurd(tiny, tmp_path, changes):
    plant(tiny, (NORM, 0, 400))
    other = plant(tiny_model(tmp_path / "other", **changes), (NORM, slice(None), 0.3))
    assert set(kinds(tiny, other)) == {"merge"}
