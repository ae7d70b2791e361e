import os
import pickle
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from graft.core import lease
from graft.core.config import Config, Size
from graft.core.errors import InputError, JobError
from graft.core.output import ALL_KEYS, Output, differences
from graft.core.progress import progress
from graft.core.storage import list_names, read_json, write_json, write_whole
from tests.support.servers.base import Reply

SETTINGS = {"steps": 5, "data": [{"path": "한글.txt", "weight": 0.75}], "log": {"every": 1}}


class Source(Config):
    path: str
    weight: float = 1


class Settings(Config):
    steps: int
    data: list[Source]
    log: dict[str, int] | None
    memory: Size = 2000


class LaterSource(Source):
    language: str = "any"


class LaterSettings(Settings):
    data: list[LaterSource]
    extra: LaterSource = LaterSource(path="default")


def output(folder, **changes):
    return Output(folder, "train", Settings(**SETTINGS | changes), safe=["log"])


def test_a_later_attempt_gets_what_the_first_left(place):
    output(place / "out").check()
    assert not list_names(place)
    with output(place / "out").claim() as first:
        assert first.remember("revision", lambda: ("abc", 1)) == ["abc", 1]
        assert pickle.loads(pickle.dumps(first)).record == first.record
    with output(place / "out", log={"every": 9}).claim() as second:
        assert (second.result, second.record["attempt"]) == (None, 2)
        assert second.remember("revision", lambda: "moved on") == ["abc", 1]
        second.finish({"model": "here"})
    with output(place / "out").claim() as third:
        assert third.result == {"model": "here"}
        third.reopen()
    assert "result" not in read_json(third.private / "job.json")


def test_other_files_are_refused_and_left_alone(place):
    write_whole(place / "mine" / "notes.txt", b"keep")
    for folder in (place / "mine", place / "mine" / "notes.txt"):
        with pytest.raises(InputError, match="graft did not write"), output(folder).claim():
            pass
    assert list_names(place / "mine") == {"notes.txt"}


