"""LoRA runs: what they write, against peft, and how they resume."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.plan import plan
from graft.commands.train import preflight
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.card import Card
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.models.lora_table import LoraTable
from graft.models.optimizer_state import open_optimizer_state
from graft.models.tokenizer.new_tokens import new_tokens_record
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture
from graft.trainer.lora_run import LoraRun
from graft.trainer.model_io import copy_carried, writing_model
from graft.trainer.stages import lora_table, trainable_params
from graft.weights.training.saved import SavedState
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.families import EVERY_CASE, tiny_family, tiny_family_wrapper
from tests.support.multimodal import tiny_wrapper
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, read_json, tiny_model
from tests.support.training import (
    decoder_logits,
    losses,
    metrics,
    one_device,
    single_documents,
    train_here,
    train_settings,
    weight_bytes,
)
from tests.trainer.cases import WRAPPER_CASES, seeded_values
from tests.trainer.test_meshes import on_eight_devices, rewind

NEW_IDS = range(300, 381)
TOKENS = np.random.RandomState(0).randint(5, 384, (2, 24))
NEW_TOKENS = {"lora": {"rank": 3, "alpha": 5, "new_tokens": True}}
WHOLE = {"lora": {"rank": 2}, "steps": None, "stages": [{"train": ["layers", "embeddings"], "steps": 1}]}
RUN = NEW_TOKENS | {"steps": 10, "batch_size": 4, "gradient_accumulation": 2, "checkpoint": {"every_steps": 5}}
EMBEDDING = "model.embed_tokens.weight"


def tied_with_stored_head(folder):
    tensors = load_tensors(tiny_model(folder, tie_word_embeddings=True))
    return tiny_model(folder, tensors=tensors | {"lm_head.weight": tensors[EMBEDDING].copy()}, tie_word_embeddings=True)


def without_prefix(folder):
    tensors = load_tensors(tiny_model(folder, tie_word_embeddings=True))
    bare = {name.removeprefix("model."): values for name, values in tensors.items()}
    return tiny_model(folder, tensors=bare, tie_word_embeddings=True)


def family(name):
    return lambda folder: tiny_family(folder, name)


def wrapper(name):
    return lambda folder: tiny_family_wrapper(folder, name)


CASES = {
    "fused": (family("phi3"), WHOLE),
    "delta_net_and_experts": (wrapper("qwen3_5_moe"), {"lora": {}}),
    "per_layer_embeddings": (family("gemma4"), NEW_TOKENS),
    "old_wrapper_names": (lambda folder: tiny_wrapper(folder, "gemma3"), WHOLE),
    "stored_head": (tied_with_stored_head, NEW_TOKENS),
    "bare": (without_prefix, {"lora": {"target_modules": ["q_proj", "mlp.down_proj"]}}),
}
if EXHAUSTIVE:
    CASES |= {name: (family(name), NEW_TOKENS) for name in EVERY_CASE}
    CASES |= {f"wrapper_{name}": (wrapper(name), NEW_TOKENS) for name in WRAPPER_CASES}


def expanded(folder):
    (folder / "graft_vocabulary.json").write_bytes(new_tokens_record(NEW_IDS))
    return folder


def open_run(base, changes, precision="float32"):
    decoder = open_decoder(open_model(base))
    table = lora_table(TrainConfig(**train_settings(base, **changes)), decoder.architecture, NEW_IDS)
    return LoraRun(table, decoder, one_device(), precision, locate(base.parent / "out"))


def write_outputs(run, adapter, folder, dtype="F32"):
    out = locate(folder)
    dtypes, carried = dict.fromkeys(run.decoder.tensors, dtype), copy_carried(run.decoder, None, Card())
    run.write_adapter(adapter, out / "adapter", carried)
    with writing_model(run.decoder, carried, out / "model", dtypes) as writer:
        run.write_merged(out / "adapter", writer, dtypes)


def random_adapter(run):
    return {name: np.asarray(x) + 0.2 * seeded_values(name, x.shape) for name, x in run.initial_params(0).items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def trained(root):
    """Ten steps, beside their batches and the adapter that they began with."""
    folder, batches, read = root / "steps", [], Mixture.batch
    base, out = expanded(tiny_model(folder / "base")), folder / "out"
    (folder / "valid.txt").write_text("The rain had stopped, and the children ran out to play. " * 5, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mixture, "batch", lambda self, numbers: batches.append(read(self, numbers)) or batches[-1])
        result = train_here(base, out, valid={"en": str(folder / "valid.txt")}, **RUN)
    assert result["adapter"] == str(out / "adapter")
    parts = {
        part: np.stack([getattr(each, part) for each in batches[:10]]) for part in ("tokens", "targets", "segments")
    }
    np.savez(folder / "batches.npz", rates=[line["learning_rate"] for line in metrics(out)[-10:]], **parts)
    run = open_run(base, RUN)
    write_outputs(run, run.initial_params(0), folder)
    return out


@pytest.fixture(scope="module")
def peft_losses(root, trained):
    """Writes a random adapter for each case, with the trainer's own logits, and runs peft on everything."""
    np.save(root / "tokens.npy", TOKENS)
    for name, (write_base, changes) in CASES.items():
        run = open_run(write_base(root / name / "base"), changes)
        write_outputs(run, adapter := random_adapter(run), root / name)
        logits = decoder_logits(run.decoder.architecture, run.model_params(adapter), single_documents(TOKENS))
        np.save(root / name / "trainer.npy", logits)
    return run_oracle(Path(__file__).parent / "oracles" / "lora.py", root)["steps"]


