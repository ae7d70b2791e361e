import itertools
import json
import os
import shutil
import subprocess

import pytest
import xxhash

from graft.core import fingerprint
from graft.core.errors import InputError
from graft.core.fingerprint import Change, combine, compare, fingerprint_file, fingerprint_files, require_unchanged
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


@pytest.mark.parametrize(("size", "sample"), [(200_000, True), (LARGE, False)])
def test_a_file_that_is_read_whole_is_known_by_its_content_alone(tmp_path, size, sample):
    path = make(tmp_path, size)
    before = stored(fingerprint_files([path], sample=sample))
    os.utime(path.path)
    assert compare(before, fingerprint_files([path], sample=sample)) is Change.SAME
    edit(path, BETWEEN_SAMPLES)
    assert compare(before, fingerprint_files([path], sample=sample)) is Change.CHANGED


@pytest.mark.parametrize("moved", [False, True])
def test_a_sampled_file_that_was_written_again_is_refused_until_its_date_is_restored(tmp_path, moved):
    path = make(tmp_path, LARGE)
    os.utime(path.path, ns=(1, 1_700_000_000_012_345_678))
    before = stored(fingerprint_files([path]))
    if moved:
        path = locate(shutil.move(path.path, tmp_path / "it's moved"))
    os.utime(path.path)
    with pytest.raises(InputError, match="model may have changed") as refusal:
        require_unchanged({"model": compare(before, fingerprint_files([path]))}, tmp_path)
    subprocess.run(refusal.value.mend.splitlines()[-1], shell=True, check=True)
    assert compare(before, fingerprint_files([path])) is Change.SAME


def test_a_copy_with_a_new_date_is_the_same_unless_the_original_shows_an_edit(tmp_path):
    path = make(tmp_path, LARGE)
    before = stored(fingerprint_files([path]))
    copy, edited = (locate(shutil.copy(path.path, tmp_path / name)) for name in ("copy", "edited"))
    edit(edited, BETWEEN_SAMPLES)
    assert compare(before, fingerprint_files([copy])) is Change.SAME
    assert compare(before, fingerprint_files([edited])) is Change.CHANGED
    path.unlink()
    assert compare(before, fingerprint_files([copy])) is Change.SAME


def test_another_host_may_have_its_own_copy_at_the_same_path(tmp_path, monkeypatch):
    path = make(tmp_path, LARGE)
    before = fingerprint_files([path])
    os.utime(path.path)
    monkeypatch.setattr(fingerprint.socket, "gethostname", lambda: "another")
    assert compare(stored(before), fingerprint_files([path])).touch_commands  # the same file, on a shared disk
    os.replace(shutil.copy(path.path, tmp_path / "own"), path.path)
    assert compare(stored(before), fingerprint_files([path])) is Change.SAME
    assert fingerprint_files([path]).content == before.content


@pytest.mark.parametrize("offset", [BETWEEN_SAMPLES, BETWEEN_SAMPLES + 99, LARGE - 2**16])
def test_samples_cover_each_tensor_and_the_last_embeddings_before_any_padding(tmp_path, offset):
    path, edges = make(tmp_path, LARGE), [0, BETWEEN_SAMPLES, BETWEEN_SAMPLES + 100, LARGE]
    tensors = [range(*pair) for pair in itertools.pairwise(edges)]
    before = fingerprint_file(path, sample=True, tensors=tensors)
    edit(path, offset)
    assert fingerprint_file(path, sample=True, tensors=tensors).compare(before) is Change.CHANGED


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_copy_between_a_disk_and_a_bucket_is_the_same(tmp_path, bucket, size):
    path = make(tmp_path, size)
    write_whole(bucket / "same", bytes(size))
    write_whole(bucket / "other", b"x" + bytes(size - 1))
    local, same, other = (fingerprint_files([each]) for each in (path, bucket / "same", bucket / "other"))
    assert compare(stored(local), same) is compare(stored(same), local) is Change.SAME
    assert compare(stored(local), other) is compare(stored(other), local) is Change.CHANGED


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


def test_only_the_inputs_that_changed_are_named(tmp_path):
    with pytest.raises(InputError, match=r"^b has changed since"):
        require_unchanged({"a": Change.SAME, "b": Change.CHANGED}, tmp_path)
