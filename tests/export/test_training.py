"""Exports of what training writes: checkpoints, a recipe's stages, and a real model."""

import json

import ml_dtypes
import numpy as np
import pytest

from graft.commands.reshard import ReshardConfig, reshard
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.pipeline.recipes import load_recipe
from graft.pipeline.run import plan_recipe, run_recipe
from tests.export.support import ENGLISH, KOREAN, edit, exported, gguf_keys, gguf_tensors, refusal
from tests.launch.recipes import write_recipe
from tests.support import llama_cpp
from tests.support.command import graft
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.families import tiny_family
from tests.support.files import contents
from tests.support.outside import SMOL, cached_model
from tests.support.servers.hub_writes import FINE_GRAINED, READER
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model
from tests.support.training import (
    decoder_logits,
    load_decoder,
    saved_run,
    single_documents,
    train_here,
    train_settings,
    weight_bytes,
)
from tests.tokenizer.bases import expanded
from tests.weights.test_every_command import DOWN, RIGHT, adapter


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("training"))


def test_a_checkpoint_exports_as_the_model_that_training_wrote(run, tmp_path):
    exported(run / "checkpoints" / "6", tmp_path / "hf", "hf", dtype="bf16")
    trained = load_tensors(run / "model")
    assert {name: values.tobytes() for name, values in load_tensors(tmp_path / "hf").items()} == {
        name: values.astype(ml_dtypes.bfloat16).tobytes() for name, values in trained.items()
    }
    assert read_json(tmp_path / "hf" / "config.json")["dtype"] == "bfloat16"
    assert {file.name for file in (tmp_path / "hf").iterdir()} == {
        ".graft",
        *(f.name for f in (run / "model").iterdir()),
    }
    exported(run / "checkpoints" / "6", tmp_path / "m.gguf")
    assert np.array_equal(gguf_tensors(tmp_path / "m.gguf")["output.weight"][1], trained["lm_head.weight"])


