import errno
import os
import pickle
import subprocess
import sys

import pytest

from graft.core import storage
from graft.core.corpus import open_stream
from graft.core.errors import InputError, JobError, TransientError
from graft.core.storage import (
    is_file,
    is_folder,
    list_names,
    locate,
    matches,
    move_tree,
    read_into,
    read_json,
    remove_tree,
    require_file,
    write_json,
    write_whole,
)
from tests.support.servers.base import Reply


def test_paths_start_at_the_working_directory_or_at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(locate("a/../모델 1")) == str(tmp_path / "모델 1")
    assert str(locate("~/m")) == os.path.expanduser("~/m")


@pytest.mark.parametrize("location", ["", " ", "a\0b", "gs://", "s3:///key", "gz://bucket/model"])
def test_what_is_no_place_is_refused(location):
    with pytest.raises(InputError):
        locate(location)


@pytest.mark.parametrize(("url", "package"), [("gs://b/m", "gcsfs"), ("s3://b/m", "s3fs")])
def test_a_missing_client_is_named(url, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install .*{package}`"):
        locate(url)


def test_files_and_folders_behave_alike_everywhere(place):
    folder = place / "run [1] 한글"
    assert list_names(folder) == set() and not is_folder(folder)
    write_whole(folder / "a" / "data", b"0123456789")
    write_whole(folder / "empty", b"")
    write_whole(place / "run [1] 한글 too" / "data", b"kept")
    assert list_names(folder) == {"a", "empty"}
    assert is_folder(folder / "a") and is_file(folder / "empty") and not is_file(folder / "a")

    buffer = memoryview(bytearray(4))
    read_into(folder / "a" / "data", 3, buffer)
    assert buffer == b"3456"
    with pytest.raises(InputError, match="ends early, at byte 10"):
        read_into(folder / "a" / "data", 8, buffer)
    with pytest.raises(InputError, match="is a folder"):
        require_file(folder)

    remove_tree(folder)
    remove_tree(folder)
    assert list_names(place) == {"run [1] 한글 too"}


def test_a_tree_leaves_out_a_subfolder_that_may_not_be_read(tmp_path, monkeypatch):
    def listdir(path, listdir=os.listdir):
        if path.endswith("private"):
            raise PermissionError
        return listdir(path)

    for name in ("a", "open/b", "private/c"):
        write_whole(locate(tmp_path / name), b"12")
    monkeypatch.setattr(os, "listdir", listdir)
    assert storage.list_tree(locate(tmp_path)) == {"a": 2, "open/b": 2}


def test_what_another_process_writes_is_seen_at_once(gcs):
    write_whole(gcs / "out" / "first", b"")
    copy = pickle.loads(pickle.dumps(gcs / "out"))
    assert [file.name for file in copy.iterdir()] == ["first"]
    script = "import sys; from graft.core.storage import *; write_whole(locate(sys.argv[1]), b'')"
    subprocess.run([sys.executable, "-c", script, str(gcs / "out" / "second")], check=True)
    assert (copy / "second").is_file()


@pytest.mark.parametrize(("status", "kind"), [(401, InputError), (403, InputError), (400, JobError)])
def test_a_failed_request_is_not_a_missing_file(gcs, gcs_server, monkeypatch, status, kind):
    monkeypatch.setattr(gcs_server, "answer", lambda request: Reply(status, {"error": {"message": "No."}}))
    with pytest.raises(kind, match=r"job\.json"):
        is_file(gcs / "job.json")


@pytest.mark.parametrize(("status", "transient"), [(409, False), (429, True), (503, True)])
def test_only_a_request_that_may_work_later_is_transient(status, transient):
    error = OSError("failed")
    error.code = status
    with pytest.raises(JobError) as raised, storage.translate_storage_errors(locate("gs://bucket/file")):
        raise error
    assert isinstance(raised.value, TransientError) is transient


def test_a_request_that_can_never_work_is_not_blamed_on_the_connection(gcs, gcs_server, s3, monkeypatch):
    reply = Reply(400, {"error": {"message": "Bucket is a requester pays bucket but no user project provided."}})
    monkeypatch.setattr(gcs_server, "answer", lambda request: reply)
    for path in (gcs / "model", locate("s3://my bucket/model")):
        with pytest.raises(InputError, match="cannot be used"):
            is_file(path)


def test_a_file_that_is_gone_already_does_not_stop_a_removal(gcs, monkeypatch):
    write_whole(gcs / "parts" / "b", b"")
    monkeypatch.setattr(gcs.fs, "find", lambda folder: [f"{folder}/a", f"{folder}/b"])
    remove_tree(gcs / "parts")
    assert not list_names(gcs)


def test_a_stream_fetches_by_its_block_size(gcs, gcs_server):
    write_whole(gcs / "text", bytes(8 << 20))
    gcs_server.reset()
    with open_stream(gcs / "text", 1 << 20) as stream:
        for _ in range(30):
            stream.read(1 << 16)
    assert gcs_server.ranges == 2 and gcs_server.sent < 3 << 20


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_whole(locate(tmp_path / "file"), b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_whole(locate(tmp_path / "file"), b"new")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_writing_never_goes_through_a_link(tmp_path):
    (tmp_path / "blob").write_bytes(b"cached")
    (tmp_path / "link").symlink_to(tmp_path / "blob")
    write_whole(locate(tmp_path / "link"), b"new")
    assert (tmp_path / "blob").read_bytes() == b"cached"


def test_json_keeps_any_text(tmp_path):
    value = {"한글": "😀", "name from a Latin-1 disk": "caf\udce9"}
    write_json(locate(tmp_path / "a.json"), value)
    assert read_json(locate(tmp_path / "a.json")) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\r\n"a": "é"}', encoding=encoding)
    assert read_json(locate(tmp_path / "a.json")) == {"a": "é"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[" * 9000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b" " * 10_001, "limit"),
    ],
    ids=range(6),
)
def test_bad_json_is_explained(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(storage, "MAX_JSON_BYTES", 10_000)
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_json(locate(tmp_path / "a.json"))


def test_a_refusal_makes_a_long_lived_process_read_the_google_login_again(gcs, monkeypatch):
    from google.oauth2.credentials import Credentials

    login = gcs.fs.credentials
    for name, value in {"method": "google_default", "credentials": Credentials("lapsed"), "project": ""}.items():
        monkeypatch.setattr(login, name, value)
    monkeypatch.setattr("google.auth.default", lambda **_: (Credentials("renewed"), ""))
    with pytest.raises(InputError, match="sign in"), storage.translate_storage_errors(gcs):
        raise PermissionError
    assert locate(str(gcs)).fs.credentials.credentials.token == "renewed"


def test_an_empty_folder_of_a_hierarchical_bucket_is_absent_and_goes_with_its_tree(hierarchical_gcs, gcs_server):
    top, folders = hierarchical_gcs / "top", gcs_server.folders[hierarchical_gcs.drive]
    for name in ("kept/file", "removed/a/b/file", "moved/a/file"):
        write_whole(top / name, b"data")
    gcs_server.make_folder(top.drive, "top/empty/inner/")
    assert top.fs.isdir((top / "empty").path) and not is_folder(top / "empty") and is_folder(top / "removed")
    assert list_names(top) == {"kept", "removed", "moved"} and not list_names(top / "empty")
    assert str(top / "empty") not in matches(f"{top}/*")
    remove_tree(top / "removed")
    move_tree(top / "moved", top / "new")
    assert folders == {f"top/{name}" for name in ("", "kept/", "empty/", "empty/inner/", "new/", "new/a/")}
