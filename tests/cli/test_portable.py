"""Merge and the checkpoint tools, on a system that is made to look like Windows."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from graft.core import storage
from graft.core.errors import JobError
from graft.core.output import Output
from graft.launch.control.job_state import DriverState, request_stop
from graft.launch.control.reporter import StatusReporter
from tests.merge.support import average, family, merged
from tests.support.tiny import load_tensors, write_yaml


def as_bytes(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def test_the_commands_need_no_call_that_windows_lacks(tmp_path):
    settings = average(*family(tmp_path / "모델", 2)[1])
    write_yaml(tmp_path / "merge.yaml", settings)
    commands = [
        "merge merge.yaml 병합",
        "status 병합",
        "logs 병합",
        "reshard 병합 조각 --shards 3",
        "reshard 조각 하나.safetensors",
        "inspect 조각",
        "heal 조각 치료",
        "export 치료 결과 --format hf",
        "export 결과 결과.gguf --format gguf",
        "init slerp",
        "merge merge.yaml detached --detach",
        "merge merge.yaml on-hosts --hosts 2",
    ]
    script, arguments = Path(__file__).with_name("as_on_windows.py"), json.dumps([line.split() for line in commands])
    no_default_encoding = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    done = subprocess.run(
        [sys.executable, *no_default_encoding, script, arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert re.findall(r"^exit (\d)", done.stderr, re.MULTILINE) == ["0"] * 10 + ["2"] * 2, done.stderr[-3000:]
    assert done.stderr.count("WSL") == 2 and not re.search(r"/graft/\S+ EncodingWarning", done.stderr)
    assert as_bytes(load_tensors(tmp_path / "결과")) == as_bytes(merged(settings, tmp_path / "usual"))


def test_a_file_that_a_reader_holds_for_a_moment_is_still_replaced(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError(), PermissionError()]

    def held(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    storage.write_whole(storage.locate(tmp_path / "facts.json"), b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_stop_is_recorded_where_kill_calls_no_handler(tmp_path, monkeypatch):
    out = storage.locate(tmp_path)

    def work():
        with Output(tmp_path, "merge").claim(), monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            patch.delattr(os, "kill")
            request_stop(out)
            for _ in range(600):
                threading.Event().wait(0.1)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(JobError):
        StatusReporter(out).run(work)
    assert DriverState.read(out).outcome.state == "stopped"
    assert signal.getsignal(signal.SIGTERM) == before
