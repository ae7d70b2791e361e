"""The writer in a bucket. Each pickled copy of it stands for a host with a disk of its own."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft.core.errors import JobError
from graft.core.storage import list_names, locate
from graft.models.lookup import open_model
from graft.weights.header import Tensor
from graft.weights.remote import compose, parts
from graft.weights.remote.compose import Piece, s3_parts
from graft.weights.remote.parts import uppermost
from graft.weights.writer import Writer
from tests.support.servers.base import Reply

TENSORS = [Tensor("a", "BF16", (70, 10)), Tensor("b", "F32", (10,)), Tensor("c", "F32", (0,))]


def host(writer):
    return pickle.loads(pickle.dumps(writer))


def started(out, tensors=TENSORS, shard_size=1400):
    writer = Writer(out, tensors, shard_size)
    writer.create()
    return writer


def put(writer, name, start, values):
    writer.write(name, start, np.asarray(values, np.float32))
    writer.sync()


def files(folder):
    return {name: (folder / name).read_bytes() for name in list_names(folder)}


def test_hosts_write_the_same_bytes_as_a_disk(bucket, tmp_path):
    for out in (locate(tmp_path / "out"), bucket / "out"):
        writer = started(out)
        hosts = [host(writer), host(writer)]
        for row in np.random.default_rng(0).permutation(70).tolist():
            hosts[row % 2 if bucket.protocol == "gs" else row // 35].write("a", 10 * row, np.full(10, row / 7))
        hosts[0].write("b", 0, np.zeros(10))
        hosts[0].write("b", 3, np.ones(4))
        for copy in hosts:
            copy.sync()
        assert not any(name.endswith((".safetensors", ".json")) for name in list_names(out))
        writer.finish()
    assert files(bucket / "out") == files(locate(tmp_path / "out"))


def test_uploads_that_a_killed_job_left_on_s3_are_aborted_and_no_others(s3):
    def unfinished():
        return [upload["Key"] for upload in s3.fs.call_s3("list_multipart_uploads", Bucket=s3.drive)["Uploads"]]

    writer = started(s3 / "out", TENSORS[1:2])
    for key in ("out/model.safetensors", "out/.graft/parts/model.safetensors/0", "out/model.safetensors.mine"):
        s3.fs.call_s3("create_multipart_upload", Bucket=s3.drive, Key=key)
    put(writer, "b", 0, np.ones(10))
    writer.finish()
    assert unfinished() == ["out/model.safetensors.mine"]


def test_large_and_small_parts_obey_s3s_minimum(s3):
    values = np.arange(3_200_000, dtype=np.float32)
    writer = started(s3, [Tensor("w", "F32", values.shape)])
    for start, stop in [(0, 100), (100, 3_000_000), (3_000_000, len(values))]:
        put(host(writer), "w", start, values[start:stop])
    writer.finish()
    np.testing.assert_array_equal(open_model(s3).weights.read("w"), values)


def test_a_later_attempt_keeps_earlier_work_and_a_stale_host_does_no_harm(bucket):
    stale = started(bucket / "out")
    put(host(stale), "a", 0, np.ones(700))
    fresh = started(bucket / "out")
    put(host(fresh), "a", 100, np.full(100, 2))
    put(Writer(bucket / "out", TENSORS, 1400), "b", 0, np.full(10, 2))
    put(host(stale), "b", 0, np.full(10, 9))
    with pytest.raises(JobError, match="taken over"):
        stale.finish()
    fresh.finish()

    put(host(stale), "a", 0, np.full(700, 9))
    again = started(bucket / "out")  # the job was killed before it recorded its end
    assert list_names(bucket / "out") == {".graft"}
    again.finish()
    weights = open_model(bucket / "out").weights
    assert weights.read_flat("a", 0, 700).tolist() == [1] * 100 + [2] * 100 + [1] * 500
    assert weights.read("b").tolist() == [2] * 10


def test_values_that_no_host_synced_are_an_error_and_no_shard_appears(gcs):
    writer = started(gcs)
    put(writer, "a", 0, np.ones(700))
    host(writer).write("b", 0, np.ones(10))
    with pytest.raises(JobError, match=r"No part .* model-00002-of-00002"):
        writer.finish()
    assert list_names(gcs) == {".graft"}


def test_threads_hold_little_and_a_failed_upload_loses_nothing(gcs, gcs_server, monkeypatch):
    monkeypatch.setattr(parts, "BUFFER_BYTES", 200)
    writer, held = started(gcs, TENSORS[:1]), []

    def write(row):
        writer.write("a", 10 * row, np.full(10, row))
        held.append(sum(len(data) for *_, data in list(writer._files.buffer)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(69)))
    assert max(held) <= 2 * (200 + 4 * 20)
    writer.sync()
    write(69)
    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"failed: .*400"):
        patch.setattr(gcs_server, "answer", lambda request: Reply(400))
        writer.sync()
    writer.finish()
    assert open_model(gcs).weights.read("a")[:, 9].tolist() == list(range(70))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=8))
def test_the_last_layer_is_the_one_that_shows(spans):
    painted, shown = np.full((2, 20), -1)
    for layer, (start, stop) in enumerate(spans):
        painted[start:stop] = layer
    for layer, start, stop in uppermost(spans):
        shown[start:stop] = layer
    assert shown.tolist() == painted.tolist()


def assert_s3_takes(sizes):
    grouped = s3_parts([Piece(str(i), size, 0, size) for i, size in enumerate(sizes)])
    lengths = [sum(piece.length for piece in part) for part in grouped]
    assert len(grouped) <= 10_000 and max(lengths) <= 5 << 30 and all(n >= 5 << 20 for n in lengths[:-1])
    assert all(n < 2 * compose.TRANSFER_BYTES for n, part in zip(lengths, grouped, strict=True) if len(part) > 1)
    number = position = 0
    for piece in (piece for part in grouped for piece in part):
        assert (piece.path, piece.start) == (str(number), position)
        number, position = (number + 1, 0) if piece.stop == piece.size else (number, piece.stop)
    assert number == len(sizes)


@given(st.lists(st.integers(1, 12 << 20) | st.integers(1 << 30, 12 << 30), min_size=1, max_size=12))
def test_any_pieces_make_parts_that_s3_takes(sizes):
    assert_s3_takes(sizes)


def test_very_many_pieces_stay_within_s3s_part_limit():
    assert_s3_takes([6 << 20] * 20_000)
