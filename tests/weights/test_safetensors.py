"""The reader and the writer, against the safetensors library."""

import errno
import json
import math
import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save, save_file

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.weights import sources
from graft.weights.dtypes import NUMPY
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.writer import Writer, by_count, by_size
from tests.support.tiny import load_tensors, read_json

shapes = st.lists(st.integers(0, 5), max_size=3).map(tuple)
names = st.text(max_size=6).filter(lambda name: name != "__metadata__")
VALID = save({"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(4, np.int8)}, {"k": "v"})


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("files"), iter(range(10**6))

    def opened(data):
        (file := folder / f"{next(numbers)}.safetensors").write_bytes(data)
        return Checkpoint([locate(file)])

    return opened


def packed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@given(
    st.dictionaries(names, st.tuples(st.sampled_from(sorted(NUMPY)), shapes), min_size=1, max_size=6),
    st.integers(1, 300),
)
def test_what_is_written_is_what_the_library_and_the_reader_read(tmp_path_factory, layout, shard_size):
    out, random = tmp_path_factory.mktemp("out"), np.random.default_rng(0)
    tensors = [Tensor(name, *entry) for name, entry in layout.items()]
    raw = {tensor.name: random.bytes(tensor.nbytes) for tensor in tensors}
    writer = Writer(locate(out), tensors, shard_size)
    writer.create()
    for tensor in tensors:
        values, half = np.frombuffer(raw[tensor.name], NUMPY[tensor.dtype]), tensor.size // 2
        writer.write(tensor.name, half, values[half:])
        writer.write(tensor.name, 0, values[:half])
    writer.finish()

    theirs = {name: entry for file in out.glob("*.safetensors") for name, entry in deserialize(file.read_bytes())}
    assert {n: (e["dtype"], tuple(e["shape"])) for n, e in theirs.items()} == layout
    assert {name: bytes(entry["data"]) for name, entry in theirs.items()} == raw
    weights = open_model(out).weights
    assert {name: weights.read(name).tobytes() for name in weights.tensors} == raw
    assert weights.metadata == {"format": "pt"}
    offsets = {name: at for _, header in writer.shards.values() for name, at in header.offsets.items()}
    assert all(offsets[tensor.name] % NUMPY[tensor.dtype].itemsize == 0 for tensor in tensors)


@given(st.integers(-9, 9) | st.none(), st.integers(-9, 9) | st.none())
def test_rows_are_read_as_numpy_slices_them(opened, start, stop):
    values = np.arange(42, dtype=np.float16).reshape(7, 3, 2)
    weights = pickle.loads(pickle.dumps(opened(save({"w": values, "first": np.ones(3)}))))
    np.testing.assert_array_equal(weights.read("w", slice(start, stop)), values[start:stop], strict=True)


@pytest.mark.parametrize("positional", [True, False], ids=["posix", "windows"])
def test_reading_into_a_buffer(opened, monkeypatch, positional):
    if not positional:
        monkeypatch.setattr(sources, "_preadv", None)
    values = np.arange(9).astype(NUMPY["BF16"])
    weights, out = opened(save({"w": values})), np.zeros(6, NUMPY["BF16"])
    weights.read_flat("w", 2, 6, out[1:5])
    assert out.tolist() == [0, 2, 3, 4, 5, 0]
    with pytest.raises(ValueError, match="size"):
        weights.read_flat("w", 0, 2, out)
    with pytest.raises(IndexError):
        weights.read_flat("w", 8, 10)


def test_many_models_are_read_by_threads_with_few_open_files(tmp_path):
    for number in range(100):
        save_file({"w": np.full(64, number)}, tmp_path / f"{number}.safetensors")
    script = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
from concurrent.futures import ThreadPoolExecutor
from graft.models.lookup import open_model

models = [open_model(f"{number}.safetensors").weights for number in range(100)]
def read(at):
    assert [weights.read_flat("w", at, at + 1)[0] for weights in models] == list(range(100))
list(ThreadPoolExecutor(8).map(read, range(16)))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def agrees_with_the_library(opened, data):
    """Asserts that graft refuses what the library refuses, and reads all else as the library does."""
    try:
        theirs = dict(deserialize(data))
    except SafetensorError:
        with pytest.raises(InputError):
            opened(data)
        return
    # graft is stricter in two cases: an empty tensor whose shape NumPy cannot hold, and an entry that is a list.
    if b'"w": [' in data or any(math.prod(filter(None, entry["shape"])) >= 2**60 for entry in theirs.values()):
        with pytest.raises(InputError):
            opened(data)
        return
    weights = opened(data)
    assert {name: weights.read(name).tobytes() for name in weights.tensors} == {
        name: bytes(entry["data"]) for name, entry in theirs.items()
    }


@settings(max_examples=200)
@given(st.integers(0, len(VALID)), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"9", b"-", b" ", b'"']))
@example(0, 0, b"")
@example(len(VALID) - 2, 1, b"9")
def test_damaged_bytes_are_refused_or_read_as_the_library_does(opened, at, removed, inserted):
    agrees_with_the_library(opened, VALID[:at] + inserted + VALID[at + removed :])


