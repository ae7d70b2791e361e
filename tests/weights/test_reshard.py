import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from graft.commands.reshard import ReshardConfig, reshard
from graft.core.config import validate
from graft.core.errors import InputError, JobError
from graft.core.storage import list_names
from graft.export.diffusion.flux import FLUX
from graft.models.shards import INDEX, SINGLE
from graft.models.writing import copying
from graft.weights.dtypes import BITS, NUMPY
from graft.weights.writer import DiskFiles
from tests.support.command import GRAFT, graft_json
from tests.support.files import amend, contents, load_raw, numbered, plant, save_raw, save_shards
from tests.support.outside import run_oracle
from tests.support.tiny import load_tensors, read_json, tiny_model, write_json

DIFFUSERS = "diffusion_pytorch_model"
SOME = {name: np.full(8, number, np.float32) for number, name in enumerate("abcd")}


def run(model, out, **options):
    return reshard(validate(ReshardConfig, {"model": str(model), **options}, "graft reshard"), out)


def pipeline(folder):
    save_shards(folder / "transformer", SOME, numbered(DIFFUSERS), f"{DIFFUSERS}.safetensors.index.json")
    write_json(folder / "transformer" / "config.json", {"_class_name": "Denoiser"})
    tiny_model(folder / "text_encoder")
    (folder / "scheduler").mkdir()
    write_json(folder / "scheduler" / "scheduler_config.json", {"steps": 4})
    write_json(folder / "model_index.json", dict.fromkeys(["transformer", "text_encoder", "scheduler", "absent"], "x"))
    return save_shards(folder, SOME, ["original.safetensors"])