@pytest.mark.parametrize("name", CASES)
def test_peft_the_trainer_and_the_reader_give_the_merged_model(root, peft_losses, name):
    folder = root / name
    logits = np.load(folder / "logits.npz")
    assert np.abs(logits["peft"] - logits["base"]).max() > 0.05
    np.testing.assert_allclose(logits["merged"], logits["peft"], atol=2e-4)
    np.testing.assert_allclose(np.load(folder / "trainer.npy"), logits["peft"], atol=2e-4)
    read, merged = open_model(f"{folder / 'base'}+{folder / 'adapter'}").weights, load_tensors(folder / "model")
    embedding = next(values for key, values in merged.items() if key.endswith("embed_tokens.weight"))
    assert merged.keys() <= read.tensors.keys()
    for key in read.tensors:
        np.testing.assert_array_equal(read.read(key), merged.get(key, embedding), err_msg=key)  # or a tied head


def test_ten_steps_follow_peft(trained, peft_losses):
    np.testing.assert_allclose(losses(trained)[-10:], peft_losses, atol=1e-4)
    ours, theirs = load_tensors(trained / "adapter"), load_tensors(trained.parent / "trained")
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert np.abs(values).max() > 0.02  # B began at zero
        np.testing.assert_allclose(ours[name], values, atol=1e-3, err_msg=name)


def test_only_what_the_adapter_names_changes(trained):
    base, merged = load_tensors(trained.parent / "base"), load_tensors(trained / "model")
    changed = {name for name in base if (base[name] != merged[name]).any()}
    assert changed == {name for name in base if "norm" not in name}
    for name in (EMBEDDING, "lm_head.weight"):
        assert np.flatnonzero((base[name] != merged[name]).any(axis=1)).tolist() == list(NEW_IDS)


def test_validation_scores_the_adapted_model(trained):
    texts = {"text": str(trained.parent / "valid.txt"), "sequence_length": 32, "precision": "float32"}
    [scored] = evaluate(EvalConfig(models=str(trained / "checkpoints" / "10"), **texts))["models"]
    expected = scored["text"]["text"]["bits_per_byte"]
    assert metrics(trained)[-1]["bits_per_byte/en"] == pytest.approx(expected, abs=1e-4)


def test_a_checkpoint_holds_only_the_adapter_and_opens_with_its_base(trained):
    checkpoint = trained / "checkpoints" / "10"
    adapter_bytes = sum(values.nbytes for values in load_tensors(trained / "adapter").values())
    assert sum(SavedState(locate(checkpoint)).sizes.values()) == 3 * adapter_bytes + 4
    assert not (checkpoint / "config.json").exists()
    for reference in (checkpoint, f"{trained.parent / 'base'}+{checkpoint}"):
        weights = open_model(reference).weights
        assert {name: weights.read(name).tobytes() for name in weights.tensors} == weight_bytes(trained)
    with pytest.raises(InputError, match="is a LoRA checkpoint"):
        open_optimizer_state(open_model(checkpoint))


