"""What `graft expand` takes from its base beside the tokens, and what it notices about it."""

import os
import shutil
from types import SimpleNamespace

import pytest

from graft.core.errors import InputError, JobError
from tests.support.files import amend, plant
from tests.support.training import train_here
from tests.tokenizer.bases import expanded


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


def test_a_changed_donor_is_refused(tiny, tmp_path):
    donor = shutil.copytree(tiny, tmp_path / "donor")
    result = expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor))
    assert expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor)) == result
    plant(donor, ("model.embed_tokens.weight", 3, 7))
    with pytest.raises(InputError, match="donor has changed since"):
        expanded(tiny, tmp_path / "out", add=5, init="omp", donor=str(donor))
