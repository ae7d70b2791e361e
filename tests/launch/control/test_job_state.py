"""What a job tells through its folder: the log, and the figures of `graft status`."""

import base64
import json
import random
import shutil
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress

import pytest

from graft.core.errors import CheckFailed, InputError, InputErrors, Interrupted, JobError, Stopped
from graft.core.output import Output
from graft.core.progress import note, progress
from graft.core.storage import list_names, locate
from graft.launch.control import log
from graft.launch.control.job_state import ControllerState, DriverState, JobRecord, Outcome, request_stop
from graft.launch.control.log import LogLine, LogReader, LogWriter
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import job_folder, status


def test_a_follower_gets_each_line_of_several_writers_once(place, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 200)
    out, chance = place / "run [1]", random.Random(0)
    writers, follower, followed = [LogWriter(out), LogWriter(out)], LogReader(out), []
    lines = [LogLine(f"줄 {number}\n\udcff\u2028", time=number) for number in range(30)]
    for line in lines:
        (writer := chance.choice(writers)).add(line)
        if chance.random() < 0.5:
            writer.flush()
        if chance.random() < 0.3:
            followed += follower.new_lines()
    for writer in writers:
        writer.flush()
    assert sorted(followed + follower.new_lines(), key=lambda line: line.time) == LogReader(out).new_lines() == lines
    assert len(list_names(out / ".graft" / "log")) > 4 and not LogReader(out).skip_to_end().new_lines()