def test_a_checkpoints_export_has_the_side_files_of_its_base_and_no_others(tiny, tmp_path):
    carried = {"LICENSE": b"terms", "own.py": b"", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    (tiny / "additional_chat_templates").mkdir()
    for name, data in (carried | {"secrets.env": b"private"}).items():
        (tiny / name).write_bytes(data)
    edit(tiny / "config.json", auto_map={"AutoModel": "own.Own"})
    train_here(tiny, tmp_path / "run", steps=2)
    exported(tmp_path / "run" / "checkpoints" / "2", tmp_path / "hf", "hf")
    written = contents(tmp_path / "hf")
    expected = contents(tiny).keys() - {"secrets.env"} | {"README.md", "graft_card.json"}
    assert written.keys() == contents(tmp_path / "run" / "model").keys() == expected
    assert {name: written[name] for name in carried} == carried


def test_training_restarts_from_an_export_bit_for_bit(run, tmp_path):
    result = exported(run / "checkpoints" / "4", tmp_path / "export", "hf", optimizer=True)
    assert {"optimizer/model.safetensors", "graft_optimizer.json"} < set(result["files"])
    assert "/" not in (tmp_path / "export" / "graft_optimizer.json").read_text(encoding="utf-8")
    with pytest.raises(InputError, match=r"data\.0\.path: .*ko\.valid\.jsonl holds other text"):
        train_here(tmp_path / "export", tmp_path / "other", data=[{"path": str(SAMPLE / "ko.valid.jsonl")}])
    train_here(tmp_path / "export", tmp_path / "again")
    assert weight_bytes(tmp_path / "again") == weight_bytes(run)
    exported(tmp_path / "export", tmp_path / "plain", "hf")
    assert not [file for file in (tmp_path / "plain").iterdir() if "optimizer" in file.name]


def test_an_adapter_on_what_a_run_wrote_is_not_dropped(run, tmp_path):
    lora = adapter(tmp_path / "model")
    reshard(ReshardConfig(model=f"{run / 'checkpoints' / '6'}+{lora}"), tmp_path / "joined")
    assert np.allclose(load_tensors(tmp_path / "joined")[DOWN], load_tensors(run / "model")[DOWN] + 2 * RIGHT[DOWN])
    assert "holds no optimizer state" in refusal(f"{run / 'model'}+{lora}", tmp_path / "out", "hf", optimizer=True)


def test_what_has_no_optimizer_state_or_no_config_is_refused(run, tiny, tmp_path):
    assert f"Did you mean {run / 'model'}?" in refusal(run, tmp_path / "m.gguf")
    assert "holds no optimizer state" in refusal(tiny, tmp_path / "out", "hf", optimizer=True)
    with pytest.raises(ValueError, match="Only the format hf"):
        exported(tiny, tmp_path / "out", optimizer=True)
    (tiny / "config.json").unlink()
    assert "graft reshard" in refusal(tiny, tmp_path / "out", "hf")


def recipe(folder, base, **export):
    stages = {
        "trained": {"train": train_settings(base)},
        "gguf": {"export": {"model": "@trained", "format": "gguf", "dtype": "q8_0", **export}},
        "state": {"export": {"model": "@trained", "format": "hf", "optimizer": True, **export}},
    }
    return write_recipe(folder, stages)


def test_a_recipe_ends_in_exports_and_sends_them_again_when_it_trains_on(run, tiny, tmp_path, writable_hub):
    file, out = recipe(tmp_path, tiny, hub="org/korean"), tmp_path / "out"
    result = run_recipe(load_recipe(file), out, THIS_PROCESS)
    assert (result["model"], result["verdict"]["model"]) == (str(out / "trained" / "model"), "@trained")
    gguf, repository = out / "gguf" / "gguf-Q8_0.gguf", writable_hub.repositories["org/korean"]
    assert repository.files[gguf.name] == gguf.read_bytes() and "optimizer/model.safetensors" in repository.files
    assert f"<code>{gguf.relative_to(out)}</code> and hf://org/korean." in (out / "report.html").read_text(
        encoding="utf-8"
    )

    commits = len(repository.commits)
    assert f"Export: {gguf} and hf://org/korean" in graft("run", file, "-o", out).stdout
    assert len(repository.commits) == commits

    run_recipe(load_recipe(file, ["trained.train.steps=8"]), out, THIS_PROCESS)
    assert json.loads(repository.files["graft_optimizer.json"])["step"] == 8
    assert repository.files[gguf.name] == gguf.read_bytes() != (out / "gguf.old-1" / gguf.name).read_bytes()


def test_a_recipe_that_could_not_export_is_refused_before_its_first_stage(tmp_path, writable_hub, monkeypatch):
    def refused(file):
        with pytest.raises(InputError) as raised:
            run_recipe(load_recipe(file), tmp_path / "out", THIS_PROCESS)
        assert not (tmp_path / "out").exists()
        return str(raised.value)

    base = tiny_model(tmp_path / "base")
    file = recipe(tmp_path, base, hub="org/korean")
    assert plan_recipe(load_recipe(file), tmp_path / "out")["stages"]["gguf"] == {"command": "export", "action": "run"}
    for token, words in [(READER, "may only read"), (FINE_GRAINED, "status 403")]:
        monkeypatch.setenv("HF_TOKEN", token)
        assert words in refused(file)
    assert not writable_hub.repositories

    edit(base / "config.json", model_type="glm4")
    assert "graft writes GGUF only for" in refused(recipe(tmp_path, base))
    stages = {"a": {"export": {"model": str(base), "format": "hf"}}, "b": {"export": {"model": "@a", "format": "hf"}}}
    assert "`@a` is an export stage" in refused(write_recipe(tmp_path, stages))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_recipe_whose_stage_would_spoil_the_model_for_gguf_is_refused_before_it(family, tmp_path):
    base = str(tiny_family(tmp_path / "base", family))
    if family == "qwen3":
        first, words = {"train": train_settings(base, rope={"factor": 2, "beta_fast": 8})}, "yarn RoPE with"
    else:
        first, words = (
            {"expand": {"model": base, "corpus": str(SAMPLE / "ko.valid.jsonl"), "add": 8, "untie": True}},
            "an untied",
        )
    file = write_recipe(tmp_path, {"first": first, "gguf": {"export": {"model": "@first", "format": "gguf"}}})
    with pytest.raises(InputError, match=f"will have {words}"):
        plan_recipe(load_recipe(file), tmp_path / "out")


def test_an_expanded_smollm2_works_in_llama_cpp(tmp_path):
    corpus, context = SAMPLE / "ko.train.jsonl", 96
    first = expanded(cached_model(SMOL), model := tmp_path / "expanded", corpus, init="mean")["first_new_id"]
    if EXHAUSTIVE:
        steps = {"steps": 1, "batch_size": 1, "sequence_length": 16, "optimizer": {"learning_rate": 1e-4}}
        train_here(model, tmp_path / "run", data=[{"path": str(corpus)}], **steps)
        model = tmp_path / "run" / "model"
    exported(model, file := tmp_path / "model.gguf", dtype="f16")

    stored, weights = load_decoder(model)
    text = "\n".join([KOREAN, *read_corpus(corpus), *read_corpus(SAMPLE / "en.train.jsonl")])
    ids = stored.tokenizer.encode([text])[0]
    assert llama_cpp.token_ids(file, text) == ids and sum(index >= first for index in ids[:context]) > 20
    logits = decoder_logits(stored.architecture, weights, single_documents([ids[:context]]))[0]
    expected = llama_cpp.perplexity_of_logits(logits, ids[:context])
    assert llama_cpp.perplexity(file, text, context) == pytest.approx(expected, rel=0.01)
    assert llama_cpp.quantize(file, "Q4_0").stat().st_size < file.stat().st_size / 2


def test_a_context_that_training_extended_comes_through_in_gguf(tmp_path):
    base = tiny_model(tmp_path / "base", max_position_embeddings=32)
    train_here(base, tmp_path / "run", steps=3, sequence_length=128, rope={"factor": 4})
    exported(tmp_path / "run" / "model", file := tmp_path / "m.gguf")
    keys = gguf_keys(file)
    assert (keys["llama.context_length"], keys["llama.rope.scaling.original_context_length"]) == (128, 32)
    decoder, params = load_decoder(tmp_path / "run" / "model")
    ids = decoder.tokenizer.encode([ENGLISH])[0][:128]
    logits = decoder_logits(decoder.architecture, params, single_documents([ids]))[0]
    expected = llama_cpp.perplexity_of_logits(logits, ids)
    assert llama_cpp.perplexity(file, ENGLISH, 128) == pytest.approx(expected, rel=0.001)