def test_a_run_resumes_exactly_and_keeps_its_earlier_adapter(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    rewind(out, 5)
    train_here(trained.parent / "base", out, **RUN)
    assert losses(out)[-10:] == losses(trained)[-10:] and weight_bytes(out) == weight_bytes(trained)
    assert (out / "adapter.old-1" / "adapter_config.json").exists()


ON_A_MESH = """
import json, sys
from tests.support.training import train_here
train_here(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
"""


def test_a_run_resumes_on_another_mesh(trained, tmp_path):
    """The rank and the number of new tokens divide among no devices."""
    out = shutil.copytree(trained, tmp_path / "out")
    rewind(out, 5)
    changes = RUN | {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "gradient_accumulation": 1}
    changes |= {"valid": {"en": str(trained.parent / "valid.txt")}}
    said = on_eight_devices(ON_A_MESH, trained.parent / "base", out, json.dumps(changes)).stderr
    assert "Resuming after step 5" in said and "Involuntary full remat" not in said
    np.testing.assert_allclose(losses(out)[-10:], losses(trained)[-10:], atol=1e-4)
    for name, values in load_tensors(out / "adapter").items():
        np.testing.assert_allclose(values, load_tensors(trained / "adapter")[name], atol=1e-3, err_msg=name)
    assert metrics(out)[-1]["bits_per_byte/en"] == pytest.approx(metrics(trained)[-1]["bits_per_byte/en"], abs=1e-4)


def test_another_base_is_refused(trained, tmp_path):
    base, out = shutil.copytree(trained.parent / "base", tmp_path / "base"), tmp_path / "out"
    checkpoint = shutil.copytree(trained / "checkpoints" / "5", out / "checkpoints" / "5")
    tensors = {name: values.copy() for name, values in load_tensors(base).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] += 0.5
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"is not the base that .* layers\.mlp\.up_proj\.weight differs"):
        train_here(base, out, **RUN)

    checkpoint = shutil.copytree(checkpoint, tmp_path / "alone" / "checkpoints" / "5")
    record = read_json(checkpoint / "base_model.json")
    for other, fault in ((tiny_model(tmp_path / "other", seed=1), "has changed"), (tmp_path / "gone", "does not open")):
        (checkpoint / "base_model.json").write_text(json.dumps(record | {"model": str(other)}), encoding="utf-8")
        with pytest.raises(InputError, match=f"holds only an adapter, and its base .* {fault}"):
            open_model(checkpoint)


def test_a_checkpoint_of_an_adapter_with_other_parts_is_refused(trained):
    run = open_run(trained.parent / "base", {"lora": RUN["lora"] | {"new_tokens": False}})
    with pytest.raises(InputError, match="has other parts"):
        run.check_checkpoint(locate(trained / "checkpoints" / "5"))


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return [open_decoder(open_model(tiny_family(folder / name, name))) for name in ("phi3", "qwen3_5_moe", "gemma4")]


@given(st.data(), st.integers(1, 40), st.sets(st.sampled_from(["input", "head", "new_input_rows", "new_head_rows"])))
def test_the_trained_arrays_fill_the_adapter_exactly(decoders, data, rank, parts):
    decoder = data.draw(st.sampled_from(decoders))
    known = sorted({name.rpartition(".")[2] for name in LoraTable(decoder.architecture, 1, 1).modules})
    lora = {"rank": rank, "target_modules": data.draw(st.lists(st.sampled_from(known)))}
    settings = train_settings("base", lora=lora, steps=None, stages=[{"train": ["layers", *parts], "steps": 1}])
    table = lora_table(TrainConfig(**settings), decoder.architecture, NEW_IDS)
    shapes = {
        key: table.params[name].tensor_shape
        for name, keys in table.tensor_names(decoder).items()
        for key in keys.unstack(table.params[name].shape)
    }
    if table.saves_tied_head:
        shapes["base_model.model.lm_head.weight"] = shapes[f"base_model.model.{EMBEDDING}"]
    assert shapes == {tensor.name: tensor.shape for tensor in table.plan(decoder).tensors}


