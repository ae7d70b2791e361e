import json
import os
import shutil
import struct
import subprocess
import sys
import uuid

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from upath import UPath

from graft.core.errors import InputError
from graft.trainer.metrics import MetricsLog, check_wandb, jsonl, read_metrics, tensorboard
from tests.support.outside import missing


@pytest.fixture(params=["disk", "bucket", "bucket with large files"])
def out(request, tmp_path, monkeypatch):
    if request.param == "bucket with large files":
        monkeypatch.setattr(jsonl, "SMALL_BYTES", 0)
        monkeypatch.setattr(jsonl, "GROWTH", 4)
        monkeypatch.setattr(tensorboard, "BUCKET_FILE_BYTES", 150)
    return UPath(tmp_path if request.param == "disk" else f"memory://bucket/{uuid.uuid4().hex}")


def lines(first, last, loss=1.0):
    return [{"step": step, "loss": loss} for step in range(first, last + 1)]


def attempt(out, step, last, loss=1.0, killed=False):
    log = MetricsLog(out, step, None).__enter__()
    for line in lines(step + 1, last, loss):
        log.write(line)
        log.flush()
    if not killed:
        log.__exit__(None, None, None)


def in_file(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_bytes().splitlines()]


def events(out):
    data = b"".join(file.read_bytes() for file in sorted((out / "tensorboard").iterdir(), key=str))
    while data:
        (size,) = struct.unpack_from("<Q", data)
        for start, end in ((0, 8), (12, 12 + size)):
            assert struct.unpack_from("<I", data, end)[0] == masked_crc32c(data[start:end])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


@pytest.mark.parametrize("resumed", [0, 1, 5, 9, 12])
def test_a_resume_after_a_kill_loses_and_repeats_no_step(out, resumed):
    attempt(out, 0, 12, killed=True)
    assert read_metrics(out) == lines(1, 12)
    attempt(out, resumed, resumed + 1, loss=2.0, killed=True)
    assert read_metrics(out) == lines(1, resumed) + lines(resumed + 1, resumed + 1, 2.0)
    attempt(out, resumed, 14, loss=3.0)
    assert in_file(out) == read_metrics(out) == lines(1, resumed) + lines(resumed + 1, 14, 3.0)
    assert not list((out / jsonl.SEGMENTS).glob("*.jsonl"))


def test_a_resume_through_a_bucket_client(bucket, monkeypatch):
    monkeypatch.setattr(jsonl, "SMALL_BYTES", 0)
    monkeypatch.setattr(jsonl, "GROWTH", 10)
    attempt(bucket / "run", 0, 4, killed=True)
    assert in_file(bucket / "run") == lines(1, 1)
    attempt(bucket / "run", 3, 5, loss=2.0)
    assert in_file(bucket / "run") == read_metrics(bucket / "run") == lines(1, 3) + lines(4, 5, 2.0)
    assert [event.step for event in events(bucket / "run") if event.summary.value] == [1, 2, 3, 4, 4, 5]


def test_the_file_keeps_up_while_the_run_goes_on(out):
    attempt(out, 0, 12, killed=True)
    assert in_file(out)[:4] == lines(1, 4)


def test_a_killed_process_keeps_its_lines_and_a_torn_one_is_dropped(tmp_path):
    script = """
import os, sys, upath, graft.trainer.metrics
with graft.trainer.metrics.MetricsLog(upath.UPath(sys.argv[1]), 0, None) as log:
    for step in (1, 2, 3):
        log.write({"step": step, "loss": 1.0})
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    out = UPath(tmp_path)
    with open(tmp_path / "metrics.jsonl", "ab") as file:
        file.write(b'{"step": 4, "lo')
    assert read_metrics(out) == lines(1, 3)
    attempt(out, 3, 5)
    assert in_file(out) == lines(1, 5)


def test_a_damaged_line_is_named_unless_the_resume_drops_it(out):
    assert read_metrics(out) == []
    (out / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 1.0}\n\0\0\0\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"):
        attempt(out, 2, 3)
    attempt(out, 1, 3)
    assert in_file(out) == lines(1, 3)


def test_values_stay_json_and_numbers_reach_tensorboard(out):
    with MetricsLog(out, 0, None) as log:
        log.write({"step": 1, "loss": np.float32("nan"), "norm": -np.inf, "rate": np.float32(0.5), "stage": "새 행"})
        log.write({"step": 2, "skipped": True})
    assert in_file(out) == [
        {"step": 1, "loss": None, "norm": None, "rate": 0.5, "stage": "새 행"},
        {"step": 2, "skipped": True},
    ]
    scalars = [(event.step, value.tag, value.simple_value) for event in events(out) for value in event.summary.value]
    assert scalars == [(1, "rate", 0.5), (2, "skipped", 1.0)]


def test_tensorboard_is_told_to_purge_the_steps_done_again(out):
    attempt(out, 0, 6, killed=True)
    attempt(out, 4, 8, loss=2.0)
    shown = []
    for event in events(out):
        if event.session_log.status == SessionLog.START:
            shown = [line for line in shown if line["step"] < event.step]
        shown += [{"step": event.step, value.tag: value.simple_value} for value in event.summary.value]
    assert shown == lines(1, 4) + lines(5, 8, 2.0)


def test_attempts_share_one_wandb_run(tmp_path):
    no_network = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*no_network, "ip", "link"], capture_output=True).returncode:
        missing("network namespaces")
    script = """
import sys, upath, graft.trainer.metrics
for step in (0, 1):
    with graft.trainer.metrics.MetricsLog(upath.UPath(sys.argv[1]), step, "korean") as log:
        log.write({"step": step + 1, "loss": 1234.5 + step})
"""
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    command = [*no_network, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-c", script]
    subprocess.run([*command, tmp_path / "out"], env=os.environ | settings, check=True)
    runs = list(tmp_path.glob("out/wandb/offline-run-*/*.wandb"))
    assert len({run.name for run in runs}) == 1
    logged = b"".join(run.read_bytes() for run in runs)
    assert all(text in logged for text in (b"korean", b"1234.5", b"1235.5"))


def test_wandb_must_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install .*wandb`"):
        check_wandb()
