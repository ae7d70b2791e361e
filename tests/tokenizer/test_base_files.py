"""What `graft expand` takes from its base beside the tokens, and what it notices about it."""

import os
import shutil
from types import SimpleNamespace
from unicodedata import normalize

import pytest

from graft.commands.expand import ExpandConfig
from graft.core.errors import InputError, JobError
from tests.support.files import amend, plant
from tests.support.training import train_here
from tests.tokenizer.bases import expanded, refusal, tokenizer_of


def test_the_licence_reaches_the_trained_model(tiny, tmp_path):
    names = {"LICENSE.txt", "LICENSE-MODEL", "Notice", "USE_POLICY.md"}
    for name in (*names, "README.md"):
        (tiny / name).write_bytes(b"terms")
    expanded(tiny, tmp_path / "expanded", add=5)
    train_here(tmp_path / "expanded", tmp_path / "run", steps=1)
    assert {file.name for file in (tmp_path / "run" / "model").iterdir() if file.read_bytes() == b"terms"} == names


def test_a_full_disk_is_found_before_any_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(JobError, match="disk is too full"):
        expanded(tiny, tmp_path / "out", add=5)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change",
    [lambda base: plant(base, ("model.norm.weight", 3, 7)), lambda base: amend(base / "config.json", rope_theta=7)],
)
def test_a_changed_base_is_refused_and_a_copy_is_not(tiny, tmp_path, change):
    result = expanded(tiny, tmp_path / "out")
    os.utime(tiny / "model.safetensors", (1, 1))
    assert expanded(tiny, tmp_path / "out") == result
    change(tiny)
    with pytest.raises(InputError, match="has changed since"):
        expanded(tiny, tmp_path / "out")


def test_a_corpus_that_was_edited_to_the_same_size_is_refused(tiny, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("하나 하나", encoding="utf-8")
    expanded(tiny, tmp_path / "out", corpus, add=1)
    corpus.write_text("나하 나하", encoding="utf-8")
    with pytest.raises(InputError, match="has changed since"):
        expanded(tiny, tmp_path / "out", corpus, add=1)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 1000)])
def test_an_output_that_is_gone_or_cut_is_written_again(tiny, tmp_path, name, harm):
    result = expanded(tiny, out := tmp_path / "out", [], None, special="<|tool|>")
    whole = (out / name).read_bytes()
    harm(out / name)
    assert expanded(tiny, out, [], None, special="<|tool|>") == result
    assert (out / name).read_bytes() == whole


def test_a_finished_expansion_does_not_need_its_base(tiny, tmp_path):
    result = expanded(tiny, tmp_path / "out", [], None, special="<|tool|>")
    shutil.rmtree(tiny)
    assert expanded(tiny, tmp_path / "out", [], None, special="<|tool|>") == result


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_one_nan_embedding_is_refused(tiny, tmp_path, name):
    plant(tiny, (name, 3, float("nan")))
    assert f"{name} in {tiny} has a non-finite value" in refusal(tiny, tmp_path / "out", [], None, special="<|tool|>")


def test_the_output_names_no_local_folder(tiny, tmp_path):
    amend(tiny / "config.json", _name_or_path=str(tiny), vision_config={"_name_or_path": str(tiny)})
    amend(tiny / "tokenizer_config.json", name_or_path=str(tiny), tokenizer_file=str(tiny / "tokenizer.json"))
    expanded(tiny, tmp_path / "out", [], None, special="<|tool|>")
    assert [
        file for file in (tmp_path / "out").glob("*.*") if file.is_file() and bytes(tiny) in file.read_bytes()
    ] == []


@pytest.mark.parametrize("sample", [1, 0.5])
def test_decomposed_text_gives_the_tokens_of_composed_text(tiny, tmp_path, sample):
    vocabularies = []
    for form in ("NFC", "NFD"):
        (corpus := tmp_path / f"{form}.txt").write_text(normalize(form, "하나 하나\n" * 2000), encoding="utf-8")
        (words := tmp_path / f"words-{form}.txt").write_text(normalize(form, "päivää"), encoding="utf-8")
        expanded(tiny, tmp_path / form, corpus, 2, words=words, sample=sample)
        vocabularies.append(tokenizer_of(tmp_path / form).backend.get_vocab())
    assert vocabularies[0] == vocabularies[1]


@pytest.mark.parametrize(
    "setting", [{"add": 10**9}, {"init_tokens": 10**12}, {"corpus": [{"path": "a", "weight": 1e308}]}]
)
def test_absurd_settings_are_refused_before_anything_is_read(setting):
    with pytest.raises((InputError, ValueError), match=next(iter(setting))):
        ExpandConfig(**{"model": "unread", "corpus": "unread.txt", "add": 5} | setting)


def test_a_changed_donor_is_refused(tiny, tmp_path):
    donor = shutil.copytree(tiny, tmp_path / "donor")
    result = expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor))
    assert expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor)) == result
    plant(donor, ("model.embed_tokens.weight", 3, 7))
    with pytest.raises(InputError, match="donor has changed since"):
        expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor))
