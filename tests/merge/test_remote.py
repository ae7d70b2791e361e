"""Models read by range from stand-ins for the Hub and buckets, and output sent to a bucket."""

import os
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from graft.core.errors import InputError
from graft.merge.engine import schedule
from graft.weights import sources
from graft.weights.remote import scratch
from tests.merge.support import (
    MLP,
    PretendHosts,
    average,
    family,
    fine_tune,
    model_bytes,
    recipe,
    rename_token,
    run,
    spoil,
)
from tests.support.tiny import load_tensors


def upload(folder, place):
    for file in folder.iterdir():
        (place / file.name).write_bytes(file.read_bytes())
    return str(place)


@pytest.fixture
def models(tmp_path):
    base, tunes = family(tmp_path, hidden_size=128)
    return [base, *tunes]


def test_hub_models_are_fetched_once_and_never_stored(hub, models, tmp_path, small_tiles):
    commits = [hub.publish(f"org/{model.name}", model) for model in models]
    run(recipe("ties", models[0], models[1:]), tmp_path / "local")
    result = run(recipe("ties", "org/base", [f"org/{model.name}" for model in models[1:]]), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "local")
    assert result["passes"] == 4 and hub.sent < 1.3 * result["bytes_to_read"] == 1.3 * result["input_bytes"]
    assert not list(Path(os.environ["HF_HOME"]).rglob("*.safetensors"))
    for name in ("README.md", "mergekit_config.yml"):
        assert f"org/tune2@{commits[2]}" in (tmp_path / "out" / name).read_text(encoding="utf-8")


def test_a_copy_of_the_hubs_base_is_that_base_and_a_near_copy_is_not(hub, models, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hub.publish("org/base", models[0])
    settings = recipe("model_stock", "org/base", models[1:3])
    run(settings, tmp_path / "meant")
    run(settings | {"models": [models[0], *models[1:3]]}, tmp_path / "slip")
    assert model_bytes(tmp_path / "slip") == model_bytes(tmp_path / "meant")
    with monkeypatch.context() as patch:
        patch.setattr("graft.merge.inputs._have_same_bytes", pytest.fail)  # the verdict is remembered
        assert len(run(settings | {"models": [models[0], *models[1:3]]}, tmp_path / "again")["inputs"]) == 3
    tensors = {name: values.copy() for name, values in load_tensors(models[0]).items()}
    spoil(MLP, 0.5)(tensors)
    save_file(tensors, models[0] / "model.safetensors")
    assert len(run(settings | {"models": [models[0], *models[1:3]]}, tmp_path / "other")["inputs"]) == 4


def test_dropped_connections_and_little_scratch_change_nothing(hub, models, tmp_path, monkeypatch):
    for model in models:
        hub.publish(f"org/{model.name}", model)
    monkeypatch.setattr(scratch, "BLOCK_BYTES", 50_000)
    monkeypatch.setenv("GRAFT_SCRATCH", "300kB")
    hub.drop_every = 25
    run(recipe("karcher", None, models), tmp_path / "local")
    result = run(recipe("karcher", None, [f"org/{model.name}" for model in models]), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "local")
    assert result["input_bytes"] < result["bytes_to_read"] < 2 * result["input_bytes"]
    assert os.fstat(scratch.scratch().file.fileno()).st_size <= 300_000


def test_a_resume_keeps_the_revision_that_it_began_with(hub, tmp_path):
    good, bad = fine_tune(tmp_path / "good", 1), fine_tune(tmp_path / "bad", 2, edit=spoil(MLP, float("inf")))
    hub.publish("org/good", good)
    with pytest.raises(InputError, match="an inf"):
        run(average("org/good", bad), tmp_path / "out")
    hub.publish("org/good", fine_tune(tmp_path / "newer", 3))
    run(average("org/good", bad, on_bad_donor="skip"), tmp_path / "out")
    run(average(good, bad, on_bad_donor="skip"), tmp_path / "local")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "local")


def test_hosts_with_no_shared_disk_merge_from_a_bucket_into_it_and_resume(bucket, tmp_path, small_tiles):
    small = {"num_hidden_layers": 1}
    name = MLP.replace("1", "0")
    models = [fine_tune(tmp_path / "good", 1, **small), fine_tune(tmp_path / "bad", 2, edit=spoil(name, 1e9), **small)]
    settings = average(*(upload(model, bucket / model.name) for model in models), max_shard_size="60kB")
    with pytest.raises(InputError, match="a value of size 1e"):
        run(settings, bucket / "out", PretendHosts(3))
    assert not model_bytes(bucket / "out")
    run(settings | {"on_bad_donor": "skip"}, bucket / "out", PretendHosts(3))
    run(average(*models, max_shard_size="60kB", on_bad_donor="skip"), tmp_path / "local")
    assert model_bytes(bucket / "out") == model_bytes(tmp_path / "local")


class HostsWithOwnScratch(PretendHosts):
    """Task i goes to host i, round and round, and each host has its own scratch space."""

    def __init__(self, count, monkeypatch):
        super().__init__(count)
        self.spaces, self.monkeypatch = [scratch.Scratch(2**30) for _ in range(count)], monkeypatch

    def spread(self, work, tasks):
        self.tasks += tasks
        for index, task in enumerate(tasks):
            self.monkeypatch.setattr(sources, "scratch", lambda space=self.spaces[index % self.count]: space)
            yield index, work(task)


@pytest.mark.parametrize("tokenizer", [{}, {"tokenizer": {"source": "union"}}])
def test_hosts_that_share_a_tensor_fetch_each_byte_once(gcs, tmp_path, small_tiles, monkeypatch, tokenizer):
    models = [fine_tune(tmp_path / f"tune{seed}", seed, num_hidden_layers=1) for seed in (1, 2)]
    if tokenizer:  # the last host then needs one embedding from the start of this model's too
        rename_token(models[1], "<|im_end|>", "<|stop|>")
    monkeypatch.setattr(scratch, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(schedule, "TASK_BYTES", 20_000)
    hosts, settings = HostsWithOwnScratch(3, monkeypatch), {"merge_method": "karcher"} | tokenizer
    result = run(settings | {"models": [upload(model, gcs / model.name) for model in models]}, tmp_path / "out", hosts)
    assert any(isinstance(task, tuple) for task in hosts.tasks), "no tensor was split between hosts"
    assert sum(space.fetched for space in hosts.spaces) == result["input_bytes"]
    run(settings | {"models": models}, tmp_path / "local")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "local")