def test_a_checkpoint_never_stands_in_for_a_missing_base(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    rewind(out, 5)
    base = (trained.parent / "base").rename(tmp_path / "moved")
    try:
        with pytest.raises(InputError, match="does not exist"):
            train_here(trained.parent / "base", out, **RUN)
        train_here(base, out, **RUN)
    finally:
        base.rename(trained.parent / "base")
    assert weight_bytes(out) == weight_bytes(trained)


def test_frozen_weights_are_rounded_but_the_merged_model_is_not(trained, tmp_path):
    exact, rounded = (open_run(trained.parent / "base", RUN, precision) for precision in ("float32", "bfloat16"))
    for name, array in rounded.frozen.items():
        assert array.dtype == (np.float32 if "norm" in name else ml_dtypes.bfloat16), name
    rounded.check_checkpoint(locate(trained / "checkpoints" / "5"))
    for name, run in (("exact", exact), ("rounded", rounded)):
        write_outputs(run, random_adapter(run), tmp_path / name)
    assert weight_bytes(tmp_path / "rounded") == weight_bytes(tmp_path / "exact")


def test_a_wider_output_keeps_an_update_that_the_base_would_round_away(tmp_path):
    base = tiny_model(tmp_path / "base", dtype=ml_dtypes.bfloat16)
    run, name = open_run(base, {"lora": {"rank": 1, "alpha": 1}}), "model.layers.0.mlp.up_proj.weight"
    write_outputs(run, {key: np.full(x.shape, 2**-7, np.float32) for key, x in run.table.params.items()}, tmp_path)
    expected = load_tensors(base)[name].astype(np.float32) + 2**-14
    np.testing.assert_array_equal(load_tensors(tmp_path / "model")[name], expected)


def test_stages_choose_among_the_adapters_parts(tiny):
    stages = [{"train": "new_head_rows", "steps": 1}, {"train": "input", "steps": 1}, {"layers": -1, "steps": 1}]
    config = TrainConfig(**train_settings(tiny, lora={"target_modules": "v_proj"}, steps=None, stages=stages))
    arch = open_decoder(open_model(tiny)).architecture
    lora = lora_table(config, arch, NEW_IDS)
    rows, whole = {"lm_head.new_rows": None}, {"embed_tokens.weight": None}
    factors = {f"layers.self_attn.v_proj.lora_{factor}": [1] for factor in "AB"}
    found = [trainable_params(stage.train, arch, NEW_IDS, stage.layers, lora) for stage in config.stages]
    assert found == [rows, whole, rows | whole | factors]


def test_a_tied_model_learns_in_bfloat16_and_in_stages(tmp_path):
    base = expanded(tiny_model(tmp_path / "base", dtype=ml_dtypes.bfloat16, tie_word_embeddings=True))
    stages = [{"train": "new_rows", "steps": 4}, {"layers": -1, "steps": 12}]
    changes = {"lora": {}, "steps": None, "stages": stages, "precision": "bfloat16", "checkpoint": {"every_steps": 4}}
    train_here(base, out := tmp_path / "out", optimizer={"learning_rate": 0.02, "new_token_lr_scale": 2}, **changes)
    assert losses(out)[-1] < losses(out)[0] - 0.1
    before, after = load_tensors(base), load_tensors(out / "model")
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {EMBEDDING, *(name for name in before if ".1." in name and "proj" in name)}
    assert np.flatnonzero((before[EMBEDDING] != after[EMBEDDING]).any(axis=1)).tolist() == list(NEW_IDS)
    assert read_json(out / "model" / "config.json")["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"target_modules": ["qkv_proj"]}}, "`qkv_proj`, which graft cannot adapt"),
        ({"lora": {"new_tokens": True}}, "has no new tokens"),
    ],
)
def test_settings_that_the_model_lacks_are_refused_first(tiny, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        preflight(TrainConfig(**train_settings(tiny, **changes)), tmp_path / "out")


def test_the_plan_counts_only_the_adapters_state(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = read_json(tiny_model(tmp_path) / "config.json") | sizes | {"num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8}), encoding="utf-8")
    full, lora = (
        plan(TrainConfig(**train_settings(tmp_path, precision="auto", lora=lora)), "h100-1") for lora in (None, {})
    )
    assert lora["fits"] and not full["fits"]
    assert lora["checkpoint_bytes"] == 12 * 41_943_040  # peft's count for Llama 3 8B
    assert 2 * lora["parameters"] < lora["bytes_per_chip"] < 4 * lora["parameters"]