def test_a_run_in_this_process_is_recorded_from_its_claim_on_and_without_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    out = locate(tmp_path / "out")

    def work(claim):
        note('Sent hf_very_secret to "https://example.com/a?signature=very_secret"')
        if claim:
            with Output(out, "merge").claim(), progress("merge", 10, "bytes") as bar:
                bar.advance(4)
        raise JobError("The Hub refused hf_very_secret.", "Log in.")

    with pytest.raises(JobError):
        StatusReporter(out).run(lambda: work(claim=False))
    with pytest.raises(InputError, match="not the output of a graft job"):
        job_folder(out)
    assert not list_names(locate(tmp_path))

    with pytest.raises(JobError):
        StatusReporter(out).run(lambda: work(claim=True))
    found, lines = status(job_folder(out)), LogReader(out).new_lines()
    assert (found["state"], found["position"]["done"]) == ("failed", 4) and "refused <HF_TOKEN>" in found["detail"]
    assert [line.kind for line in lines] == ["note", "note", "error"]
    assert not any(b"very_secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_stop_that_a_library_swallows_comes_again_and_spares_the_cleaning_up(tmp_path):
    out, cleaned = locate(tmp_path), []

    def work():
        with Output(tmp_path, "merge").claim():
            with suppress(Exception):
                request_stop(out)
                time.sleep(30)
            try:
                time.sleep(30)
            finally:
                try:
                    raise OSError
                except OSError:
                    time.sleep(1.5)
                cleaned.append(True)

    with pytest.raises(Stopped, match="graft stop"):
        StatusReporter(out).run(work)
    assert cleaned and [line.kind for line in LogReader(out).new_lines()] == ["note"]


def test_sigterm_that_is_mistaken_for_bad_input_stays_an_interruption(tmp_path):
    def work():
        with Output(tmp_path, "merge").claim():
            try:
                signal.raise_signal(signal.SIGTERM)
            except Exception as error:
                raise InputError(f"tokenizer.json is damaged: {error}", "Replace it.") from None

    with pytest.raises(Interrupted):
        StatusReporter(locate(tmp_path)).run(work)
    assert DriverState.read(locate(tmp_path)).outcome.state == "interrupted"


def test_sigterm_waits_for_an_import_to_end(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_bytes(b"import signal; signal.raise_signal(signal.SIGTERM); whole = True")
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        import slow_module  # noqa: F401

        time.sleep(30)

    with pytest.raises(Interrupted):
        StatusReporter(locate(tmp_path)).run(work)
    assert sys.modules.pop("slow_module").whole


def test_a_log_that_cannot_be_written_stops_neither_the_job_nor_its_heartbeat(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def work():
        with Output(tmp_path, "merge").claim():
            note("Working.")
        return {"done": True}

    monkeypatch.setattr(log, "write_whole", full)
    assert StatusReporter(locate(tmp_path)).run(work) == DriverState.read(locate(tmp_path)).outcome.result


def test_the_copy_of_a_running_jobs_folder_is_not_running(tmp_path):
    out, copy, link = (locate(tmp_path / name) for name in ("out", "copy", "link"))

    def work():
        with Output(out, "merge").claim():
            shutil.copytree(out.path, copy.path, ignore=shutil.ignore_patterns("*.partial"))
            (tmp_path / "link").symlink_to(out.path)
            return {"states": [status(each)["state"] for each in (out, link, copy)]}

    assert StatusReporter(out).run(work) == {"states": ["running", "running", "interrupted"]}


@pytest.mark.parametrize(
    "error",
    [
        InputErrors([InputError("A.", "a."), InputError("B.", "b.")]),
        JobError("C.", "c."),
        Stopped("D.", "d."),
        CheckFailed("E.", "e."),
    ],
)
def test_an_error_comes_back_with_its_words_and_exit_code(error):
    again = Outcome.find_in(Outcome.of(error).to_line()).error
    assert (str(again), again.exit_code) == (str(error), error.exit_code)


JOB_IN_FORMAT_1 = {
    **{"command": "train", "settings": {"train": {"train": {"model": "모델", "steps": 8}}}, "out": "/runs/a"},
    **{"options": {"profile": False}, "hosts": None, "directory": "/work", "graft": "0.1.0", "launched": 1798000000.25},
    **{"policy": {"limits": {"frozen_seconds": 30, "step_seconds": 60.0}}, "nodes": 2, "local_inputs": ["/data/모델"]},
    **{"path_variables": {}, "last_on_cluster": None, "finish_ids": None, "part": "before", "attempt": 3},
}


def test_a_stored_job_keeps_its_drivers_arguments_by_which_a_running_one_is_found():
    encoded = base64.urlsafe_b64encode(zlib.compress(json.dumps(JOB_IN_FORMAT_1).encode())).decode()
    driver = JobRecord.decode(encoded).driver({}, {})
    assert driver.arguments == ["-m", "graft.launch.control.driver", encoded]
    with pytest.raises(InputError, match="damaged"):
        JobRecord.decode(encoded[:40])


def test_a_controllers_record_of_format_1_keeps_its_names_and_its_format_for_its_driver(tmp_path):
    request = {
        "job": JOB_IN_FORMAT_1 | {"out": str(tmp_path)},
        "parts": ["cluster"],
        "asked": "ab",
        "cluster": {"a": 1},
        "standing": "graft-a",
    }
    stored = {"format": 1, "request": request, "part": "cluster", "cluster": "graft-a", "waiting": "Queued."}
    stored |= {"attempt": 3, "in_a_row": {"crashes": 1}, "useful_seconds": 4.5, "preemptions": 1, "crashes": 1}
    stored |= {"host": "laptop", "pid": 7, "updated": 1798000001.5}
    (file := tmp_path / ".graft" / "controller.json").parent.mkdir()
    file.write_text(json.dumps(stored), encoding="utf-8")
    state = ControllerState.read(locate(tmp_path))
    added = {"request": request | {"hours": None}, "bad_hardware": 0, "members": [], "nodes": None, "timeline": []}
    assert state.to_json() == state.model_copy(update={"attempt": 3}).to_json() == stored | added
    assert ControllerState(request=state.request, part="cluster").to_json()["format"] == 2

    for change, message in [({"format": 3}, "Upgrade graft"), ({"request": 5}, "controller.json is damaged")]:
        file.write_text(json.dumps(stored | change), encoding="utf-8")
        with pytest.raises(InputError, match=message):
            ControllerState.read(locate(tmp_path))


STALE = """
import sys
from graft.core import lease
from graft.core.output import Output
from graft.core.process import own_process

lease.RENEW_SECONDS = 0.05
with own_process(), Output(sys.argv[1], "train").claim():
    print(flush=True)
    sys.stdin.read()
"""


def test_a_writer_whose_lease_was_taken_over_ends_at_once(gcs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STALE, str(gcs / "out")], **pipes) as stale:
        stale.stdout.readline()
        (gcs / "out" / ".graft" / "leases" / "2").write_bytes(b"{}")
        assert stale.wait(timeout=120) == 3 and "taken over" in stale.stderr.read()
