"""Bad input is refused before any work, and good input is read whole."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft.commands.eval import EvalConfig, evaluate
from graft.commands.plan import plan
from graft.commands.train import TrainConfig, preflight, train
from graft.core.config import list_refs, validate
from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.launch.control.dry_run import dry_run
from graft.launch.control.job import Job
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.pipeline.commands import TrainCommand
from graft.trainer import hardware
from graft.trainer.devices import use_devices
from graft.trainer.evaluation.texts import pack
from tests.support.command import graft
from tests.support.tiny import SAMPLE, tiny_config, tiny_model, tiny_tensors, write_yaml
from tests.support.training import train_here, train_settings


def test_all_problems_are_reported_together_before_any_work(tmp_path):
    (tmp_path / "empty.txt").write_text("\n", encoding="utf-8")
    model = tiny_model(tmp_path / "model", model_type="gpt2")
    config = write_yaml(tmp_path / "train.yaml", train_settings(model, data=["absent.txt", "empty.txt"]))
    said = graft("train", config, "out", code=2, cwd=tmp_path).stderr
    for cause in ("absent.txt does not exist", "empty.txt holds no text", "`gpt2` is not supported"):
        assert cause in said
    assert said.count("fix:") == 3 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("assignment", "named"),
    [
        ("optimizer.learning_rte=1", "Did you mean `learning_rate`?"),
        ("tokens=1e6", "exactly one of `steps`, `tokens`, `epochs` and `stages`"),
        ("sequence_length=512", "has 256 positions"),
        ("accelerator=tpu", "has no TPU"),
    ],
)
def test_bad_settings_exit_2(tiny, tmp_path, assignment, named):
    config = write_yaml(tmp_path / "train.yaml", train_settings(tiny))
    assert named in graft("train", config, tmp_path / "out", "--set", assignment, code=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("guess", "key"),
    [
        ({"max_steps": 5}, "steps"),
        ({"lr": 1e-4}, "optimizer.learning_rate"),
        ({"learning_rate": 1e-4}, "optimizer.learning_rate"),
        ({"min_lr_ratio": 0.1}, "optimizer.final_rate_share"),
        ({"optimizer": {"min_lr_ratio": 0.1}}, "final_rate_share"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation"),
        ({"max_length": 64}, "sequence_length"),
        ({"steps": None, "stages": [{"max_steps": 5}]}, "steps"),
    ],
)
def test_another_trainers_key_is_refused_with_grafts_own(guess, key):
    with pytest.raises(InputError, match=f"Use `{key}`"):
        validate(TrainConfig, train_settings("model", **guess), "train.yaml")


def test_configs_take_paths_and_list_their_inputs(tmp_path):
    model, text, valid = tmp_path / "model", tmp_path / "a.txt", tmp_path / "b.txt"
    for config in (
        TrainConfig(model=model, data=text, valid={"b": valid}, token_cache=tmp_path, steps=1),
        EvalConfig(models=model, text={"a": text, "b": valid}),
    ):
        assert list_refs(config, "model") == [str(model)]
        assert list_refs(config, "text") == [str(text), str(valid)]


def test_a_bad_mesh_is_found_before_a_large_corpus_is_tokenized(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("graft.commands.train._SLOW_TOKENS", 100)
    with pytest.raises(InputError, match="does not fit 1 devices"):
        train_here(tiny, tmp_path / "out", mesh={"fsdp": 4})
    assert not (tmp_path / "out" / "tokens").exists()


def test_every_tensor_is_accounted_for(tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.layers.0.mlp.up_proj.bias"] = tensors.pop("model.norm.weight")
    tensors["lm_head.weight"] = tensors["lm_head.weight"][:-1]
    with pytest.raises(InputError, match=r"(?s)lacks model.norm.*no use for .*up_proj.bias.*wrong shape for lm_head"):
        open_decoder(open_model(tiny_model(tmp_path, tensors=tensors)))


def test_a_stale_tied_flag_loses_no_matrix(tmp_path, capsys):
    model = tiny_model(tmp_path, tensors=tiny_tensors(tiny_config()), tie_word_embeddings=True)
    assert not open_decoder(open_model(model)).architecture.tie_word_embeddings
    assert "Treating it as untied" in capsys.readouterr().err


def test_a_broken_model_is_named_and_not_scored(tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = np.inf
    config = EvalConfig(models=str(tiny_model(tmp_path, tensors=tensors)), text=str(SAMPLE / "en.valid.jsonl"))
    with pytest.raises(InputError, match="non-finite values in layer 1"):
        evaluate(config)


class Letters:
    start = 0

    def encode(self, texts):
        return [list(text.encode()) for text in texts]


@given(st.lists(st.text("abcdefg", min_size=1, max_size=60), min_size=1, max_size=8), st.integers(2, 24))
def test_each_token_is_scored_once_after_its_predecessor(documents, length):
    batch = pack(Letters(), documents, length).sequences
    scored = batch.targets >= 0
    pairs = sorted(zip(batch.tokens[scored].tolist(), batch.targets[scored].tolist(), strict=True))
    assert pairs == sorted(pair for text in documents for pair in zip([0, *text.encode()], text.encode(), strict=False))
    assert (batch.tokens[batch.positions == 0] == 0).all()


@pytest.fixture
def host_with(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def build(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="ascii")
        return tmp_path

    return build


def google_device(product):
    return {"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": f"{product}\n"}


@pytest.mark.parametrize(("files", "kind"), [({"dev/nvidia0": ""}, "gpu"), (google_device("0x005e"), "tpu")])
def test_an_unusable_accelerator_is_an_error(host_with, monkeypatch, files, kind):
    monkeypatch.setattr(hardware, "_has_plug_in", lambda platform: False)
    root = host_with(files)
    with pytest.raises(InputError, match=f"has a {kind.upper()}, but JAX cannot use it"):
        hardware.choose_platform("auto", root)
    assert hardware.choose_platform("cpu", root) == "cpu"


def test_an_inherited_variable_does_not_choose_the_platform(host_with, monkeypatch):
    monkeypatch.setattr(hardware, "_has_plug_in", lambda platform: True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert hardware.choose_platform("auto", host_with({"dev/nvidia0": ""})) == "gpu"


@pytest.mark.parametrize(("name", "value"), [(hardware.HELD_VARIABLE, "gpu:2"), ("SLURM_GPUS_ON_NODE", "2")])
def test_a_job_that_cannot_see_the_gpus_that_it_holds_stops(host_with, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="holds 2 GPUs on this host, but can see 0"):
        hardware.choose_platform("auto", host_with({}))
    assert hardware.choose_platform("cpu", host_with({})) == "cpu"


def test_one_host_waits_for_no_other_slice_and_needs_no_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", "3")
    with use_devices("cpu", Host()):
        assert "MEGASCALE_NUM_SLICES" not in os.environ
    assert os.environ["MEGASCALE_NUM_SLICES"] == "3"
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert hardware.compilation_cache_folder() is None


@pytest.mark.parametrize(
    "absurd",
    [
        {"optimizer": {"epsilon": 1e-50}},
        {"optimizer": {"learning_rate": 3e4}},
        {"optimizer": {"beta2": 1 - 1e-12}},
        {"batch_size": 1e9},
        {"batch_size": 100_000, "sequence_length": 100_000},
        {"steps": 1e18},
        {"steps": None, "stages": [{"steps": 1, "learning_rate": 1e39}]},
    ],
)
def test_absurd_values_are_refused(absurd):
    with pytest.raises(InputError):
        validate(TrainConfig, train_settings("model", **absurd), "train.yaml")


@pytest.mark.parametrize("changes", [{"sequence_length": 10**6}, {"prompt": "Hi", "max_new_tokens": 10**4}])
def test_eval_stays_within_the_models_positions(tiny, changes):
    with pytest.raises(InputError, match="has 256 positions"):
        evaluate(EvalConfig(models=tiny, text=SAMPLE / "en.valid.jsonl", **changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sequence_length": 512}, "has 256 positions"),
        ({"gradient_accumulation": 3}, "multiple of 3"),
        ({"mesh": {"tensor": 4}}, "2 key-value heads"),
        ({"attention": "splash"}, "multiple of 128"),
    ],
)
def test_the_plan_the_dry_run_and_the_job_refuse_the_same(tiny, tmp_path, changes, named):
    config = TrainConfig(**train_settings(tiny, **changes))
    for command, where in ((plan, "v4-16"), (preflight, tmp_path / "out"), (train, tmp_path / "out")):
        with pytest.raises(InputError, match=named):
            command(config, where)
    assert not (tmp_path / "out").exists()


def test_a_run_far_too_large_for_this_machine_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 100_000)
    with pytest.raises(InputError, match=r"does not fit .* on each chip"):
        dry_run(Job(TrainCommand(TrainConfig(**train_settings(tiny))), str(tmp_path / "out")), None)


def test_a_google_network_card_is_no_tpu(host_with):
    assert hardware.choose_platform("auto", host_with(google_device("0x0042"))) == "cpu"