def test_a_copy_without_its_hidden_record_is_told_what_it_lacks(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(InputError, match=r"not the hidden \.graft/job\.json"):
        output(tmp_path).check()


@pytest.mark.parametrize("version", [1, 2])
def test_the_result_of_a_moved_folder_names_its_new_place(tmp_path, version):
    old, new = tmp_path / "old", tmp_path / "new"
    with output(old).claim() as claimed:
        claimed.finish({"model": f"{old}/model", "base": f"{old}-base"})
    if version == 1:
        del claimed.record["folder"]
        write_json(claimed.private / "job.json", claimed.record | {"format": 1})
    old.rename(new)
    with output(new).claim() as claimed:
        assert claimed.result == {"model": f"{new}/model", "base": f"{old}-base"}


def test_a_folder_that_only_looks_used_is_taken(tmp_path, gcs, gcs_server):
    (tmp_path / ".DS_Store").touch()
    gcs_server._store(gcs.drive, "made in the console/", b"", {})
    for folder in (tmp_path, gcs / "made in the console", gcs / "made"):
        with output(folder).claim() as claimed:
            assert claimed.record["attempt"] == 1


def test_places_that_cannot_be_written_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        output(tmp_path / "file" / "a" / "out").check()
    with pytest.raises(InputError, match="cannot write to hf://"):
        output("hf://org/name").check()


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(InputError, match="The bucket absent does not exist"):
        output(f"{bucket.protocol}://absent/out").check()


def test_an_empty_bucket_is_taken_by_one_who_may_only_use_its_files(gcs, gcs_server, monkeypatch):
    answer = gcs_server.answer
    monkeypatch.setattr(gcs_server, "answer", lambda r: Reply(403) if r.path.endswith(gcs.drive) else answer(r))
    with output(gcs / "out").claim() as claimed:
        assert claimed.record["attempt"] == 1


def test_another_job_is_refused_with_the_difference(tmp_path):
    with output(tmp_path).claim():
        pass
    with pytest.raises(InputError, match="output of `graft train`"):
        Output(tmp_path, "merge").check()
    with pytest.raises(InputError) as refusal:
        output(tmp_path, data=[{"path": "말.txt", "weight": 0.75}, {"path": "b"}], log=None).check()
    assert refusal.value.cause.split("\n    ")[1:] == [
        'data.0.path: "한글.txt" -> "말.txt"',
        'data.1: null -> {"path": "b", "weight": 1.0}',
    ]


def test_a_key_that_is_added_with_a_default_does_not_refuse_a_stored_job(tmp_path):
    with output(tmp_path).claim():
        pass
    Output(tmp_path, "train", LaterSettings(**SETTINGS)).check()
    changed = LaterSettings(**SETTINGS | {"data": [{"path": "한글.txt", "weight": 0.75, "language": "ko"}]})
    with pytest.raises(InputError) as refusal:
        Output(tmp_path, "train", changed).check()
    assert refusal.value.cause.split("\n    ")[1:] == ['data.0.language: "any" -> "ko"']


def test_a_changed_default_or_an_unknown_stored_key_is_a_change(tmp_path):
    class OtherDefault(LaterSettings):
        memory: Size = 1

    with Output(tmp_path, "train", LaterSettings(**SETTINGS)).claim():
        pass
    with pytest.raises(InputError, match="memory: 2000 -> 1"):
        Output(tmp_path, "train", OtherDefault(**SETTINGS)).check()
    with pytest.raises(InputError, match=r"data\.0\.language"):
        output(tmp_path).check()
    Output(tmp_path, "train", safe=ALL_KEYS).check()


def test_a_version_1_record_is_compared_by_value_and_rewritten_only_by_a_claim(tmp_path):
    path = output(tmp_path).private / "job.json"
    record = {"format": 1, "command": "train", "settings": SETTINGS | {"memory": "2kB"}, "remembered": {"a": 1}}
    write_json(path, record)
    output(tmp_path).check()
    assert read_json(path) == record
    with output(tmp_path).claim() as claimed:
        assert claimed.remembered == {"a": 1}
        claimed.replace("a", 2)
    assert (read_json(path)["format"], read_json(path)["remembered"]) == (3, {"a": 2})


def test_a_safe_key_covers_only_itself():
    old, new = {"a": {"b": 1, "c": 1}, "b": 1}, {"a": {"b": 2, "c": 2}, "b": 2}
    assert list(differences(old, new, ["a.b"])) == ["a.c: 1 -> 2", "b: 1 -> 2"]


@pytest.mark.parametrize(("record", "cause"), [({"format": 99}, "Upgrade graft"), ({"format": 1}, "damaged")])
def test_a_record_that_cannot_be_used_is_explained(tmp_path, record, cause):
    write_json(output(tmp_path).private / "job.json", record)
    with pytest.raises(InputError, match=cause):
        output(tmp_path).check()


def test_two_launches_cannot_both_write(place):
    with output(place / "out").claim(), pytest.raises(InputError, match="Another graft is writing"):
        output(place / "out").claim().__enter__()


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_killed_launch_frees_the_folder_without_a_wait(tmp_path, gcs, in_bucket, capsys):
    folder = gcs / "out" if in_bucket else tmp_path
    script = f"from graft.core.output import *\nwith Output({str(folder)!r}, 'a').claim(): input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        with pytest.raises(InputError, match="Another graft"), Output(folder, "a").claim():
            pass
        holder.kill()
    with Output(folder, "a").claim() as claimed:
        assert claimed.record["attempt"] == 2
    assert "Waiting" not in capsys.readouterr().err


@pytest.fixture
def separate_machines(monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "_local_lock", lambda _: tmp_path / os.urandom(8).hex())


def test_a_lease_that_is_renewed_keeps_other_machines_out(gcs, separate_machines, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with output(gcs / "out").claim(), pytest.raises(InputError, match="Another graft is writing"):
        output(gcs / "out").claim().__enter__()


def test_a_silent_holder_is_replaced_and_cannot_finish(bucket, separate_machines, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    with output(bucket / "out").claim() as stale, output(bucket / "out").claim() as fresh:
        with pytest.raises(JobError, match="taken over"):
            stale.finish({"by": "stale"})
        fresh.finish({"by": "fresh"})
    assert read_json(fresh.private / "job.json")["result"] == {"by": "fresh"}


def test_a_lost_lease_raises_in_a_python_caller_at_its_next_progress(gcs, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with output(gcs / "out").claim() as claimed, progress("work", 2, "steps") as bar:
        bar.advance()
        [renewer] = [thread for thread in threading.enumerate() if thread.name == "graft-lease"]
        write_json(claimed.private / "leases" / "2", {})
        renewer.join()
        with pytest.raises(lease.TakenOver):
            bar.advance()
    with progress("other work", 1, "steps") as bar:
        bar.advance()


LOSES_ITS_LEASE = """
import sys, threading
from graft.core import lease
from graft.core.output import Output
from graft.core.process import own_process
from graft.core.storage import write_json

lease.RENEW_SECONDS = 0.01
with own_process(), Output(sys.argv[1], "a").claim() as output:
    write_json(output.private / "leases" / "2", {})
    threading.Event().wait(120)
"""


def test_a_lost_lease_ends_grafts_own_process_at_once(gcs):
    done = subprocess.run([sys.executable, "-c", LOSES_ITS_LEASE, str(gcs / "out")], capture_output=True, text=True)
    assert done.returncode == 3
    assert "has taken over" in done.stderr


def test_of_two_launches_at_the_same_instant_one_wins(bucket, monkeypatch):
    monkeypatch.setattr(lease, "list_names", lambda folder: set())  # each looked before the other wrote
    with ExitStack() as stack:
        stack.enter_context(output(bucket / "out").claim())
        with pytest.raises(InputError, match="Another graft is writing"):
            stack.enter_context(output(bucket / "out").claim())


def test_a_lost_race_is_known_however_the_store_words_it(gcs, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(22, "At least one of the pre-conditions you specified did not hold")

    write_json(output(gcs).private / "leases" / "1", {"holder": "another"})
    monkeypatch.setattr(lease, "list_names", lambda folder: set())
    monkeypatch.setattr(gcs.fs, "pipe_file", refuse)
    with pytest.raises(InputError, match="Another graft is writing"):
        output(gcs).claim().__enter__()
