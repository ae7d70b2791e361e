"""Mapped blocks, fused kernels and wide vectors give the bytes of plain reads and tiles, and survive a writer."""

import os
import sys
import threading

import numpy as np
import pytest

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.merge.engine import disk, passes, read_ahead, reader, tiling
from graft.merge.methods import algebra, products
from graft.weights.dtypes import NUMPY
from graft.weights.leases import LEASES
from graft.weights.sources import open_source
from tests.merge.support import average, bare, model_bytes, run

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases and sends to /dev/null")


def inputs(folder, dtypes, sizes=(70_001, 9_000, 5)):
    random = np.random.default_rng(len(dtypes))
    common = [random.standard_normal(size, np.float32) for size in sizes]

    def tensors(dtype):
        values = [each + random.standard_normal(len(each), np.float32) / 8 for each in common]
        return {f"w{i}": np.append(each, -0.0).astype(NUMPY[dtype]) for i, each in enumerate(values)}

    return [bare(folder / f"{i}.safetensors", **tensors(dtype)) for i, dtype in enumerate(dtypes)]


@pytest.fixture
def mapped(monkeypatch):
    """Maps even small blocks, and lists whether each attempt succeeded."""
    monkeypatch.setattr(reader, "MIN_MAPPED_VALUES", 1)
    for name, values in {"TILE_VALUES": 20_000, "BLOCK_VALUES": 8_000, "MIN_PART_VALUES": 30_000}.items():
        monkeypatch.setattr(tiling, name, values)
    monkeypatch.setattr(tiling, "PART_VALUES", 100_000)
    attempts, real = [], disk.DiskInputs.map
    monkeypatch.setattr(disk.DiskInputs, "map", lambda *args: attempts.append(block := real(*args)) or block)
    return attempts


@pytest.mark.parametrize(
    "dtypes", [["BF16"] * 9, ["BF16"] * 5 + ["F16", "F32"], ["F32", "F16", "BF16"]], ids=["plain", "mixed", "few"]
)
@pytest.mark.parametrize("method", ["linear", "karcher", "model_stock"])
def test_the_fast_paths_change_no_bit(method, dtypes, mapped, monkeypatch, tmp_path):
    files = inputs(tmp_path, dtypes)
    settings = {"merge_method": method, "models": files, "out_dtype": "float32" if len(dtypes) % 3 else "bfloat16"}
    settings |= {"linear": {"parameters": {"weight": 0.3}}, "model_stock": {"base_model": files[0]}}.get(method, {})
    fast = run(settings, tmp_path / "fast")
    assert sys.platform != "linux" or (mapped and all(mapped))

    monkeypatch.setattr(disk.DiskInputs, "of", lambda *_: None)
    monkeypatch.setattr(algebra, "wide_interleave", lambda: 0)
    for name in ("GramSum", "WeightedSum"):
        monkeypatch.setattr(passes, name, type(None))
    plain = run(settings, tmp_path / "plain")
    assert model_bytes(tmp_path / "fast") == model_bytes(tmp_path / "plain")
    assert fast["distances"] == plain["distances"]


@pytest.mark.parametrize("interleave", [1, 2])
def test_wide_products_are_right_for_any_shape(interleave):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 16), (2, 48), (3, 32), (4, 1024), (7, 2064), (9, 2080), (13, 1031), (33, 160)]:
        x, (narrow, wide) = random.standard_normal((rows, columns), np.float32), np.zeros((2, rows, rows))
        products.add_products(x, narrow)
        products.add_products_wide(x, wide, interleave, products.NOTHING_UPCOMING)
        np.testing.assert_allclose(np.tril(wide), np.tril(x.astype(float) @ x.T.astype(float)), atol=1e-3)
        assert np.array_equal(np.tril(wide), np.tril(narrow)) or interleave != products.wide_interleave()


@on_linux
def test_an_input_that_is_cut_short_while_it_is_mapped_gives_an_error(mapped, monkeypatch, tmp_path):
    files = inputs(tmp_path, ["BF16"] * 2, sizes=[400_000])
    writer, real = threading.Thread(target=os.truncate, args=(files[1], 100)), passes.sum_block

    def sum_block(*arguments):
        if len(mapped) == 2:
            writer.start()
            writer.join(0.2)
            assert writer.is_alive(), "the lease holds it back"
        elif len(mapped) > 2 and not all(mapped):
            writer.join(0.05)
        return real(*arguments)

    monkeypatch.setattr(passes, "sum_block", sum_block)
    with pytest.raises(InputError, match=r"1\.safetensors"):
        run(average(*files, threads=1), tmp_path / "out")
    writer.join(5)
    assert files[1].stat().st_size == 100 and not all(mapped)


@on_linux
def test_a_file_that_is_open_for_writing_is_not_leased_and_no_lease_is_left(tmp_path):
    paths = inputs(tmp_path, ["BF16"] * 2, sizes=[8])
    files = [open_source(locate(path)).held_open() for path in paths]
    with open(paths[1], "r+b"), LEASES.holding(files) as is_leased:
        assert not is_leased
    with LEASES.holding(files) as is_leased, pytest.raises(BlockingIOError):
        assert is_leased
        os.open(paths[0], os.O_WRONLY | os.O_NONBLOCK)
    os.close(os.open(paths[0], os.O_WRONLY | os.O_NONBLOCK))


@on_linux
@pytest.mark.parametrize("is_cold", [True, False])
def test_inputs_are_read_ahead_only_from_a_cold_cache(is_cold, mapped, monkeypatch, tmp_path):
    files, loaded, real = inputs(tmp_path, ["BF16"] * 3, sizes=[200_000]), [], read_ahead.ReadAhead._load
    monkeypatch.setattr(read_ahead, "COLD_BLOCKS", -1 if is_cold else 1 << 60)
    monkeypatch.setattr(read_ahead.ReadAhead, "_load", lambda *args: (loaded.append(args[-1]), real(*args)))
    run(average(*files, threads=1), tmp_path / "out")
    assert sorted(loaded) == (list(range(6)) if is_cold else [])  # parts of 33,360 values
