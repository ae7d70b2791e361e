"""Hosts, threads and memory change no byte of the output."""

import os
import signal
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from graft.launch.hosts import ray_hosts
from tests.merge.support import (
    METHODS,
    PretendHosts,
    add_tokens,
    bare,
    family,
    fine_tune,
    model_bytes,
    recipe,
    run,
)
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.tiny import VOCABULARY


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base, models = family(folder, dtype=ml_dtypes.bfloat16, num_hidden_layers=1)
    grown = fine_tune(folder / "grown", 9, np.float16, num_hidden_layers=1, vocab_size=VOCABULARY + 1)
    return base, [add_tokens(grown, "<new>"), *models]


@pytest.mark.parametrize(
    ("method", "union"),
    [(method, False) for method in METHODS]
    + [(method, True) for method in (METHODS if EXHAUSTIVE else ("dare_ties", "karcher", "sce"))],
)
def test_any_split_of_the_work_gives_the_same_bytes(method, union, models, small_tiles, tmp_path):
    base, tunes = models
    tokenizer = {"source": "union", "pad_to_multiple_of": 64} if union else None
    settings = recipe(method, base, tunes if tokenizer else tunes[1:])
    settings |= {"tokenizer": tokenizer, "out_dtype": "float32", "max_shard_size": "60kB"}
    run(settings | {"threads": 1, "memory": "1MB"}, tmp_path / "one")
    run(settings | {"threads": 5}, tmp_path / "threads")
    run(settings, tmp_path / "hosts", hosts := PretendHosts(7, cores=2))
    assert any(isinstance(task, tuple) for task in hosts.tasks), "no tensor was split between hosts"
    assert model_bytes(tmp_path / "one") == model_bytes(tmp_path / "threads") == model_bytes(tmp_path / "hosts")


def die_once(marker, work, task):
    result = work(task)
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return result


def test_ray_workers_give_the_same_bytes_though_one_is_lost(tmp_path):
    random = np.random.default_rng(0)
    large = random.standard_normal((3000, 4000), np.float32)

    def model(i):
        tensors = {"large": np.roll(large, i) / 50 + large, "small": random.normal(size=99)}
        return bare(tmp_path / f"{i}.safetensors", **{n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items()})

    base, *models = map(model, range(4))
    settings = recipe("dare_ties", base, models)
    run(settings, tmp_path / "one")
    with ray_hosts(2, None) as hosts:
        spread = hosts.spread
        hosts.spread = lambda work, tasks: spread(partial(die_once, tmp_path / "died", work), tasks)
        run(settings, tmp_path / "two", hosts)
    assert (tmp_path / "died").exists()
    assert model_bytes(tmp_path / "one") == model_bytes(tmp_path / "two")
