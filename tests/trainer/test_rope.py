"""The train config's `rope`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.rope_extension import RopeConfig, with_rope
from tests.merge.support import average, recipe, run
from tests.support.families import tiny_family
from tests.support.multimodal import tiny_wrapper, wrapper_config
from tests.support.outside import run_oracle
from tests.support.tiny import read_json, tiny_model, write_json
from tests.support.training import losses, train_here
from tests.trainer.cases import CASES, YARN, case_config

LONGROPE = {"rope_type": "longrope", "factor": 4, "short_factor": [1, 1, 1.5, 2], "long_factor": [1, 2, 3, 4]}
# The model, its `rope`, and the context length that follows. Each model has 256 positions, and trains on 512.
CHANGES = {
    "yarn": ("qwen3", {"factor": 4}, 1024),
    "yarn_from_less": ("qwen2", {"factor": 4, "original_max_position_embeddings": 128}, 512),
    "theta": ("mistral", {"rope_theta": 1e6}, 512),
    "linear": ("smollm3", {"rope_type": "linear", "factor": 2}, 512),
    "to_llama3": ("solar", {"rope_type": "llama3", "factor": 8}, 2048),
    "more_llama3": ("llama3", {"factor": 32}, 1024),
    "llama3_to_yarn": ("llama3", {"rope_type": "yarn", "factor": 16}, 1024),
    "more_yarn": ("gpt_oss", {"factor": 16}, 1024),
    "global_layers": ("olmo3", {"factor": 8, "rope_theta": 1e6}, 512),
    "wrapper": ("gemma3_wrapper", {"factor": 16}, 512),
    "no_head_dim": ("mixtral", {"factor": 2}, 512),
    "longrope": ("phi3", LONGROPE, 1024),
    "partial": ("qwen3_5", {"factor": 4}, 1024),
    "proportional": ("gemma4_unified", {"factor": 4}, 1024),
    "scaled_queries": ("ministral3", {"factor": 64}, 512),
}
NOT_IN_TRANSFORMERS_4 = ("partial", "proportional", "scaled_queries")


def changed(model, rope):
    values = case_config(model) if model in CASES else wrapper_config("gemma3")
    return with_rope(ModelConfig(values), RopeConfig(**rope), 512)


@pytest.mark.parametrize("name", CHANGES)
def test_the_context_follows_and_a_second_change_does_nothing(name):
    model, rope, length = CHANGES[name]
    written = ModelConfig(changed(model, rope).to_json())
    architecture = read_architecture(written)
    assert architecture.max_position_embeddings == length
    assert read_architecture(with_rope(written, RopeConfig(**rope), 512)) == architecture


@pytest.mark.parametrize("transformers_4", [False, True])
def test_both_versions_of_transformers_build_the_rope_that_graft_trained_with(tmp_path, transformers_4):
    expected = {}
    for name, (model, rope, _) in CHANGES.items():
        if not (transformers_4 and name in NOT_IN_TRANSFORMERS_4):
            config = changed(model, rope)
            (tmp_path / name).mkdir()
            write_json(tmp_path / name / "config.json", config.to_json())
            ropes = {(each.rope, each.head_dim) for each in read_architecture(config).attentions if each.rope}
            expected[name] = sorted([*rope.frequencies(head_dim), rope.amplitude] for rope, head_dim in ropes)
    found = run_oracle(Path(__file__).parent / "oracles" / "ropes.py", tmp_path, transformers_4=transformers_4)
    for name, ropes in expected.items():
        assert len(found[name]) == len(ropes), name
        np.testing.assert_allclose(np.concatenate(found[name]), np.concatenate(ropes), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("model", "rope", "said"),
    [
        ("phi3", {"factor": 4}, "cannot run a phi3 model with yarn"),
        ("gemma4", {"rope_type": "yarn", "factor": 4}, "with yarn RoPE"),
        ("qwen3", {"rope_type": "yarn"}, "`rope` does not fit the model.*factor"),
        ("qwen3", {"rope_type": "linear", "factor": 2, "beta_fast": 8}, "`rope.beta_fast` has no meaning"),
        ("qwen3", LONGROPE, "must each hold 8 numbers"),
    ],
)
def test_a_rope_that_the_model_cannot_have_is_refused(model, rope, said):
    with pytest.raises(InputError, match=said):
        changed(model, rope)


def test_a_run_trains_with_it_and_its_model_and_checkpoints_carry_it(tiny, tmp_path):
    train_here(tiny, out := tmp_path / "out", rope=YARN, steps=4)
    train_here(tiny_model(tmp_path / "scaled", rope_scaling=YARN), tmp_path / "same", steps=4)
    assert losses(out) == losses(tmp_path / "same")
    for folder in ("model", "checkpoints/2"):
        config = read_json(out / folder / "config.json")
        assert config["rope_scaling"] == YARN and config["rope_parameters"] == YARN | {"rope_theta": 10000.0}

    shutil.copytree(out / "checkpoints" / "2", tmp_path / "moved" / "checkpoints" / "2")
    train_here(tiny, tmp_path / "moved", rope=YARN, steps=4)
    assert losses(tmp_path / "moved") == losses(out)[2:]


def extended_pair(folder, model, rope):
    """Writes a base, and a model with the config that training it with `rope` writes."""
    paths = [folder / name for name in ("base", "extended")]
    for path in paths:
        tiny_family(path, model) if model in CASES else tiny_wrapper(path, "gemma3")
    write_json(paths[1] / "config.json", with_rope(open_model(paths[0]).config, RopeConfig(**rope), 512).to_json())
    return paths


@pytest.mark.parametrize("name", CHANGES)
def test_a_merge_onto_the_base_keeps_it(tmp_path, name):
    base, extended = extended_pair(tmp_path, *CHANGES[name][:2])
    run(recipe("task_arithmetic", base, [extended], weight=1), tmp_path / "out")
    before, expected, found = (open_model(path).config for path in (base, extended, tmp_path / "out"))
    assert read_architecture(found) == read_architecture(expected) != read_architecture(before)
    assert all(found.text.get(key) == expected.text.get(key) for key in ("rope_scaling", "rope_theta", "head_dim"))


def test_a_merge_of_two_extensions_must_say_which_it_keeps(tmp_path):
    (base, twice), (_, four_times) = (extended_pair(tmp_path / str(n), "qwen3", {"factor": n}) for n in (2, 4))
    with pytest.raises(InputError, match="different `rope` settings"):
        run(average(base, twice, four_times), tmp_path / "out")
    run(average(four_times, twice, base), tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["max_position_embeddings"] == 1024