oddities = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.floats() | st.sampled_from([2**62, 2**70, "U8", "F128"]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.sampled_from(["dtype", "shape", "data_offsets", "w", "__metadata__"]), oddities, st.integers(0, 1))
@example("shape", [], 1)
@example("w", ["U8", [0], [0, 0]], 0)
@example("shape", [0, 2**62], 0)
@example("__metadata__", None, 1)
def test_odd_entries_are_refused_or_read_as_the_library_does(opened, key, value, size):
    header = {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    (header["w"] if key in header["w"] else header)[key] = value
    agrees_with_the_library(opened, packed(header, bytes(size)))


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "does not start with a header"),
        (b"<!DOCTYPE html><html>", "does not start with a header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\x03\0\0\0", "is a GGUF file"),
        (VALID[:20], "inside its header"),
        (VALID[:-1], f"should have {len(VALID)} bytes but has {len(VALID) - 1}"),
        (VALID + b"\0", "should have"),
        (packed({"a": entry(0, 2), "b": entry(1, 3)}, b"123"), "neighbours"),
        (packed({"a": entry(1, 2)}, b"12"), "neighbours"),
        (packed({"a": entry(0, 1, [3], "F4")}, b"1"), "shape"),
        (packed({"a": entry(0, 0, [2**62, 2**62, 0])}), "shape"),
        (packed(b"[" * 100_000), "not a whole safetensors file"),
        (packed({"\ud800": entry(0, 1)}, b"1"), "surrogates"),
    ],
    ids=range(13),
)
def test_each_kind_of_damage_is_named(opened, data, cause):
    with pytest.raises(InputError, match=cause):
        opened(data)
    with pytest.raises(SafetensorError):
        deserialize(data)


def test_a_repeated_name_is_refused(opened):
    text = json.dumps(entry(0, 1))
    with pytest.raises(InputError, match="twice"):
        opened(packed(f'{{"a":{text},"a":{text}}}'.encode(), b"1"))


def test_packed_types_are_listed_but_not_read(opened):
    weights = opened(packed({"a": entry(0, 2, [4], "F4"), "__metadata__": None}, b"12"))
    assert weights.tensors["a"].nbytes == 2
    with pytest.raises(InputError, match="packed as F4"):
        weights.read("a")


def test_the_fingerprint_follows_the_file(tiny):
    file, first = tiny / "model.safetensors", open_model(tiny).weights
    assert open_model(file).weights.fingerprint == first.fingerprint
    os.utime(file, (1, 1))
    assert open_model(tiny).weights.fingerprint != first.fingerprint
    with pytest.raises(InputError, match="changed while"):
        pickle.loads(pickle.dumps(first)).read("lm_head.weight")


def test_another_machine_may_read_its_own_copy(tiny, monkeypatch):
    sent = pickle.dumps(open_model(tiny).weights)
    monkeypatch.setattr(sources, "gethostname", lambda: "another")
    os.utime(tiny / "model.safetensors", (1, 1))
    assert (pickle.loads(sent).read("lm_head.weight") == load_tensors(tiny)["lm_head.weight"]).all()


def test_a_file_cut_short_after_it_was_opened_is_noticed(tiny):
    weights = open_model(tiny).weights
    os.truncate(tiny / "model.safetensors", 5000)
    with pytest.raises(InputError, match="ends early"):
        weights.read("model.norm.weight")


def test_shards_are_filled_in_order_and_no_tensor_is_cut():
    tensors = [Tensor(name, "U8", (size,)) for name, size in zip("abcde", [4, 6, 25, 1, 9], strict=True)]
    assert ["".join(tensor.name for tensor in group) for group in by_size(tensors, 10)] == ["ab", "c", "de"]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.data())
def test_no_move_or_trade_would_lighten_the_heaviest_of_n_shards(sizes, data):
    tensors = [Tensor(str(number), "U8", (size,)) for number, size in enumerate(sizes)]
    groups = by_count(tensors, count := data.draw(st.integers(1, len(sizes))))
    assert len(groups) == count and all(groups)
    assert sorted((tensor for group in groups for tensor in group), key=tensors.index) == tensors
    loads = [[tensor.nbytes for tensor in group] for group in groups]
    most = max(map(sum, loads))
    assert any(
        not any(0 < a - b < most - sum(other) for other in loads for a in heaviest for b in [0, *other])
        for heaviest in loads
        if sum(heaviest) == most
    )


def test_threads_write_and_nothing_looks_complete_until_the_end(tmp_path):
    values = np.arange(600, dtype=np.float64).reshape(20, 30)
    writer = Writer(locate(tmp_path), [Tensor("a", "F32", (20, 30)), Tensor("b", "F16", (30, 20))], 2400)
    for _ in range(2):  # the second time over a finished model
        writer.create()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda row: writer.write("a", 30 * row, values[row]), range(20)))
        writer.write("b", 0, values.T)
        assert {file.suffix for file in tmp_path.iterdir()} == {".partial"}
        writer.finish()
    written = load_tensors(tmp_path)
    assert (written["a"] == values).all() and (written["b"] == values.T).all()
    assert read_json(tmp_path / "model.safetensors.index.json")["metadata"] == {"total_size": 3600}
    for start in (-1, 571):
        with pytest.raises(IndexError):
            writer.write("a", start, values[0])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_and_loses_nothing(tmp_path):
    tensors = [Tensor(name, "F32", (4,)) for name in "ab"]
    writer = Writer(locate(tmp_path), tensors)
    writer.create()
    writer.write("a", 0, np.ones(4))
    writer._files.partial["model.safetensors"] = "/dev/full"
    with pytest.raises(OSError) as failure:
        writer.write("b", 0, np.full(4, 2))
    assert failure.value.errno == errno.ENOSPC
    again = Writer(locate(tmp_path), tensors)
    again.create()
    again.write("b", 0, np.full(4, 2))
    again.finish()
    assert {name: values.sum() for name, values in load_tensors(tmp_path).items()} == {"a": 4, "b": 8}
