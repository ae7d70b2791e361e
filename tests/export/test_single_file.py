"""Flux and Wan in their original layouts."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from graft.commands.inspect import InspectConfig, inspect
from graft.core.errors import InputError
from graft.core.storage import list_names
from graft.export.diffusion import FLUX, WAN
from tests.export.support import exported, refusal
from tests.support.command import graft
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, write_json

QUERY = "transformer_blocks.0.attn.to_q.weight"


def denoiser(family, seed=0):
    """Two blocks of each kind, under diffusers' names."""
    modules = {name.replace(".N.", f".{i}.") for names in family.table.values() for name in names.split() for i in "01"}
    whole = (".weight", "scale_shift_table", "pos_embed")
    random = np.random.default_rng(seed)
    names = (name if name.endswith(whole) else f"{name}.weight" for name in sorted(modules))
    return {name: random.normal(size=(4, 2)).astype("f4") for name in names}


def saved(folder, tensors):
    folder.mkdir(parents=True)
    for index in range(2):
        shard = dict(list(tensors.items())[index::2])
        save_file(shard, folder / f"diffusion_pytorch_model-0000{index + 1}-of-00002.safetensors")
    return folder


def pipeline(folder, **parts):
    for name, tensors in parts.items():
        write_json(saved(folder / name, tensors) / "config.json", {})
    write_json(folder / "model_index.json", {name: ["diffusers", "Model"] for name in parts})
    return folder


def contents(file):
    return {
        name: (entry["dtype"], entry["shape"], bytes(entry["data"])) for name, entry in deserialize(file.read_bytes())
    }


def test_diffusers_knows_each_file_and_gets_every_tensor_back(tmp_path):
    outcomes = run_oracle(Path(__file__).parent / "oracles" / "round_trip.py", tmp_path, sys.executable)
    assert all(count > 50 for _, _, count in outcomes.values())
    assert {file.removesuffix(".safetensors"): outcome[:2] for file, outcome in outcomes.items()} == {
        "dev": ["flux", []],
        "schnell": ["flux", []],
        "i2v": ["wan", []],
        "flf2v": ["wan", ["condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"]],  # it lacks this row
        "vace": ["wan", []],
        "wan22_high_noise": ["wan", []],
        "wan22_low_noise": ["wan", []],
    }
    assert "blocks.0.norm3.weight" in contents(
        tmp_path / "i2v.safetensors"
    )  # the converter also takes diffusers' names


def test_the_command_says_where_the_file_goes_and_what_else_it_needs(tmp_path):
    source = pipeline(tmp_path / "flux", transformer=denoiser(FLUX), vae={"w": np.ones(2), "b": np.ones(2)})
    said = graft("export", source, tmp_path / "mine", "--format", "single-file", "--dtype", "bf16").stdout
    assert all(words in said for words in ("mine.safetensors", "models/Stable-diffusion", "ae.safetensors", "t5xxl"))
    tensors = load_tensors(tmp_path / "mine")
    query = tensors["double_blocks.0.img_attn.qkv.weight"][:4]
    assert query.tobytes() == denoiser(FLUX)[QUERY].astype(ml_dtypes.bfloat16).tobytes()


def test_a_pipeline_goes_from_the_hub_to_a_bucket(tmp_path, hub, gcs):
    source = pipeline(tmp_path / "wan", transformer=denoiser(WAN), transformer_2=denoiser(WAN, seed=1))
    hub.publish("org/wan", source)
    result = exported("org/wan", gcs / "w.safetensors", "single-file")
    assert result["files"] == ["w_high_noise.safetensors", "w_low_noise.safetensors"]
    assert list_names(gcs) == set(result["files"]) and "both files" in result["advice"][-1]
    for seed, file in enumerate(result["files"]):
        assert contents(gcs / file)["head.modulation"][2] == denoiser(WAN, seed)["scale_shift_table"].tobytes()


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("family", [FLUX, WAN])
def test_shards_in_the_original_layout_are_only_joined(family, prefix, tmp_path):
    tensors = {prefix + name: np.float16([i, 1]) for i, name in enumerate([*family.original_marks, "anything.else"])}
    exported(saved(tmp_path / "shards", tensors), out := tmp_path / "one.safetensors", "single-file")
    assert contents(out) == {name: ("F16", [2], values.tobytes()) for name, values in tensors.items()}