@settings(max_examples=25)
@given(st.permutations(sorted(BITS)), st.lists(st.integers(0, 9), min_size=len(BITS)), st.integers(1, 5))
def test_every_dtype_keeps_its_bytes_through_a_split_and_a_join(tmp_path_factory, dtypes, rows, count):
    folder, random = tmp_path_factory.mktemp("dtypes"), np.random.default_rng(0)
    entries = {d: (d, (n, 4), random.bytes(n * BITS[d] // 2)) for d, n in zip(dtypes, rows, strict=False)}
    source = save_raw(folder / "odd.safetensors", entries, {"format": "np", "note": "kept"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "BLOCK_VALUES", 16)
        assert len(run(source, folder / "split", shards=count)["shards"]) == count
        run(folder / "split", joined := folder / "joined.safetensors")
    assert load_raw(folder / "split") == load_raw(joined) == entries
    with safe_open(joined, "np") as file:
        assert file.metadata() == {"format": "pt", "note": "kept"}


def test_a_split_by_size_has_the_right_index_and_carries_the_other_files(tiny, tmp_path, capsys):
    for name in ("README.md", "LICENSE", "onnx/model.onnx", "onnx/a.json", "optimizer.pt"):
        (tiny / name).parent.mkdir(exist_ok=True)
        (tiny / name).write_bytes(name.encode())
    (tiny / ".env").write_bytes(b"private")
    before, result = contents(tiny), graft_json("reshard", tiny, out := tmp_path / "out", "--max-shard-size", "40kB")
    shards, index = {name: load_raw(out / name) for name in result["shards"]}, read_json(out / INDEX)
    assert index["weight_map"] == {tensor: name for name, held in shards.items() for tensor in held}
    sizes = [[len(raw) for *_, raw in held.values()] for held in shards.values()]
    assert index["metadata"] == {"total_size": sum(map(sum, sizes))}
    assert all(sum(held) <= 40_000 or len(held) == 1 for held in sizes) and load_raw(out) == load_raw(tiny)
    left_out = (SINGLE, ".env", "onnx/", "optimizer.pt")
    carried = {name: data for name, data in contents(out).items() if not name.startswith("model-") and name != INDEX}
    assert carried == {name: data for name, data in before.items() if not name.startswith(left_out)}
    run(tiny, tmp_path / "again")
    assert "tiny: onnx, optimizer.pt." in capsys.readouterr().err


def test_a_cast_touches_only_floats_and_is_recorded_in_the_config(tmp_path, capsys):
    entries = {
        "w": ("F32", (2,), np.float32([1.0004, np.nan]).tobytes()),
        "small": ("F8_E5M2", (1,), np.float32([3]).astype(NUMPY["F8_E5M2"]).tobytes()),
        "ids": ("I64", (1,), np.int64([70_000]).tobytes()),
        "h.0.attn.masked_bias": ("F32", (), np.float32(-1e9).tobytes()),
        "packed": ("F4", (2,), b"x"),
    }
    save_raw(tmp_path / SINGLE, entries)
    write_json(tmp_path / "config.json", {"text_config": {"dtype": "float32"}, "rope_parameters": {"rope_theta": 5}})
    run(tmp_path, out := tmp_path / "inside", dtype="half")
    assert load_raw(out) == entries | {
        "w": ("F16", (2,), np.float16([1, np.nan]).tobytes()),
        "small": ("F16", (1,), np.float16([3]).tobytes()),
    }
    config = read_json(out / "config.json")
    assert [config["dtype"], config["torch_dtype"], config["text_config"]["dtype"]] == ["float16"] * 3
    assert config["rope_theta"] == 5 and "F4 cannot be cast" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_cast_that_overflows_is_refused_and_leaves_the_place_free(tiny, place, name):
    plant(tiny, ("lm_head.weight", (3, 4), 1e5))
    with pytest.raises(InputError, match=r"lm_head.weight holds 100000, which overflows float16"):
        run(tiny, place / name, dtype="f16")
    assert not list_names(place)
    run(tiny, place / name, dtype="bf16")
    assert list_names(place) == {name}


def test_fp8_blocks_are_copied_with_their_scales_and_a_cast_applies_them(tmp_path):
    stored, scales = np.arange(12).reshape(3, 4).astype(NUMPY["F8_E4M3"]), np.float32([[1 / 3, 2], [5, 7]])
    source = save_shards(tmp_path / "fp8", {"x.weight": stored, "x.weight_scale_inv": scales}, [SINGLE])
    amend(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [2, 2]})
    run(source, split := tmp_path / "split", shards=2)
    assert load_raw(split) == load_raw(source) and contents(split)["config.json"] == contents(source)["config.json"]
    run(split, cast := tmp_path / "cast", dtype="f32")
    expected = stored.astype(np.float32) * scales.repeat(2, 0).repeat(2, 1)[:3]
    np.testing.assert_equal(load_tensors(cast), {"x.weight": expected})
    assert read_json(cast / "config.json") == {"dtype": "float32", "torch_dtype": "float32"}


def test_a_pipeline_is_the_same_from_a_disk_and_from_the_hub_into_a_bucket(tmp_path, hub, gcs, capsys):
    hub.publish("org/pipeline", source := pipeline(tmp_path / "pipeline"))
    result = run(source, tmp_path / "out", shards=1)
    assert list(result["shards"]) == [f"text_encoder/{SINGLE}", f"transformer/{DIFFUSERS}.safetensors"]
    assert "original.safetensors" in capsys.readouterr().err
    written = contents(tmp_path / "out")
    assert set(written) == set(result["files"]) > {"model_index.json", "scheduler/scheduler_config.json"}
    np.testing.assert_equal(load_tensors(tmp_path / "out" / "transformer"), SOME)
    run("org/pipeline", gcs / "out", shards=1)
    assert {name: (gcs / "out" / name).read_bytes() for name in written} == written
    with pytest.raises(InputError, match=r"is a pipeline.*\n.*pipeline/transformer"):
        run(source, tmp_path / "one.safetensors")


def test_bare_shards_keep_their_name_and_flux_gets_a_hint(tmp_path, capsys):
    source = save_shards(tmp_path / "in", dict.fromkeys(FLUX.diffusers_marks, np.ones(2)), numbered("mine"))
    (source / "holiday.jpg").touch()
    assert run(source, tmp_path / "three", shards=3)["files"] == [*numbered("mine", 3), "mine.safetensors.index.json"]
    assert "single-file" not in capsys.readouterr().err
    with pytest.raises(InputError, match="beside shards of the same name"):
        run(source, source / "mine.safetensors")
    run(source, tmp_path / "flux.safetensors")
    assert "Flux" in (printed := capsys.readouterr().err) and "--format single-file" in printed


def test_a_stale_tied_flag_is_not_passed_on(tmp_path, capsys):
    amend((source := tiny_model(tmp_path / "in")) / "config.json", tie_word_embeddings=True)
    run(source, tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
    assert "they differ" in capsys.readouterr().err


def test_transformers_and_diffusers_load_the_result(tmp_path):
    source = tiny_model(tmp_path / "llama")
    run(source, tmp_path / "split", shards=3)
    run(tmp_path / "split", tmp_path / "cast", dtype="bfloat16")
    found = run_oracle(Path(__file__).with_name("loaders.py"), tmp_path, *GRAFT)
    assert found == {"split": True, "cast": True, "pipeline": True}
    before, after = (len(list((tmp_path / name / "unet").glob("*.safetensors"))) for name in ("pipeline", "halves"))
    assert before > 2 >= after


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out", {"shards": 22}, "21 tensors, too few"),
        ("out", {"shards": 2, "max_shard_size": "1GB"}, "not both"),
        ("out", {"max_shard_size": "big"}, "not a size"),
        ("out", {"max_shard_size": 0}, "greater than 0"),
        ("out", {"dtype": "int8"}, "not a type"),
        ("out.safetensors", {"shards": 2}, "is one file"),
        ("out.gguf", {}, "graft export"),
        ("tiny", {}, "did not write"),
        (f"tiny/{SINGLE}", {"dtype": "bf16"}, "overwrites nothing"),
    ],
)
def test_a_request_that_cannot_be_met_changes_nothing(tiny, tmp_path, name, options, cause):
    before = contents(tmp_path)
    with pytest.raises(InputError, match=cause):
        run(tiny, tmp_path / name, **options)
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["tiny"]


def test_a_second_run_writes_only_what_is_missing_and_notices_a_changed_input(tiny, tmp_path):
    folder, file = tmp_path / "out", tmp_path / "out.safetensors"
    for out, written in [(folder, folder / SINGLE), (file, file)]:
        first, time = run(tiny, out), written.stat().st_mtime_ns
        assert run(tiny, out) == first and written.stat().st_mtime_ns == time
        written.unlink()
        assert run(tiny, out) == first and load_raw(written) == load_raw(tiny)
    amend(tiny / "generation_config.json", eos_token_id=2)
    with pytest.raises(InputError, match="has changed since"):
        run(tiny, folder)
    amend(tiny / "generation_config.json", eos_token_id=0)
    run(tiny, folder)
    plant(tiny, ("model.norm.weight", 31, 2))
    for out, cause in [(folder, "has changed since"), (file, "overwrites nothing")]:
        with pytest.raises(InputError, match=cause):
            run(tiny, out)


def test_a_new_date_is_no_change(tiny, tmp_path):
    first = run(tiny, tmp_path / "out")
    os.utime(tiny / SINGLE, (1, 1))
    assert run(tiny, tmp_path / "out") == first


def test_a_quantized_model_is_copied_as_it_is_stored(tmp_path):
    source = save_shards(tmp_path / "gptq", {"x.qweight": np.ones((2, 2), np.int32)}, [SINGLE])
    amend(source / "config.json", quantization_config={"quant_method": "gptq"})
    amend(source / "quantize_config.json", bits=4)
    assert run(source, tmp_path / "out")["files"] == [SINGLE, "quantize_config.json", "config.json"]
    assert load_raw(tmp_path / "out") == load_raw(source)


KILLED = """
import os, signal, sys
from graft.cli import main
from graft.core.records import RecordFormat
from graft.models.writing import copying

copying.BATCH_BYTES = 20_000
def write(self, path, record, write=RecordFormat.write):
    write(self, path, record)
    if record.get("bytes"):
        os.kill(os.getpid(), signal.SIGKILL)
RecordFormat.write = write
main()
"""


def visible(folder):
    return [
        path.name
        for path in folder.rglob("*")
        if path.suffix in (".safetensors", ".json") and ".graft" not in path.parts
    ]


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_kill_leaves_nothing_that_looks_complete_and_the_same_command_resumes(tiny, tmp_path, capsys, name):
    out = tmp_path / "place" / name
    assert subprocess.run([sys.executable, "-c", KILLED, "reshard", tiny, out]).returncode == -signal.SIGKILL
    assert not visible(out.parent)
    run(tiny, out)
    assert "Resuming" in capsys.readouterr().err
    assert load_raw(out) == load_raw(tiny) and os.listdir(out.parent) == [name]


@pytest.mark.parametrize(("step", "calls"), [("write", 0), ("write", 15), ("sync", 1), ("sync", 2)])
def test_a_full_disk_leaves_nothing_that_looks_complete(tiny, tmp_path, monkeypatch, step, calls):
    def failing(*arguments, count=itertools.count(), original=getattr(DiskFiles, step)):  # noqa: B008
        if next(count) >= calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(*arguments)

    monkeypatch.setattr(copying, "BATCH_BYTES", 20_000)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(DiskFiles, step, failing)
        run(tiny, tmp_path / "out", shards=2)
    assert not visible(tmp_path / "out")
    run(tiny, tmp_path / "out", shards=2)
    assert load_raw(tmp_path / "out") == load_raw(tiny)


def test_too_little_room_is_found_before_any_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(JobError, match="too full"):
        run(tiny, tmp_path / "out")
    assert not (tmp_path / "out").exists()
