"""A training checkpoint as a model, moved elsewhere, or exported: the run goes on as if left alone."""

import shutil

import numpy as np
import pytest
import tensorstore
from hypothesis import given, settings
from hypothesis import strategies as st

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.trainer.data import Mixture
from graft.trainer.orbax_arrays import checksums
from graft.weights.training.arrays import checksum, chunk_shape, chunk_slices
from graft.weights.training.rewrite import rewrite_checkpoint
from graft.weights.training.saved import SavedState
from tests.support.tiny import load_tensors
from tests.support.training import flip_a_bit, largest_file, losses, metrics, saved_run, train_here, weight_bytes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("saved"))


def test_a_checkpoint_reads_as_the_model_that_the_run_wrote(run):
    weights, written = open_model(run / "checkpoints" / "6").weights, load_tensors(run / "model")
    assert weights.tensors.keys() == written.keys()
    for name, values in written.items():
        assert np.array_equal(weights.read(name), values)
        assert np.array_equal(weights.read_flat(name, 5, 31), values.ravel()[5:31])


@settings(max_examples=8)
@given(st.lists(st.integers(1, 70), max_size=3))
def test_numpy_sums_as_the_devices_do(shape):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    assert checksum(tensorstore.array(values)) == int(checksums({"x": values})["x"])


@given(st.lists(st.integers(1, 12), max_size=3).map(tuple), st.integers(1, 5), st.integers(1, 300))
def test_chunks_cover_an_array_once_and_in_order(shape, hosts, limit):
    values, chunk = np.arange(np.prod(shape, dtype=int)).reshape(shape), chunk_shape(shape, hosts, limit)
    assert [n for place in chunk_slices(shape, chunk) for n in values[place].ravel()] == list(range(values.size))
    assert len(shape) < 2 or 4 * np.prod(chunk) <= max(limit, 4 * shape[-1])


def test_a_rewritten_checkpoint_resumes_in_a_new_folder(run, tmp_path):
    moved = locate(tmp_path / "out" / "checkpoints" / "4")
    rewrite_checkpoint(locate(run / "checkpoints" / "4"), moved, 3, None)
    assert SavedState(moved).arrays["optimizer:nu:embed_tokens.weight"].chunk_layout.read_chunk.shape == (128, 32)
    with pytest.raises(InputError, match="seed: 0 -> 1"):
        train_here(run.parent / "base", tmp_path / "out", seed=1)
    train_here(run.parent / "base", tmp_path / "out")
    assert losses(tmp_path / "out") == losses(run)[4:] and weight_bytes(tmp_path / "out") == weight_bytes(run)


def test_a_checkpoint_goes_to_a_bucket_and_restarts_from_there(run, gcs, tmp_path):
    moved = gcs / "moved [1]"
    rewrite_checkpoint(locate(run / "checkpoints" / "2"), moved, None, 20_000)
    train_here(moved, tmp_path / "out")
    assert losses(tmp_path / "out") == losses(run)[2:] and weight_bytes(tmp_path / "out") == weight_bytes(run)


@pytest.mark.parametrize("optimizer", ["adafactor", "muon"])
def test_every_optimizer_restarts(optimizer, tmp_path):
    same = {"optimizer": {"name": optimizer}}
    run = saved_run(tmp_path, **same)
    train_here(run / "checkpoints" / "4", tmp_path / "out", **same)
    assert weight_bytes(tmp_path / "out") == weight_bytes(run)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"steps": 3}, "step 4, past this run's end"),
        ({"optimizer": {"name": "muon"}, "restart": True}, "for adamw"),
        ({"seed": 1}, "seed: 0 -> 1"),
    ],
)
def test_a_restart_with_other_settings_is_refused(run, tmp_path, changes, said):
    with pytest.raises(InputError, match=said):
        train_here(run / "checkpoints" / "4", tmp_path / "out", **changes)


def test_restart_chooses_between_going_on_and_a_fresh_start(run, tmp_path):
    train_here(run / "checkpoints" / "4", tmp_path / "on", seed=1, restart=True)
    train_here(run / "checkpoints" / "4", tmp_path / "fresh", restart=False)
    assert (len(losses(tmp_path / "on")), len(losses(tmp_path / "fresh"))) == (2, 6)
    with pytest.raises(InputError, match="holds no optimizer state"):
        train_here(run / "model", tmp_path / "none", restart=True)


def test_another_batch_reads_on_counts_its_tokens_and_warms_up(run, tmp_path, monkeypatch):
    read, batch = [], Mixture.batch
    monkeypatch.setattr(Mixture, "batch", lambda self, numbers: read.extend(numbers) or batch(self, numbers))
    tokens = 6 * 8 * 32 + 20 * 4 * 32
    changes = {"restart": True, "batch_size": 4, "steps": None, "tokens": tokens}
    result = train_here(run / "checkpoints" / "6", tmp_path, **changes)
    assert (result["steps"], result["tokens"], read) == (26, tokens, list(range(48, 128)))
    rates = [line["learning_rate"] for line in (metrics(run)[-1], *metrics(tmp_path))]
    assert rates[0] == pytest.approx(0.001) and max(rates) > 0.004 and max(np.diff(rates)) < 0.001

    first = losses(tmp_path)
    for name in ("checkpoints/26", "model"):
        shutil.rmtree(tmp_path / name)
    assert train_here(run / "checkpoints" / "6", tmp_path, **changes) == result and losses(tmp_path) == first


@pytest.mark.parametrize("harm", [flip_a_bit, lambda folder: largest_file(folder).write_bytes(b"short")])
def test_damage_is_found_and_never_copied(run, tmp_path, harm):
    harm(copy := shutil.copytree(run / "checkpoints" / "4", tmp_path / "4"))
    with pytest.raises(InputError, match="is damaged"):
        raise SavedState(locate(copy)).damage()[0]
    with pytest.raises(InputError, match="is damaged"):
        rewrite_checkpoint(locate(copy), locate(tmp_path / "out"), None, None)
    assert not (tmp_path / "out" / "manifest.json").exists()
    assert SavedState(locate(run / "checkpoints" / "4")).damage() == []
