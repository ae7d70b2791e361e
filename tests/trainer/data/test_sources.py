import json
import os

import pytest

from graft.core.config import validate
from graft.core.errors import InputError
from graft.trainer.data import DataSource, content_of, find_again, has_content, pin_sources


@pytest.fixture
def folder(folder):
    for name in "ab":
        (folder / f"{name}.txt").write_bytes(b"some text")
    return folder


def pin(folder):
    return json.loads(json.dumps(pin_sources([DataSource(path=f"{folder}/*.txt")])))


def check_unchanged(folder, pinned):
    return find_again([DataSource(path=f"{folder}/*.txt")], pinned)


def test_files_are_found_again_by_content_in_another_store(folder, tmp_path):
    pinned, moved = pin(folder), tmp_path / "moved"
    moved.mkdir()
    for name, text in {"a": b"some text", "a2": b"added", "b": b"some text"}.items():
        (moved / f"{name}.txt").write_bytes(text)
    [found] = check_unchanged(moved, pinned)
    assert [file["path"] for file in found["files"]] == [f"{moved}/a.txt", f"{moved}/b.txt"]
    assert has_content(found, content_of(pinned[0])) and not has_content(pin(moved)[0], content_of(pinned[0]))
    (moved / "b.txt").write_bytes(b"same size")
    with pytest.raises(InputError, match=r"moved/b\.txt has changed"):
        check_unchanged(moved, pinned)


def test_a_copy_or_a_new_neighbour_does_not_block_a_resume(folder):
    pinned = pin(folder)
    assert [file["path"] for file in pinned[0]["files"]] == [f"{folder}/a.txt", f"{folder}/b.txt"]
    (folder / "a.txt").unlink()
    (folder / "a.txt").write_bytes(b"some text")
    (folder / "c.txt").write_bytes(b"more")
    check_unchanged(folder, pinned)


def test_changed_and_lost_files_are_named_together(folder):
    pinned = pin(folder)
    (folder / "a.txt").write_bytes(b"same size")
    if not folder.protocol:
        os.utime(folder / "a.txt", (1, 1))  # the clock may not have ticked
    (folder / "b.txt").unlink()
    with pytest.raises(InputError, match=r"(?s)a\.txt has changed.*b\.txt is gone"):
        check_unchanged(folder, pinned)


def test_missing_sources_are_named_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)a\.txt does not exist.*No file matches"):
        pin_sources([DataSource(path=f"{tmp_path}/a.txt"), DataSource(path=f"{tmp_path}/*.jsonl")])


@pytest.mark.parametrize("weight", [0, -1, float("inf")])
def test_a_weight_is_positive_and_finite(weight):
    with pytest.raises(InputError, match="`weight` cannot be"):
        validate(DataSource, {"path": "a.txt", "weight": weight}, "train.yaml")