def test_wan_2_2_in_its_own_folders_gives_two_files(tmp_path):
    for name in ("high", "low"):
        saved(tmp_path / "wan" / f"{name}_noise_model", dict.fromkeys(WAN.original_marks, np.float32([len(name)])))
    (tmp_path / "w_low_noise.safetensors").write_bytes(b"mine")
    assert "overwrites nothing" in refusal(tmp_path / "wan", tmp_path / "w.safetensors", "single-file")
    exported(tmp_path / "wan", tmp_path / "out", "single-file")
    assert contents(tmp_path / "out" / "out_low_noise.safetensors")["head.modulation"][2] == np.float32(3).tobytes()


def test_the_norm_that_wan_never_reads_is_dropped(tmp_path):
    stale = {"blocks.0.attn2.norm_added_q.weight": np.ones(4, "f4")}
    exported(saved(tmp_path / "wan", denoiser(WAN) | stale), out := tmp_path / "w.safetensors", "single-file")
    assert len(contents(out)) == len(denoiser(WAN))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({QUERY: None}, f"lacks {QUERY}"),
        ({"proj_out.weight": None, "proj_out.bias": np.ones(4, "f4")}, "lacks proj_out"),
        ({QUERY.replace(".0.", ".3."): np.ones((4, 2), "f4")}, "lacks transformer_blocks.2."),
        ({"controlnet_blocks.0.weight": np.ones(2, "f4")}, "controlnet_blocks.0.weight, which Flux's"),
        ({QUERY: np.ones((4, 2), "f2")}, "--dtype"),
        ({QUERY: np.ones((4, 3), "f4")}, "F32 [4, 3]"),
        ({"norm_out.linear.weight": np.ones((3, 2), "f4")}, "cannot be made from norm_out.linear.weight"),
    ],
)
def test_a_denoiser_that_is_not_whole_is_refused(changes, words, tmp_path):
    tensors = {name: values for name, values in (denoiser(FLUX) | changes).items() if values is not None}
    assert words in refusal(saved(tmp_path / "flux", tensors), tmp_path / "f.safetensors", "single-file")


def test_an_adapter_on_a_whole_pipeline_is_refused_and_not_left_out(tmp_path):
    source = pipeline(tmp_path / "flux", transformer=denoiser(FLUX))
    (tmp_path / "lora").mkdir()
    write_json(tmp_path / "lora" / "adapter_config.json", {})
    assert "flux/transformer+" in refusal(f"{source}+{tmp_path / 'lora'}", tmp_path / "f.safetensors", "single-file")


def test_a_name_that_promises_a_pickle_does_not_become_a_folder(tmp_path):
    assert ".safetensors file" in refusal(saved(tmp_path / "flux", denoiser(FLUX)), tmp_path / "f.ckpt", "single-file")


def test_other_models_are_refused(tiny, tmp_path):
    other = pipeline(tmp_path / "sdxl", unet={"w": np.ones(2), "b": np.ones(2)})
    for model in (tiny, other):
        assert "Flux or Wan" in refusal(model, tmp_path / "f.safetensors", "single-file")


def test_inspect_leads_from_shards_to_the_export(tmp_path, capsys):
    source = saved(tmp_path / "flux", denoiser(FLUX))
    with pytest.raises(InputError, match="Name their folder"):
        inspect(InspectConfig(models=[str(shard) for shard in source.iterdir()]))
    exported(source, out := tmp_path / "f.safetensors", "single-file")
    for model, needs_export in [(source, True), (out, False)]:
        assert inspect(InspectConfig(models=str(model)))["findings"] == []
        assert ("--format single-file" in capsys.readouterr().err) == needs_export
