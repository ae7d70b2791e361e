"""Folders as people have them, through each command. The right weights are seed 0's; those of seed 1 are decoys."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.core.errors import InputError
from graft.models.shards import INDEX, SINGLE
from graft.weights.dtypes import NUMPY
from tests.support.files import amend, contents, numbered, save_pickle, save_shards, save_zip
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json

DOWN = "model.layers.1.mlp.down_proj.weight"
RIGHT, DECOY = (tiny_tensors(tiny_config(), seed) for seed in (0, 1))
RIGHT[DOWN] = RIGHT[DOWN].astype(NUMPY["F8_E4M3"]).astype(np.float32)  # so that FP8 can hold it
ONE, TWO = numbered()


def sharded(folder, tensors=RIGHT, names=(ONE, TWO), index=INDEX):
    return save_shards(folder, tensors, names, index)


def single(folder, tensors=RIGHT, name=SINGLE):
    return save_shards(folder, tensors, [name])


def configured(folder):
    amend(folder / "config.json", transformers_weights=INDEX)
    return single(sharded(folder), DECOY)


def stale_files(folder):
    write_json(folder / INDEX, {"weight_map": dict.fromkeys(RIGHT, numbered(count=5)[0])})
    return sharded(folder, index=None)


def stale_places(folder):
    return sharded(sharded(folder), names=(TWO, ONE), index=None)


def variants(folder):
    sharded(folder, DECOY, numbered("model.fp16"), "model.safetensors.index.fp16.json")
    return sharded(single(folder, DECOY, "model.bf16.safetensors"))


def hub_cache(folder):
    root = folder.parent / "models--org--name"
    for part in ("blobs", "refs", "snapshots/abc"):
        (root / part).mkdir(parents=True)
    (root / "refs" / "main").write_text("abc", encoding="ascii")
    for number, file in enumerate(list(sharded(folder).iterdir())):
        (root / "snapshots" / "abc" / file.name).symlink_to(file.rename(root / "blobs" / str(number)))
    return root


def only_pickle(folder):
    return save_pickle(folder / "pytorch_model.bin", RIGHT).parent


def adapter(folder):
    key = f"base_model.model.{DOWN.removesuffix('.weight')}.lora_"
    factors = {f"{key}A.weight": RIGHT[DOWN], f"{key}B.weight": np.eye(32, dtype=np.float32)}
    path = single(folder.parent / "lora", factors, "adapter_model.safetensors")
    write_json(path / "adapter_config.json", {"r": 32, "lora_alpha": 64, "base_model_name_or_path": "org/base"})
    return path


def adapted(folder):
    return f"{single(folder, RIGHT | {DOWN: -RIGHT[DOWN]})}+{adapter(folder)}"


def fp8(folder):
    scales = {DOWN: (4 * RIGHT[DOWN]).astype(NUMPY["F8_E4M3"]), f"{DOWN}_scale_inv": np.full((2, 4), 0.25, np.float32)}
    amend(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return single(folder, RIGHT | scales)


def edited(edit):
    def make(folder):
        edit(sharded(folder))
        return folder

    return make


def pointing_at(target):
    def edit(folder):
        save_file(RIGHT, folder.parent / "outside.safetensors")
        write_json(folder / INDEX, {"weight_map": dict.fromkeys(RIGHT, target.format(folder.parent))})

    return edited(edit)


READ = {  # how to make it, and what stderr then says
    "single beside index": (lambda f: single(sharded(f)), "has both"),
    "the other one named": (lambda f: single(sharded(f), DECOY) / INDEX, ""),
    "transformers_weights": (configured, ""),
    "consolidated": (lambda f: single(sharded(f), DECOY, "consolidated.safetensors"), "Skipping consolidated"),
    "no index": (lambda f: sharded(f, index=None), ""),
    "index of other files": (stale_files, "stale"),
    "index of other places": (stale_places, "stale"),
    "variants beside plain": (variants, ""),
    "only a variant": (lambda f: sharded(f, names=numbered(suffix=".fp16.safetensors"), index=None), ""),
    "hub cache": (hub_cache, ""),
    "pickle": (only_pickle, ""),
    "base and adapter": (adapted, ""),
    "fp8 blocks": (fp8, ""),
}
REFUSED = {
    "lfs": (edited(lambda f: (f / TWO).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")), "git lfs pull"),
    "truncated": (edited(lambda f: os.truncate(f / TWO, 9000)), rf"{TWO} .* should have [\d,]+ bytes but has 9,000"),
    "missing shard": (edited(lambda f: (f / TWO).unlink()), f"missing: {TWO}"),
    "half a set": (edited(lambda f: [(f / name).unlink() for name in (TWO, INDEX)]), "only 1 of 2 shards.*\n.*shard 2"),
    "repeated names": (edited(lambda f: shutil.copy(f / ONE, f / TWO)), "is in both"),
    "index leads up": (pointing_at("../outside.safetensors"), "outside its folder"),
    "index is absolute": (pointing_at("{}/outside.safetensors"), "outside its folder"),
    "pickled code": (lambda f: save_zip(f / "pytorch_model.bin", b"cos\ngetcwd\n)R", {}).parent, "pickled os.getcwd"),
    "two models": (lambda f: single(sharded(f, DECOY)), "two different models"),
    "adapter alone": (adapter, r"as in org/base\+"),
}


def reshard(model, out):
    from graft.commands.reshard import ReshardConfig, reshard

    reshard(ReshardConfig(model=model, shards=3, dtype="float32"), out)


def heal(model, out):
    from graft.commands.heal import HealConfig, heal

    assert heal(HealConfig(model=model), out)["changes"] == []


def export(model, out):
    from graft.commands.export import ExportConfig, export

    export(ExportConfig(model=model, format="hf", dtype="float32"), out)


def merge(model, out):
    from graft.commands.merge import MergeConfig, merge

    merge(MergeConfig(merge_method="passthrough", models=[{"model": model}]), out)


def expand(model, out):
    from graft.commands.expand import ExpandConfig, expand

    (corpus := out.with_suffix(".txt")).write_text("talossa ja talosta " * 50, encoding="utf-8")
    expand(ExpandConfig(model=model, corpus=[str(corpus)], add=1, init="mean"), out)


def inspect(*models):
    from graft.commands.inspect import InspectConfig, inspect

    return inspect(InspectConfig(models=models))


def bits_per_byte(model, text):
    from graft.commands.eval import EvalConfig, evaluate

    return evaluate(EvalConfig(models=[model], text={"en": str(text)}))["models"][0]["text"]["en"]["bits_per_byte"]


WRITERS = [reshard, heal, export, merge, expand]


@pytest.fixture
def folder(tmp_path):
    """A config and a tokenizer, and no weights yet."""
    (tiny_model(tmp_path / "in" / "model") / SINGLE).unlink()
    return tmp_path / "in" / "model"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("pristine"), tensors=RIGHT)
    (text := model / "text.txt").write_bytes((SAMPLE / "en.train.jsonl").read_bytes()[:200])
    return str(model), text, bits_per_byte(str(model), text)


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("case", READ)
def test_a_command_writes_the_right_weights_and_no_others(folder, tmp_path, capsys, case, command):
    make, said = READ[case]
    model, before = str(make(folder)), contents(folder.parent)
    command(model, out := tmp_path / "out")
    printed = capsys.readouterr().err
    assert said in printed if said else "warning" not in printed or command is expand
    assert contents(folder.parent) == before
    if (case, command) == ("fp8 blocks", heal):  # with nothing to heal, it stays FP8
        reshard(str(out), out := tmp_path / "scaled")
    written = load_tensors(out)
    np.testing.assert_equal({name: written[name][: len(RIGHT[name])] for name in written}, RIGHT)
    names = {path.name for path in out.iterdir() if "model" in path.name}
    assert names == ({*numbered(count=3), INDEX} if INDEX in names else {SINGLE})
    assert not any(path.is_symlink() for path in out.iterdir()) and (out / "tokenizer.json").is_file()
    assert not {"transformers_weights", "quantization_config"} & read_json(out / "config.json").keys()


@pytest.mark.parametrize("command", WRITERS)
def test_a_command_carries_what_a_loader_reads_and_lists_the_rest(folder, tmp_path, capsys, command):
    carried = {
        "LICENSE": b"terms",
        "own.py": b"from .layers import X",
        "layers.py": b"",
        "processor_config.json": b"{}",
    }
    for name, data in (carried | {"secrets.env": b"private"}).items():
        (folder / name).write_bytes(data)
    amend(single(folder) / "config.json", auto_map={"AutoModel": "own.Own"})
    command(str(folder), tmp_path / "out")
    written = contents(tmp_path / "out")
    assert {name: written[name] for name in carried} == carried and "secrets.env" not in written
    assert capsys.readouterr().err.count("secrets.env") == 1


@pytest.mark.parametrize("case", READ)
def test_inspect_and_eval_read_the_right_weights(folder, pristine, case):
    make, said = READ[case]
    model, (original, text, expected) = str(make(folder)), pristine
    result = inspect(model, original)
    assert result["mergeable"] and result["distances"][0]["distance"] == 0
    assert [finding["kind"] for finding in result["findings"]] == (
        ["stale-index"] if said in ("stale", "has both") else []
    )
    assert bits_per_byte(model, text) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_every_command_names_the_cause_and_writes_nothing(folder, tmp_path, pristine, case):
    make, cause = REFUSED[case]
    model = str(make(folder))
    for command in WRITERS:
        with pytest.raises(InputError, match=cause):
            command(model, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=cause):
        bits_per_byte(model, pristine[1])
    with pytest.raises(InputError, match=cause):  # to inspect, damage is a finding, and an adapter alone is an error
        [finding] = inspect(model)["findings"]
        raise InputError(finding["cause"], finding["mend"])
