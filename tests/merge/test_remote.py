"""Models read by range from stand-ins for the Hub and buckets, and output sent to a bucket."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from graft.core.errors import InputError
from graft.weights.remote import scratch
from tests.merge.support import MLP, PretendHosts, average, family, fine_tune, model_bytes, recipe, run, spoil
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


def test_a_copy_of_the_hubs_base_is_that_base_and_a_near_copy_is_not(hub, models, tmp_path):
    hub.publish("org/base", models[0])
    settings = recipe("model_stock", "org/base", models[1:3])
    run(settings, tmp_path / "meant")
    run(settings | {"models": [models[0], *models[1:3]]}, tmp_path / "slip")
    assert model_bytes(tmp_path / "slip") == model_bytes(tmp_path / "meant")
    tensors = {name: values.copy() for name, values in load_tensors(models[0]).items()}
    spoil(MLP, 0.5)(tensors)
    save_file(tensors, (near := shutil.copytree(models[0], tmp_path / "near")) / "model.safetensors")
    assert len(run(settings | {"models": [near, *models[1:3]]}, tmp_path / "other")["inputs"]) == 4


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
