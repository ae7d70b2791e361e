import json
import os
import shutil

import pytest
import xxhash

from graft.core import fingerprint
from graft.core.errors import InputError
from graft.core.fingerprint import Change, can_keep_work, combine, compare, fingerprint_file, fingerprint_files
from graft.core.storage import locate, write_whole

LARGE = fingerprint.SMALL_FILE_BYTES + 1
BETWEEN_SAMPLES = 100_000


def make(folder, size):
    (folder / "file").write_bytes(bytes(size))
    os.utime(folder / "file", (1, 1))
    return locate(folder / "file")


def edit(path, offset):
    with open(path.path, "r+b") as file:
        file.seek(offset)
        file.write(b"x")


def stored(now):
    return json.loads(json.dumps(now.to_json()))


@pytest.mark.parametrize(
    ("size", "sample", "touched", "edited"),
    [
        (200_000, True, Change.SAME, Change.CHANGED),
        (LARGE, False, Change.SAME, Change.CHANGED),
        (LARGE, True, Change.UNSURE, Change.UNSURE),
    ],
)
def test_an_edit_of_one_byte_never_counts_as_the_same(tmp_path, size, sample, touched, edited):
    path = make(tmp_path, size)
    before = stored(fingerprint_files([path], sample=sample))
    copy = locate(shutil.copy2(path.path, tmp_path / "copy"))
    assert compare(before, fingerprint_files([copy], sample=sample)) is Change.SAME
    os.utime(path.path)
    assert compare(before, fingerprint_files([path], sample=sample)) is touched
    edit(path, BETWEEN_SAMPLES)
    assert compare(before, fingerprint_files([path], sample=sample)) is edited


@pytest.mark.parametrize("offset", [0, LARGE - 1, LARGE])
def test_other_samples_or_another_size_are_a_change_even_with_the_old_date(tmp_path, offset):
    path = make(tmp_path, LARGE)
    before = stored(fingerprint_files([path]))
    edit(path, offset)
    os.utime(path.path, (1, 1))
    assert compare(before, fingerprint_files([path])) is Change.CHANGED


def test_an_unchanged_stamp_spares_the_reading(tmp_path, monkeypatch):
    path = make(tmp_path, 10)
    before = fingerprint_file(path)
    assert before.checksum == xxhash.xxh3_128_hexdigest(bytes(10))  # token caches are named by it
    monkeypatch.delattr(fingerprint, "_hash_whole")
    assert fingerprint_file(path, before) == before


def test_a_file_in_a_bucket_is_known_by_its_content(bucket):
    write_whole(bucket / "a", b"one")
    before = stored(fingerprint_files([bucket / "a"]))
    write_whole(bucket / "a", b"one")
    assert compare(before, fingerprint_files([bucket / "a"])) is Change.SAME
    write_whole(bucket / "a", b"two")
    assert compare(before, fingerprint_files([bucket / "a"])) is Change.CHANGED


def test_every_part_of_a_combined_fingerprint_counts(tmp_path):
    files = fingerprint_files([make(tmp_path, 10)])
    before = stored(combine(files, "plan"))
    assert compare(before, combine(files, "plan")) is Change.SAME
    for other in (combine(files, "another plan"), combine(files), combine(files, "plan", files)):
        assert compare(before, other) is Change.CHANGED


def test_a_version_1_digest_is_checked_by_its_own_formula():
    assert compare("abc", combine(), version_1=lambda: "abc") is Change.SAME
    assert compare("abc", combine(), version_1=lambda: "abd") is Change.CHANGED
    assert compare(None, combine()) is Change.CHANGED


def test_unfinished_work_is_kept_only_if_its_inputs_are_surely_the_same(tmp_path, capsys):
    assert can_keep_work({"a": Change.SAME}, tmp_path, finished=False)
    assert not can_keep_work({"a": Change.SAME, "b": Change.UNSURE}, tmp_path, finished=False)
    assert can_keep_work({"b": Change.UNSURE}, tmp_path, finished=True)
    assert "warning: The files of b have new dates" in capsys.readouterr().err
    with pytest.raises(InputError, match="b has changed since"):
        can_keep_work({"a": Change.UNSURE, "b": Change.CHANGED}, tmp_path, finished=True)
