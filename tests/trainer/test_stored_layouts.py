"""Fused, split, transposed and quantized files train as one table, and are written back as they came."""

from itertools import cycle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from graft.commands.export import ExportConfig, export
from graft.commands.reshard import ReshardConfig, reshard
from graft.models.config import ModelConfig
from graft.models.decoder import open_decoder
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.params import EMBEDDING, PER_LAYER_EMBEDDING, Role, param_table
from graft.trainer.stages import trainable_params
from graft.weights.reader import Checkpoint
from tests.support.families import EVERY_CASE, VISION_TENSOR, tiny_family, tiny_family_wrapper
from tests.support.files import amend
from tests.support.tiny import load_tensors, read_json
from tests.support.training import losses, train_here
from tests.tokenizer.bases import expanded
from tests.trainer.cases import case_config

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]  # by code, in the OCP microscaling format


def in_mxfp4(folder):
    """Replaces a gpt-oss's experts by random codes, and returns its tensors with the values that those stand for."""
    tensors, random = load_tensors(folder), np.random.default_rng(0)
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        scales = random.integers(121, 124, codes.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        values = np.array(E2M1)[codes] * 2.0 ** (scales[..., None] - 127.0)
        tensors[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).astype(bfloat16)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    amend(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return tensors


def with_tensors(folder, names):
    tensors = load_tensors(folder) | {name: np.arange(8, dtype=np.float32) for name in names}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def check_run(tensors, base, out, optimizer, untrained=()):
    """Trains, and checks the written model, a checkpoint read as a model, and a restart from its export."""
    keys = {"steps": 2, "checkpoint": {"every_steps": 1}}
    keys["optimizer"] = {"name": optimizer, "learning_rate": 0.03, "warmup_steps": 2}  # so that no two steps cancel
    train_here(base, out / "run", **keys)
    written, checkpoint = load_tensors(out / "run" / "model"), open_model(out / "run" / "checkpoints" / "2").weights
    assert written.keys() == checkpoint.tensors.keys() == tensors.keys()
    for name, values in written.items():
        assert (values.shape, values.dtype) == (tensors[name].shape, tensors[name].dtype)
        assert np.array_equal(values, checkpoint.read(name).astype(values.dtype)), name
        middle = checkpoint.read_flat(name, values.size // 3, values.size // 2)
        assert np.array_equal(middle.astype(values.dtype), values.reshape(-1)[values.size // 3 : values.size // 2])
        is_untrained = name in untrained or name.endswith(("layer_scalar", "act_fn.beta", "act_fn.eps"))
        assert np.array_equal(values, tensors[name]) == is_untrained, name

    export(ExportConfig(model=out / "run" / "checkpoints" / "1", format="hf", optimizer=True), out / "export")
    train_here(out / "export", out / "again", **keys)
    assert losses(out / "again") == losses(out / "run")[1:]
    again = load_tensors(out / "again" / "model")
    assert all(np.array_equal(again[name].astype(values.dtype), values) for name, values in written.items())


SAMPLE = {"phi3": "adamw", "apertus": "adafactor", "mixtral": "adafactor"}
OPTIMIZERS = dict(zip(EVERY_CASE, cycle(["adamw", "adafactor", "muon"]))) | SAMPLE


@pytest.mark.parametrize(("name", "optimizer"), OPTIMIZERS.items())
def test_a_trained_model_and_its_checkpoints_have_the_layout_of_the_source(tmp_path, name, optimizer):
    base = tiny_family(tmp_path / "base", name)
    check_run(load_tensors(base), base, tmp_path, optimizer)


def test_mxfp4_is_trained_and_written_as_plain_weights(tmp_path):
    tensors = in_mxfp4(base := tiny_family(tmp_path / "base", "gpt_oss", dtype=bfloat16))
    check_run(tensors, base, tmp_path, "muon")
    for folder in ("model", "checkpoints/2"):
        assert "quantization_config" not in read_json(tmp_path / "run" / folder / "config.json")


def test_a_reshard_keeps_mxfp4_and_its_config(tmp_path):
    in_mxfp4(base := tiny_family(tmp_path / "base", "gpt_oss", dtype=bfloat16))
    reshard(ReshardConfig(model=base, shards=2), tmp_path / "out")
    assert open_model(tmp_path / "out").stored.tensors == open_model(base).stored.tensors
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"] == {"quant_method": "mxfp4"}


def test_an_expansion_runs_mxfp4_and_keeps_it(tmp_path):
    in_mxfp4(base := tiny_family(tmp_path / "base", "gpt_oss", dtype=bfloat16))
    result = expanded(base, out := tmp_path / "out", add=8, init=None, init_tokens=512)
    assert result["init"] == "calibrated"
    before, after = open_model(base).stored, open_model(out).stored
    assert after.tensors.keys() == before.tensors.keys()
    assert all(np.array_equal(after.read(name), before.read(name)) for name in before.tensors if "experts" in name)
    assert read_json(out / "config.json")["quantization_config"] == {"quant_method": "mxfp4"}
    assert open_decoder(open_model(out)).architecture.vocab_size > 384


def test_any_range_of_mxfp4_has_its_values_and_a_host_reads_only_its_rows(tmp_path, monkeypatch):
    tensors = in_mxfp4(base := tiny_family(tmp_path / "base", "gpt_oss", dtype=bfloat16))
    decoder, experts = open_decoder(open_model(base)), "model.layers.1.mlp.experts."
    for name in (experts + "gate_up_proj", experts + "down_proj"):
        for start, stop in [(0, tensors[name].size), (1100, 5001)]:
            found = decoder.model.weights.read_flat(name, start, stop)
            assert found.tobytes() == tensors[name].reshape(-1)[start:stop].tobytes()

    read, sizes = Checkpoint.read_flat, []
    monkeypatch.setattr(Checkpoint, "read_flat", lambda *a, **k: sizes.append((got := read(*a, **k)).size) or got)
    rows = decoder.weights.read_flat(experts + "up_proj.weight", (64 + 8) * 32, (64 + 16) * 32)
    assert np.array_equal(rows.reshape(8, 32), tensors[experts + "gate_up_proj"][1, :, 1::2].T[8:16])
    assert sum(sizes) == 15 * (16 + 1)  # the blocks and scales of its 8 rows, and of the gate's rows between them


def test_draft_layers_and_the_vision_tower_are_only_carried(tmp_path):
    carried = [VISION_TENSOR, "mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"]
    tensors = with_tensors(base := tiny_family_wrapper(tmp_path / "base", "qwen3_5_moe"), carried)
    assert sorted(open_decoder(open_model(base)).carried_tensors) == carried
    check_run(tensors, base, tmp_path, "adamw", carried)


def test_only_the_key_weights_of_layers_that_reuse_keys_are_carried(tmp_path):
    unused = [f"model.layers.5.self_attn.{name}.weight" for name in ("k_norm", "k_proj", "v_proj")]
    with_tensors(base := tiny_family(tmp_path / "base", "gemma4"), unused)
    assert sorted(open_decoder(open_model(base)).carried_tensors) == unused


def test_stages_train_per_layer_embeddings_with_the_others_and_never_a_buffer():
    arch = read_architecture(ModelConfig(case_config("gemma4")))
    tables, new = [EMBEDDING, PER_LAYER_EMBEDDING], range(380, 384)
    assert trainable_params(["new_rows"], arch, new) == dict.fromkeys(tables, new)
    assert trainable_params(["embeddings"], arch, new) == dict.fromkeys(tables)
    buffers = {name for name, param in param_table(arch).items() if param.role is Role.BUFFER}
    assert buffers and param_table(arch).keys() - trainable_params(["everything"], arch, new).keys() == buffers
