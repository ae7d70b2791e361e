"""The reader's choice of files, in the rarer cases. test_every_command.py takes the usual ones through each command."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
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
        ([], [SINGLE], {INDEX: [ONE, TWO]}, "has both"),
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


def test_one_shard_stands_for_its_whole_set(tmp_path):
    make(tmp_path, [ONE, TWO, "model-00001-of-00003.safetensors"])
    assert list(open_model(tmp_path / TWO).weights.tensors) == [ONE, TWO]
    with pytest.raises(InputError, match="only 1 of 3 shards"):
        _ = open_model(tmp_path / "model-00001-of-00003.safetensors").weights


def test_a_file_that_an_index_lists_is_not_read_alone(tmp_path):
    files = [ONE, TWO, "mtp.safetensors"]
    make(tmp_path, files, {INDEX: files})
    assert list(open_model(tmp_path / ONE).weights.tensors) == files
    with pytest.raises(InputError, match="only one part"):
        _ = open_model(tmp_path / "mtp.safetensors").weights


@pytest.mark.parametrize(
    ("single", "shards", "first"), [(SINGLE, [ONE, TWO], SINGLE), (DIFFUSERS, DIFFUSERS_SET, DIFFUSERS_SET[0])]
)
def test_a_file_and_shards_beside_it_must_be_one_model(tmp_path, single, shards, first):
    make(tmp_path, shards, {f"{single}.index.json": shards})
    save_file(dict.fromkeys(shards, np.zeros(1)), tmp_path / single)
    assert open_model(tmp_path).weights.files[0].name == first
    save_file(dict.fromkeys(shards, np.ones(1)), tmp_path / single)
    with pytest.raises(InputError, match="two different models"):
        _ = open_model(tmp_path).weights
    assert [open_model(tmp_path / name).weights.read(shards[0]) for name in (single, f"{single}.index.json")] == [1, 0]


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


def test_a_revision_on_a_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tiny_model(tmp_path / "c++@home")
    assert open_model(folder).pinned == str(folder)
    (tmp_path / "org" / "name").mkdir(parents=True)
    for reference in (f"{folder}@main", "org/name@a", f"org/name@a+{folder}"):
        with pytest.raises(InputError, match="only Hub models have revisions"):
            open_model(reference)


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
