"""A merge config stands for its model, with the bytes that the written merge has."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest

from graft.commands.inspect import InspectConfig, inspect
from graft.commands.moe import MoeConfig, moe
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.models.fingerprint import fingerprint_reference
from graft.models.lookup import open_model
from tests.merge.support import (
    EMBEDDING,
    METHODS,
    MLP,
    add_tokens,
    average,
    family,
    fine_tune,
    merged,
    recipe,
    run,
    spoil,
)
from tests.support.command import graft
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.tiny import VOCABULARY, load_tensors


def saved(path, settings):
    path.write_text(json.dumps(settings, default=str), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base, models = family(folder, 2, dtype=ml_dtypes.bfloat16, num_hidden_layers=1)
    grown = fine_tune(folder / "grown", 9, np.float16, num_hidden_layers=1, vocab_size=VOCABULARY + 1)
    return base, [add_tokens(grown, "<new>"), *models]


@pytest.mark.parametrize("method", METHODS if EXHAUSTIVE else ["linear", "karcher", "ties", "dare_ties", "sce"])
def test_any_range_has_the_written_bytes(method, models, small_tiles, tmp_path):
    settings = recipe(method, *models) | {"tokenizer": {"source": "union", "pad_to_multiple_of": 64}}
    written, model = merged(settings, tmp_path / "out"), open_model(saved(tmp_path / "m.yaml", settings))
    weights, random = pickle.loads(pickle.dumps(model.weights)), np.random.default_rng(0)
    assert weights.tensors.keys() == written.keys()
    for name, values in written.items():
        for start, stop in np.sort(random.integers(values.size + 1, size=(3, 2))).tolist():
            assert weights.read_flat(name, start, stop).tobytes() == values.ravel()[start:stop].tobytes()
        assert weights.read(name).tobytes() == values.tobytes()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert model.file(name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_commands_read_it(models, tmp_path):
    base, (_, *tunes) = models
    config = saved(tmp_path / "m.yml", recipe("slerp", base, tunes))
    run(recipe("slerp", base, tunes), tmp_path / "written")
    graft("export", config, tmp_path / "exported", "--format", "hf")
    reshard(ReshardConfig(model=config), tmp_path / "resharded")
    run(average(config, config), tmp_path / "nested")
    expected = {name: values.tobytes() for name, values in load_tensors(tmp_path / "written").items()}
    for folder in ("exported", "resharded", "nested"):
        assert {name: values.tobytes() for name, values in load_tensors(tmp_path / folder).items()} == expected
    reports = [inspect(InspectConfig(models=[str(each)])) for each in (config, tmp_path / "written")]
    assert reports[0]["findings"] == reports[1]["findings"]


def test_it_can_be_the_base_of_a_mixture_of_experts(models, tmp_path):
    settings = average(*models[1][1:])
    config = saved(tmp_path / "m.yaml", settings)
    experts = [{"source_model": config}] * 2
    moe(MoeConfig(base_model=config, experts=experts, gate_mode="random"), tmp_path / "mixture")
    assert (
        load_tensors(tmp_path / "mixture")[EMBEDDING].tobytes()
        == merged(settings, tmp_path / "out")[EMBEDDING].tobytes()
    )


def test_its_fingerprint_follows_its_settings_and_its_inputs(tmp_path):
    models = family(tmp_path, 2)[1]
    config = saved(tmp_path / "m.yaml", average(*models))
    first = fingerprint_reference(config).content
    assert fingerprint_reference(saved(tmp_path / "copy.yaml", average(*models, threads=1))).content == first
    assert fingerprint_reference(saved(tmp_path / "other.yaml", average(*models, out_dtype="float16"))).content != first
    fine_tune(models[1], 7)
    assert fingerprint_reference(config).content != first


def test_a_damaged_input_is_refused_or_left_out_as_in_a_written_merge(tmp_path, said):
    models = [*family(tmp_path, 2)[1], fine_tune(tmp_path / "bad", 3, edit=spoil(MLP, np.nan))]
    with pytest.raises(InputError, match=f"bad: {MLP} holds a NaN"):
        open_model(saved(tmp_path / "m.yaml", average(*models))).weights.read(MLP, slice(40, 41))
    skipping = recipe("karcher", None, models) | {"on_bad_donor": "skip"}
    values = open_model(saved(tmp_path / "m.yaml", skipping)).weights.read(MLP)
    assert any("bad is left out" in text for text in said)
    assert values.tobytes() == merged(skipping, tmp_path / "out")[MLP].tobytes()
    huge = average(*models[:2], out_dtype="float16", parameters={"weight": 1e9, "normalize": False})
    with pytest.raises(InputError, match="overflows float16"):
        open_model(saved(tmp_path / "m.yaml", huge)).weights.read(MLP)


def test_files_that_merge_each_other_are_refused(tmp_path):
    saved(tmp_path / "b.yaml", average(tmp_path / "a.yaml"))
    with pytest.raises(InputError, match="merges itself"):
        open_model(saved(tmp_path / "a.yaml", average(tmp_path / "b.yaml")))
