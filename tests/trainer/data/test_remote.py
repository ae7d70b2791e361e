"""The whole path from text to batches, with the real bucket and Hub clients against stand-ins."""

import dataclasses
import gzip
import json
import pickle
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import HfFileSystem
from pyarrow import parquet
from upath import UPath

from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.trainer.data import DataSource, Mix, Mixture, cache, encoders
from graft.trainer.data.pins import Pin
from tests.support.servers.base import MockServer, Reply, ranged
from tests.support.tiny import SAMPLE
from tests.support.training import train_here, weight_bytes
from tests.trainer.data.support import tokenized

TEXTS = [f"Document {number}: 가나다" for number in range(30)]


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:10])
    (folder / "ko-0.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    parquet.write_table(pa.table({"text": TEXTS[10:29]}), folder / "ko-1.parquet", row_group_size=7)
    (folder / "ko-2 끝.txt").write_bytes(TEXTS[29].encode())
    return folder


@pytest.fixture
def datasets(hub, monkeypatch):
    """The stand-in's repositories, at the addresses of datasets."""

    def answer(request, of_models=hub.answer):
        path = re.sub(r"^/datasets/", "/", re.sub(r"^/api/datasets/", "/api/models/", request.path))
        return of_models(dataclasses.replace(request, path=path if path != request.path else "/"))

    monkeypatch.setattr(hub, "answer", answer)
    HfFileSystem.clear_instance_cache()
    return hub


def first_batch(folder, tokenizer, into, pin=None):
    source = tokenized(pin or Pin.of(DataSource(path=str(locate(folder) / "ko-*"))), tokenizer, into)
    return Mixture({0: pickle.loads(pickle.dumps(source))}, Mix(32, ((0, 1),)), 0).batch(range(24))


def test_a_corpus_and_a_cache_in_a_bucket_give_the_sequences_of_a_disk(bucket, files, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PART_TOKENS", 200)
    for file in files.iterdir():
        (bucket / file.name).write_bytes(file.read_bytes())
    expected = first_batch(files, tokenizer, UPath(tmp_path / "cache"))
    np.testing.assert_array_equal(first_batch(bucket, tokenizer, bucket / "cache"), expected)
    monkeypatch.delattr(encoders, "encode")
    np.testing.assert_array_equal(first_batch(bucket, tokenizer, bucket / "cache"), expected)


def test_a_hub_dataset_stays_at_the_commit_that_was_pinned(datasets, files, tokenizer, tmp_path):
    expected = first_batch(files, tokenizer, UPath(tmp_path / "cache"))
    (files / "README.md").write_bytes(b"A data set.")
    commit = datasets.publish("org/text", files)
    datasets.publish("org/text", files, revision="refs/convert/parquet")
    pinned = Pin.of(DataSource(path="hf://datasets/org/text"))
    assert pinned.files[0].path == f"hf://datasets/org/text@{commit}/ko-0.jsonl.gz"

    (files / "ko-2 끝.txt").write_bytes(b"new")
    datasets.publish("org/text", files)
    pinned = pinned.found_again(pinned.source)
    np.testing.assert_array_equal(
        first_batch("hf://datasets/org/text", tokenizer, UPath(tmp_path / "other"), pinned), expected
    )
    assert list(read_corpus("hf://datasets/org/text/*.txt")) == ["new"]
    assert list(read_corpus("hf://datasets/org/text@refs/convert/parquet/ko-*")) == TEXTS


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("org/other/a.txt", "could not be found on the Hub"),
        ("org/text@v9/a.txt", "could not be found on the Hub"),
        ("text", "could not be found on the Hub"),
        ("org/text/a.txt", "does not exist"),
        ("org/text/*.jsonl", "No file matches"),
    ],
)
def test_what_the_hub_lacks_is_explained(datasets, files, path, cause):
    datasets.publish("org/text", files)
    with pytest.raises(InputError, match=cause):
        Pin.of(DataSource(path=f"hf://datasets/{path}"))


class SignedFile(MockServer):
    data, signature = (SAMPLE / "en.train.jsonl").read_bytes(), "first/secret"

    def answer(self, request):
        if request.query.get("signature") != self.signature:
            return Reply(403)
        return ranged(request, self.data, {"Accept-Ranges": "bytes"})


def test_a_run_reads_a_signed_url_and_goes_on_with_a_renewed_one(tiny, tmp_path):
    with closing(SignedFile()) as server:
        for steps, server.signature in ((2, "first/secret"), (4, "second/secret")):
            train_here(tiny, tmp_path / "web", data=f"{server.url}/en.jsonl?signature={server.signature}", steps=steps)
            train_here(tiny, tmp_path / "disk", steps=steps)
    assert weight_bytes(tmp_path / "web") == weight_bytes(tmp_path / "disk")
    for file in filter(Path.is_file, (tmp_path / "web").rglob("*")):
        assert b"/secret" not in (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()), file
