import json
import os

import pytest
from upath import UPath

from graft.core.config import validate
from graft.core.errors import InputError
from graft.trainer.data import DataSource, blocks
from graft.trainer.data.run_sources import RunSources
from graft.trainer.data.sources import short_names
from graft.trainer.data.whole import WholePin


@pytest.fixture
def folder(folder):
    for name in "ab":
        (folder / f"{name}.txt").write_bytes(b"some text")
    return folder


def source(folder, **keys):
    return DataSource(path=f"{folder}/*.txt", **keys)


@pytest.fixture(params=["by blocks", "whole"])
def resumed(request, folder, tmp_path):
    """Returns the sources of a run that has begun on the folder, as a later attempt finds them."""
    lists = UPath(tmp_path / "lists")
    first = RunSources({}, lists)
    assert first.numbers([source(folder)], str) == [0]
    if request.param == "whole":
        first.read_whole(0, WholePin.of(source(folder)))
    stored = json.loads(json.dumps(first.save()))
    return lambda: RunSources(stored, lists)


def test_a_source_keeps_its_number_in_another_store_and_in_a_checkpoint(folder, resumed, tmp_path):
    moved = tmp_path / "moved"
    moved.mkdir()
    for name in "cd":
        (moved / f"{name}.txt").write_bytes(b"some text")
    in_checkpoint = resumed().to_json()
    assert str(folder) not in json.dumps(in_checkpoint)
    for sources in (resumed(), RunSources(in_checkpoint)):
        assert sources.numbers([source(moved, format="lines"), source(moved), source(moved)], str) == [1, 0, 2]
    assert resumed().has_moved(source(folder).path, source(moved))
    (moved / "d.txt").write_bytes(b"same size")
    assert not resumed().has_moved(source(folder).path, source(moved))
    assert RunSources(in_checkpoint).numbers([source(moved)], str) == [1]


def test_a_copy_or_a_new_neighbour_does_not_block_a_resume(folder, resumed):
    (folder / "a.txt").unlink()
    (folder / "a.txt").write_bytes(b"some text")
    (folder / "c.txt").write_bytes(b"more")
    sources = resumed()
    assert sources.numbers([source(folder)], str) == [0] and len(sources.pins[0].files) == 2


def test_changed_and_lost_files_are_named_together(folder, resumed):
    (folder / "b.txt").unlink()
    resumed().check_unchanged([source(folder)])
    (folder / "a.txt").write_bytes(b"same size")
    if not folder.protocol:
        os.utime(folder / "a.txt", (1, 1))  # the clock may not have ticked
    with pytest.raises(InputError, match=r"(?s)a\.txt has changed.*b\.txt is gone"):
        resumed().numbers([source(folder)], str)
    with pytest.raises(InputError, match=r"a\.txt has changed"):
        resumed().check_unchanged([source(folder)])


def test_a_resume_reads_only_touched_files_and_those_only_once(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_bytes(b"some text")
    opened, open_stream, stored = [], blocks.open_stream, {}
    monkeypatch.setattr(blocks, "open_stream", lambda path, size: opened.append(path.name) or open_stream(path, size))
    for attempt in range(4):
        if attempt == 2:
            os.utime(tmp_path / "b.txt", (1, 1))
        sources = RunSources(stored, UPath(tmp_path / "lists"))
        sources.numbers([source(tmp_path)], str)
        stored = sources.save()
    assert opened == ["a.txt", "b.txt", "b.txt"]


def test_missing_sources_are_named_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)a\.txt does not exist.*No file matches"):
        RunSources({}).numbers([DataSource(path=f"{tmp_path}/a.txt"), DataSource(path=f"{tmp_path}/*.jsonl")], str)


@pytest.mark.parametrize("weight", [0, -1, float("inf")])
def test_a_weight_is_positive_and_finite(weight):
    with pytest.raises(InputError, match="`weight` cannot be"):
        validate(DataSource, {"path": "a.txt", "weight": weight}, "train.yaml")


def test_sources_get_short_and_distinct_names():
    paths = ["/a/ko.train.jsonl.gz", "gs://b/en/*.parquet", "corpus/", "https://x/en.txt?key=secret", "*.txt"]
    assert short_names(paths, taken=["corpus"]) == ["ko.train", "en", "corpus-2", "en-2", "data"]
