"""The reader's choice of files, in the rarer cases. test_every_command.py takes the usual ones through each command."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.lookup import open_model
from graft.models.shards import INDEX, SINGLE
from tests.support.tiny import tiny_model, write_json

ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
DIFFUSERS = "diffusion_pytorch_model.safetensors"


def respelled(old, new):
    return [name.replace(old, new) for name in (ONE, TWO)]


def make(folder, files, indexes=None):
    """Each file holds one tensor, named after it."""
    for name in files:
        save_file({name: np.zeros(1)}, folder / name)
    for name, listed in (indexes or {}).items():
        write_json(folder / name, {"weight_map": {file.removeprefix("./"): file for file in listed}})


HALF = respelled("model-", "model.fp16-")
DIFFUSERS_SET = respelled("model", "diffusion_pytorch_model")


@pytest.mark.parametrize(
    ("others", "read", "indexes", "said"),
    [
        ([], [ONE, TWO], {INDEX: [ONE, TWO]}, ""),
        ([], ["part.safetensors", "rest.safetensors"], {INDEX: ["./part.safetensors", "rest.safetensors"]}, ""),
        ([DIFFUSERS], DIFFUSERS_SET, {f"{DIFFUSERS}.index.json": DIFFUSERS_SET}, "has both"),
        ([], ["consolidated.safetensors"], {}, ""),
        ([], [ONE, TWO], {INDEX: [ONE]}, "stale"),
        (["model-00001-of-00003.safetensors"], [ONE, TWO], {}, ""),
        (["model.fp16.safetensors", *HALF], [ONE, TWO], {}, ""),
        (["pytorch_model.bin"], ["model.fp16.safetensors"], {}, ""),
        ([], HALF, {"model.safetensors.index.fp16.json": HALF}, ""),
        (["pytorch_model.bin", "adapter_model.safetensors"], [SINGLE], {}, ""),
        (["training_args.bin"], ["flux1-dev.safetensors"], {}, ""),
    ],
)
def test_the_right_files_are_read(tmp_path, capsys, others, read, indexes, said):
    make(tmp_path, others + read, indexes)
    assert list(open_model(tmp_path).weights.tensors) == read
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


@pytest.mark.parametrize(
    ("files", "indexes", "cause"),
    [
        ([], {}, "holds no weights"),
        (["model.gguf"], {}, "only GGUF"),
        ([f"{SINGLE}.partial", ".graft"], {}, "no finished model"),
        (["model", ".graft"], {}, "Did you mean .*/model"),
        (["transformer"], {}, "Did you mean .*/transformer"),
        ([ONE, HALF[1]], {}, "only 1 of 2 shards"),
        ([ONE, "model-00002-of-00003.safetensors"], {}, "no single whole set"),
        (["a.safetensors", "b.safetensors"], {}, "several models"),
        (["model.fp16.safetensors", "model.bf16.safetensors"], {}, "several models"),
        ([ONE], {INDEX: []}, "no weight_map"),
        *[([ONE], {INDEX: [name]}, "outside") for name in ("../a", "/etc/a", "..\\a", "C:a", "..")],
    ],
)
def test_a_folder_that_cannot_be_read_is_explained(tmp_path, files, indexes, cause):
    make(tmp_path, files, indexes)
    with pytest.raises(InputError, match=cause):
        _ = open_model(tmp_path).weights


def test_one_shard_of_several_is_read_alone_with_a_warning(tmp_path, capsys):
    make(tmp_path, [ONE, TWO], {INDEX: [ONE, TWO]})
    assert list(open_model(tmp_path / ONE).weights.tensors) == [ONE]
    assert "one shard of several" in capsys.readouterr().err


def test_a_hub_cache_is_read_through_its_links(tmp_path):
    root = tmp_path / "models--org--name"
    blobs, snapshot = tiny_model(root / "blobs"), root / "snapshots" / "abc"
    for folder in (snapshot, root / "refs"):
        folder.mkdir(parents=True)
    (root / "refs" / "main").write_text("abc", encoding="ascii")
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    for reference in (root, snapshot, snapshot / SINGLE):
        assert open_model(reference).config.hidden_size == 32 and len(open_model(reference).weights.tensors) == 21
    reshard(ReshardConfig(model=root), tmp_path / "out")
    assert not (tmp_path / "out" / "tokenizer.json").is_symlink() and (tmp_path / "out" / "tokenizer.json").is_file()
    (snapshot / SINGLE).resolve().unlink()
    with pytest.raises(InputError, match="does not exist"):
        _ = open_model(root).weights


def test_a_revision_on_a_path_has_no_effect_and_says_so(tmp_path, capsys):
    folder = tiny_model(tmp_path / "c++@home")
    assert open_model(folder).pinned == open_model(f"{folder}@main").pinned == str(folder)
    assert capsys.readouterr().err.count("has no effect") == 1


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        ("runs/expandd", "Did you mean runs/expanded"),
        ("./runs/expandd/", r"Did you mean \./runs/expanded"),
        ("runss", "Did you mean runs"),
        ("runs/zzz", "holds expanded"),
        ("other/expanded", "not a path here, and it is not in the Hub cache"),
        ("gpt2", "org/name"),
        ("https://huggingface.co/org/name", "by its id"),
    ],
)
def test_a_mistyped_model_is_explained(tmp_path, monkeypatch, reference, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "expanded").mkdir(parents=True)
    with pytest.raises(InputError, match=said):
        open_model(reference)


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}])
def test_a_config_is_written_for_transformers_4_and_5(scaling):
    rope = {"rope_theta": 1e6, **scaling}
    assert ModelConfig({"rope_parameters": rope, "dtype": "float32"}).with_dtype("BF16").to_json() == {
        "rope_parameters": rope,
        "rope_theta": 1e6,
        "rope_scaling": scaling if "factor" in scaling else None,
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
    }


def test_gemmas_two_ropes_and_a_scaling_added_by_hand_reach_transformers_4():
    linear = {"rope_type": "linear", "factor": 8.0}
    ropes = {"full_attention": linear | {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 100.0}}
    gemma = {"model_type": "gemma3_text", "rope_parameters": ropes}
    older = {"rope_theta": 1e6, "rope_scaling": linear, "rope_local_base_freq": 100.0}
    assert ModelConfig({"text_config": gemma}).to_json() == {"text_config": gemma | older}
    by_hand = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": linear}
    assert ModelConfig(by_hand).to_json() == by_hand | {"rope_theta": 1e6}
