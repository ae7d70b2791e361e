import json
import os

import pytest

from graft.core.config import validate
from graft.core.errors import InputError
from graft.trainer.data import DataSource, check_unchanged, pin_sources


@pytest.fixture
def folder(folder):
    for name in "ab":
        (folder / f"{name}.txt").write_bytes(b"some text")
    return folder


def pin(folder):
    return json.loads(json.dumps(pin_sources([DataSource(path=f"{folder}/*.txt")])))


def test_a_copy_or_a_new_neighbour_does_not_block_a_resume(folder):
    pinned = pin(folder)
    assert [file["path"] for file in pinned[0]["files"]] == [f"{folder}/a.txt", f"{folder}/b.txt"]
    (folder / "a.txt").unlink()
    (folder / "a.txt").write_bytes(b"some text")
    (folder / "c.txt").write_bytes(b"more")
    check_unchanged(pinned)


def test_changed_and_lost_files_are_named_together(folder):
    pinned = pin(folder)
    (folder / "a.txt").write_bytes(b"same size")
    if not folder.protocol:
        os.utime(folder / "a.txt", (1, 1))  # the clock may not have ticked
    (folder / "b.txt").unlink()
    with pytest.raises(InputError, match=r"(?s)a\.txt has changed.*b\.txt is gone"):
        check_unchanged(pinned)


def test_missing_sources_are_named_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)a\.txt does not exist.*No file matches"):
        pin_sources([DataSource(path=f"{tmp_path}/a.txt"), DataSource(path=f"{tmp_path}/*.jsonl")])


@pytest.mark.parametrize("weight", [0, -1, float("inf")])
def test_a_weight_is_positive_and_finite(weight):
    with pytest.raises(InputError, match="`weight` cannot be"):
        validate(DataSource, {"path": "a.txt", "weight": weight}, "train.yaml")
